"""Data as people keep it gives what plain class folders give, or a message that names the option to settle it."""

import json
import shutil

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from toys import COLORS, PLAIN, SHORT, ChannelMeans, accuracy, png, write_color_folders, write_parquet

from tintproof import InputError, load_data, load_model, train
from tintproof.data.labels import LabelRules
from tintproof.data.opening import open_data
from tintproof.data.source import FOR_TRAINING
from tintproof.models.classes import imagenet_classes, spellings

ROWS = [(f"{number:03}", COLORS[number % 3]) for number in range(6)]


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def pictures(folder=""):
    return {f"{folder}{name}.png": png(COLORS.index(color), int(name)) for name, color in ROWS}


def table(header, form):
    return "\n".join(
        [header, *(form.format(name, color, *(int(color == each) for each in COLORS)) for name, color in ROWS)]
    )


@pytest.mark.parametrize(
    ("folders", "training", "evaluation"),
    [
        (["train", "dev"], "train", "dev"),
        (["seg_train/seg_train", "seg_test/seg_test", "seg_pred"], "seg_train", "seg_test"),
        (["train_images", "test_images"], "train_images", "test_images"),
        (["train_images"], "train_images", "train_images"),
        (["Train2017", "Val2017"], "Train2017", "Val2017"),
        (["train", "corrupted_val", "test"], "train", "test"),
        (["wrapper/train", "wrapper/val"], "train", "val"),
    ],
)
def test_split_folders_by_other_names(model, tmp_path, folders, training, evaluation):
    for folder in folders:
        write_color_folders(tmp_path / folder, 1)
    assert (open_data(tmp_path).images(None, FOR_TRAINING).split, load_data(tmp_path).split) == (training, evaluation)
    assert (load_data(tmp_path, "train").split, accuracy(model, tmp_path)) == (training, 1)


@pytest.mark.parametrize(
    ("folders", "message", "settled"),
    [
        (["train", "val", "validation"], "several validation splits.*--split", {"split": "val"}),
        (["train", "corrupted_val"], "several splits.*--split", {"split": "corrupted_val"}),
        (["site_a", "site_b"], "--format split-folders", {"format": "split-folders", "split": "site_a"}),
    ],
)
def test_ambiguous_splits_are_settled_by_an_option(tmp_path, folders, message, settled):
    for folder in folders:
        write_color_folders(tmp_path / folder, 1)
    with pytest.raises(InputError, match=message):
        load_data(tmp_path)
    assert load_data(tmp_path, **settled).present_classes == sorted(COLORS)


def test_classes_that_sound_like_splits_stay_classes(tmp_path):
    names = ["bullet_train", "car", "test_tube"]
    assert load_data(write_color_folders(tmp_path, 1, names)).present_classes == names


def test_a_network_drives_thumbnails_are_not_data(colors):
    write(colors, {"red/@eaDir/0.png/SYNOPHOTO_THUMB_M.jpg": png(0), "#recycle/old.png": png(1)})
    assert (len(load_data(colors)), load_data(colors).passed_over) == (30, {"hidden": 2})


JSON_LINES = "\n".join(json.dumps({"file_name": f"{name}.png", "label": color, "boxes": []}) for name, color in ROWS)
FIFTYONE = json.dumps({"classes": COLORS, "labels": {name: COLORS.index(color) for name, color in ROWS}})
LAYOUTS = {
    "metadata.csv": pictures("test/") | {"test/metadata.csv": table("file_name,label", "{}.png,{}")},
    "metadata.jsonl": pictures() | {"metadata.jsonl": JSON_LINES},
    "Kaggle": pictures("train_images/")
    | {"test_images/000.png": png(0, 99), "train.csv": table("id,label", "{},{}")}
    | {"sample_submission.csv": "id,label\n000,blue"},
    "one-hot": pictures("valid/")
    | {"valid/_classes.csv": table("filename, red, green, blue", "{0}.png, {2}, {3}, {4}")},
    "FiftyOne": pictures("data/") | {"labels.json": FIFTYONE},
    "labels beside images": pictures("images/") | {"labels.csv": table("image,width,class", "{}.png,8,{}")},
}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_labels_in_a_table_are_found(model, tmp_path, layout, packed):
    data = write(tmp_path / "data", LAYOUTS[layout])
    images = load_data(
        shutil.make_archive(data, "zip", data) if packed else data, "train" if layout == "Kaggle" else None
    )
    assert (len(images), accuracy(model, images), "a table" in str(images)) == (6, 1, True)


def test_images_that_a_table_leaves_out_are_counted(tmp_path):
    write(tmp_path, LAYOUTS["metadata.jsonl"] | {"new.png": png(0)})
    assert load_data(tmp_path).passed_over == {"not in the table": 1}


