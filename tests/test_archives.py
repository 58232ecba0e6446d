import json
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest
from toys import COLORS, accuracy, png, write_tar

from tintproof import InputError, load_data, perturb
from tintproof.data import trees as archives


@pytest.mark.parametrize("form", ["zip", "tar", "gztar", "bztar", "xztar"])
@pytest.mark.parametrize("wrapped", [True, False])
def test_an_archive_gives_what_its_folder_gives(colors, tmp_path, form, wrapped):
    (colors / "red/.DS_Store").write_text("clutter")
    where = (tmp_path, colors.name) if wrapped else (colors,)
    packed, unpacked = load_data(shutil.make_archive(tmp_path / "packed", form, *where)), load_data(colors)
    assert (packed.fingerprint, packed.passed_over) == (unpacked.fingerprint, {"hidden": 1})


def test_a_zip_from_a_mac_or_old_windows(model, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("set\\red\\0.png", png(0))
        archive.writestr("set/blue/0.png", png(2))
        archive.writestr("__MACOSX/set/blue/._0.png", b"fork")
    assert load_data(tmp_path / "a.zip").ids == ["blue/0.png", "red/0.png"]
    assert accuracy(model, tmp_path / "a.zip") == 1


def test_hard_links_are_images_and_symbolic_ones_are_counted(tmp_path):
    with tarfile.open(write_tar(tmp_path / "a.tar", {"0.png": png(0)}), "a") as archive:
        for name, kind, target in (("1.png", tarfile.LNKTYPE, "0.png"), ("2.png", tarfile.SYMTYPE, "elsewhere")):
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = kind, target
            archive.addfile(entry)
    images = load_data(tmp_path / "a.tar")
    assert (list(images.encoded()), images.passed_over) == ([png(0)] * 2, {"link or device": 1})


def test_webdataset_shards(model, tmp_path):
    for shard in range(2):
        samples = {f"{key}.png": png(key, shard) for key in range(3)} | {
            f"{key}.cls": b"%d\n" % key for key in range(3)
        }
        write_tar(tmp_path / f"shards/colors-val-00{shard}.tar", samples | {"3.png": png(0, 9), "3.cls": b"-1"})
    write_tar(
        tmp_path / "shards/colors-train-000.tar", {"a.png": png(1), "a.json": json.dumps({"label": "green"}).encode()}
    )
    images = load_data(tmp_path / "shards")
    assert (images.split, len(images), images.ids[3]) == ("val", 6, "colors-val-001.tar/0.png")
    assert images.passed_over == {"no label": 2}
    assert accuracy(model, images, label_order="index") == 1
    assert accuracy(model, tmp_path / "shards", split="train") == 1
    assert accuracy(model, tmp_path / "shards/colors-train-000.tar") == 1


def test_an_archive_beside_its_unpacked_folders_is_passed_over(colors):
    write_tar(colors / "backup.tar", {"0.png": png(0)})
    assert load_data(colors).present_classes == sorted(COLORS)


def test_no_member_leads_perturb_out_of_its_folder(tmp_path):
    with pytest.raises(InputError, match=r"member outside itself \(\.\./up\.png\)"):
        perturb(write_tar(tmp_path / "a.tar", {"../up.png": png(0)}), tmp_path / "out")
    perturb(load_data(write_tar(tmp_path / "b.tar", {f"{tmp_path}/x/0.png": png(0)})), tmp_path / "out")
    assert [path.relative_to(tmp_path) for path in tmp_path.rglob("*.png")] == [Path("out/x/0.png.png")]


@pytest.mark.parametrize("form", ["zip", "tar", "gztar"])
def test_limits_and_damage(colors, tmp_path, monkeypatch, form):
    path = Path(shutil.make_archive(tmp_path / "a", form, colors))
    for limits, message in (
        ({"MOST_MEMBERS": 20}, "over 20 members"),
        ({"MOST_MEMBER_BYTES": 900, "MOST_BYTES": 999}, "unpacks to"),
    ):
        with monkeypatch.context() as patch:
            for name, value in limits.items():
                patch.setattr(archives, name, value)
            with pytest.raises(InputError, match=message):
                load_data(path)
    for length in (2048, 2560, 3000):
        (cut := path.with_name(f"cut-{path.name}")).write_bytes(path.read_bytes()[:length])
        with pytest.raises(InputError, match=rf"{cut.name} is damaged"):
            load_data(cut)
