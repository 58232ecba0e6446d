import os

import pytest
from toys import COLORS, tinted, write_color_folders, write_parquet

from tintproof import InputError, audit, load_data
from tintproof.data.decoding import decode


def test_clutter_is_counted_and_ids_are_relative_paths(colors):
    (colors / ".ipynb_checkpoints").mkdir()
    for name in (".ipynb_checkpoints/0.png", "red/._0.png", "red/notes.txt"):
        (colors / name).write_bytes(b"clutter")
    (colors / "red" / "loop").symlink_to(colors)
    images = load_data(colors)
    assert (len(images), images.ids[0], images.present_classes) == (30, "blue/0.png", sorted(COLORS))
    assert images.passed_over == {"hidden": 2, "not an image file": 1, "circular link": 1}


def test_splits_default_to_validation_and_can_be_named(tmp_path):
    for split, count in (("train", 3), ("val", 2), ("test", 1)):
        write_color_folders(tmp_path / split, count)
    assert (load_data(tmp_path).split, len(load_data(tmp_path))) == ("val", 6)
    assert load_data(tmp_path, "train").ids[0] == "train/blue/0.png"
    with pytest.raises(InputError, match=r"no split 'extra'. Pass --split with one of 'test', 'train', 'val'"):
        load_data(tmp_path, "extra")


def test_a_class_named_train_is_not_a_split(tmp_path):
    assert load_data(write_color_folders(tmp_path, 1, ["bus", "car", "train"])).present_classes == [
        "bus",
        "car",
        "train",
    ]


def test_loose_images_beside_class_folders_are_ambiguous(colors):
    tinted(0, 0).save(colors / "stray.png")
    with pytest.raises(InputError, match=r"stray\.png.*--no-labels"):
        load_data(colors)
    assert len(load_data(colors, labeled=False)) == 31


def test_a_run_inside_the_data_is_not_taken_for_data(model, colors):
    first = audit(model, colors, colors / "run", attacks="bgr")
    assert load_data(colors).fingerprint == first.provenance.data.fingerprint


def test_a_file_name_that_is_not_text(model, colors):
    try:
        tinted(0, 99).save(colors / "red" / os.fsdecode(b"caf\xe9.png"))
    except OSError:
        pytest.skip("this file system takes only valid names")
    assert audit(model, colors, attacks="bgr").images == 31
    assert "red/caf%E9.png" in load_data(colors).ids


def test_parquet_shards_form_one_split_and_any_rows_can_be_read(tmp_path):
    write_parquet(tmp_path / "data/test-00000-of-00002.parquet", [0, 1, 2] * 3)
    write_parquet(tmp_path / "data/test-00001-of-00002.parquet", [2, 1, 0] * 3, first_seed=9)
    write_parquet(tmp_path / "data/train-00000-of-00001.parquet", [0])
    picked = load_data(tmp_path).take([17, 0, 5, 9])
    assert picked.ids == ["test/0", "test/5", "test/9", "test/17"]
    expected = [tinted(channel, row).tobytes() for channel, row in ((0, 0), (2, 5), (2, 9), (0, 17))]
    assert [decode(file, "").tobytes() for file in picked.encoded()] == expected
    assert picked.labels.tolist() == [0, 2, 2, 0]


def test_parquet_rows_without_a_label(tmp_path):
    some = load_data(write_parquet(tmp_path / "val.parquet", [0, 1, 2], [0, -1, 2]))
    assert (some.ids, some.passed_over) == (["val/0", "val/2"], {"no label": 1})
    assert load_data(write_parquet(tmp_path / "test.parquet", [0, 1], [-1, -1])).labels is None


def test_parquet_labels_are_never_matched_by_position(model, tmp_path):
    reordered = write_parquet(tmp_path / "a.parquet", [0, 1, 2], [2, 1, 0], names=COLORS[::-1])
    assert audit(model, reordered, attacks="identity").clean.accuracy == 1
    with pytest.raises(InputError, match="no class '0', '1', '2'"):
        audit(model, write_parquet(tmp_path / "b.parquet", [0, 1, 2], names=()))


def test_a_limit_is_a_seeded_sample_and_not_the_first_images(colors):
    images = load_data(colors)
    sample = images.sample(10, seed=0)
    assert sample.ids == images.sample(10, seed=0).ids != images.sample(10, seed=1).ids
    assert len(sample.present_classes) == 3
    assert set(sample.ids) < set(images.sample(20, seed=0).ids)


def test_the_fingerprint_follows_content_and_not_location(tmp_path):
    here, there = (write_color_folders(tmp_path / name, 2) for name in "ab")
    assert load_data(here).fingerprint == load_data(there).fingerprint
    tinted(0, 50).save(there / "red/0.png")
    assert load_data(here).fingerprint != load_data(there).fingerprint