@pytest.mark.parametrize(
    ("title", "values"), [("set", ("train", "val")), ("is_valid", ("False", "True")), ("x", ("TRAIN", "test"))]
)
def test_a_column_of_splits_by_another_name(tmp_path, title, values):
    lines = [f"{name}.png,{color},{values[int(name) > 3]}" for name, color in ROWS]
    write(tmp_path, pictures() | {"list.csv": "\n".join([f"path,color,{title}", *lines])})
    assert load_data(tmp_path / "list.csv").ids == ["004.png", "005.png"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('path,label\n000.png,red\n001.png,"green\n002.png,blue', "line 3 opens a quote"),
        ('path,label,note\n000.png,red,"big\n001.png,green,\n002.png,blue,12"', "line 2 opens a quote"),
    ],
)
def test_rows_are_never_lost_or_merged_silently(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_data(write(tmp_path, pictures() | {"list.csv": text}) / "list.csv")


def test_a_note_may_run_over_lines_and_na_is_a_class_among_names(tmp_path):
    write(
        tmp_path,
        pictures()
        | {"a.csv": 'path,label,note\n000.png,NA,"two\nlines"\n001.png,EU,', "b.csv": "000.png,NA\n001.png,1"},
    )
    assert load_data(tmp_path / "a.csv").present_classes == ["EU", "NA"]
    assert load_data(tmp_path / "b.csv").passed_over == {"no label": 1}


def write_columns(path, **columns):
    pq.write_table(pa.table({"image": [{"bytes": png(at)} for at in range(3)], **columns}), path)
    return path


@pytest.mark.parametrize("title", ["cls", "class", "target", "color"])
def test_parquet_labels_by_other_names(model, tmp_path, title):
    assert accuracy(model, write_columns(tmp_path / "a.parquet", id=[7, 8, 9], **{title: COLORS})) == 1


def test_parquet_columns_that_are_unclear_or_hold_splits(tmp_path):
    with pytest.raises(InputError, match="--label-column with one of 'a', 'b'"):
        load_data(write_columns(tmp_path / "a.parquet", a=COLORS, b=COLORS))
    assert load_data(write_columns(tmp_path / "b.parquet", label=COLORS, split=["train", "val", "val"])).ids == [
        "b/1",
        "b/2",
    ]


def test_the_hubs_partial_splits_and_configs(tmp_path, monkeypatch):
    names = [f"{config}/partial-{split}/0000.parquet" for config in ("small", "full") for split in ("train", "test")]
    for count, name in enumerate(names, 1):
        write_parquet(tmp_path / name, [0] * count)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: names)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name, **__: tmp_path / name)
    with pytest.raises(InputError, match="as in someone/colors:full"):
        load_data("someone/colors")
    assert (len(load_data("someone/colors:small")), len(load_data("hf:someone/colors:full", "train"))) == (2, 3)


def test_letter_case_parts_real_classes_and_joins_typing_variants(model, tmp_path):
    rows = {"letters": ["A", "a", "B"], "variants": ["Red", "green", "blue", "red"]}
    for name, labels in rows.items():
        write(
            tmp_path, pictures() | {f"{name}.csv": "\n".join(f"00{at}.png,{label}" for at, label in enumerate(labels))}
        )
    assert (
        accuracy(load_model(ChannelMeans(), preprocessing=PLAIN, classes=rows["letters"]), tmp_path / "letters.csv")
        == 1
    )
    assert accuracy(model, tmp_path / "variants.csv") == 1

    options = {"recipe": SHORT, "preprocessing": {"size": 8}}
    with pytest.raises(InputError, match="--label-map 'Red=red'"):
        train("cifar_resnet20", tmp_path / "variants.csv", tmp_path / "m", **options)
    merged = train("cifar_resnet20", tmp_path / "variants.csv", tmp_path / "m", label_map={"Red": "red"}, **options)
    assert sorted(merged.classes) == sorted(COLORS)


def test_the_hubs_imagenet_names_need_no_mapping(tmp_path):
    known = [spellings(name) for name in imagenet_classes()]
    names = [each[-2] for each in known]  # Among them two cranes, two maillots and two cardigans.
    for listed in (names, [name.partition(",")[0] for name in names]):
        images = load_data(write_parquet(tmp_path / "val.parquet", [0] * 1000, range(1000), listed))
        assert list(LabelRules().match(images, known, 1000).values()) == list(range(1000))
    some = load_data(write_color_folders(tmp_path / "some", 1, ["cardigan", "crane", "crane2"]))
    assert LabelRules().match(some, known, 1000) == {"cardigan": 474, "crane": 134, "crane2": 517}
