import json

import numpy as np
import pytest
from PIL import Image
from toys import read_rows, tinted, write_parquet

from tintproof import InputError, audit, mix, perturb


def test_the_manifest_replays_each_image_with_the_audits_draws(model, colors, tmp_path):
    manifest = json.loads(perturb(colors, tmp_path / "out", "ccp-variable:bias=30", trial=1).read_text())
    audit(model, colors, tmp_path / "run", attacks="ccp-variable", trials=2)
    audited = {row["image_id"]: row["parameters"] for row in read_rows(tmp_path / "run") if row["trial"] == 1}
    assert len(manifest["images"]) == 30
    for entry in manifest["images"]:
        expected = mix(Image.open(colors / entry["id"]), entry["parameters"], 2, 30)
        assert Image.open(tmp_path / "out" / entry["file"]).tobytes() == expected.tobytes()
        assert np.ravel(entry["parameters"]).tolist() == audited[entry["id"]]
        assert entry["label"] == entry["id"].split("/")[0]


def test_files_keep_their_size_and_never_collide(tmp_path):
    (tmp_path / "in").mkdir()
    for name, size in (("a.jpg", 12), ("a.png", 20)):
        tinted(0, 0, size).save(tmp_path / "in" / name)
    perturb(tmp_path / "in", tmp_path / "out", "bgr")
    assert [Image.open(tmp_path / "out" / name).width for name in ("a.jpg.png", "a.png.png")] == [12, 20]


def test_overwriting_leaves_nothing_of_the_earlier_images(colors, tmp_path):
    out = tmp_path / "out"
    perturb(colors, out)
    other = write_parquet(tmp_path / "test.parquet", [0, 1])
    with pytest.raises(InputError, match="--overwrite"):
        perturb(other, out)
    perturb(other, out, overwrite=True)
    assert sorted(path.relative_to(out).as_posix() for path in out.rglob("*.png")) == ["test/0.png", "test/1.png"]


@pytest.mark.parametrize("out", [".", "..", "attacked"])
def test_never_writes_among_its_input(colors, out):
    with pytest.raises(InputError, match="Choose another folder"):
        perturb(colors, colors / out, overwrite=True)


def test_a_sweep_needs_one_strength_and_a_search_needs_a_model(colors, tmp_path):
    for attack, remedy in (("exposure", "'exposure:stops=-2'"), ("mix-search", "Run it with audit")):
        with pytest.raises(InputError, match=remedy):
            perturb(colors, tmp_path / "out", attack)
    assert json.loads(perturb(colors, tmp_path / "out", "exposure:stops=-2").read_text())["images"][0][
        "parameters"
    ] == [-2]


def test_never_writes_outside_its_folder(colors, tmp_path):
    with pytest.raises(InputError, match="outside"):
        perturb(colors / "red", tmp_path / "out", split="../blue")
