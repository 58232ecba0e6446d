import pytest
from timm.data.readers.reader_image_folder import find_images_and_targets
from torchvision.datasets import ImageFolder
from toys import COLORS, PLAIN, ChannelMeans, accuracy, write_color_folders

from tintproof import InputError, audit, load_data, load_model
from tintproof.data.labels import LabelRules
from tintproof.models.classes import display_names, imagenet_classes, spellings

NAMELESS = load_model(ChannelMeans(), preprocessing=PLAIN)


def imagenet_matches(tmp_path, names, renames=None):
    known = [spellings(name) for name in imagenet_classes()]
    return LabelRules(renames or {}).match(load_data(write_color_folders(tmp_path, 1, names)), known, 1000)


def test_labels_match_by_wordnet_id_or_name(tmp_path):
    expected = {"n01443537": 1, "Great_White_Shark": 2, "n02085620-Chihuahua": 151}
    assert imagenet_matches(tmp_path, list(expected)) == expected


def test_an_ambiguous_name_is_an_error_that_can_be_settled(tmp_path):
    with pytest.raises(InputError, match=r"'n02012849', 'n03126707'.*--label-map 'crane=n02012849'"):
        imagenet_matches(tmp_path / "a", ["crane"])
    assert imagenet_matches(tmp_path / "b", ["crane"], {"crane": "n03126707"}) == {"crane": 517}


def test_every_imagenet_class_has_a_title_of_its_own():
    titles = display_names(imagenet_classes())
    assert (titles[0], titles[134], len(set(titles))) == ("tench", "crane (n02012849)", 1000)


def test_a_subset_keeps_the_models_numbers_and_the_report_shows_them(model, tmp_path):
    data = write_color_folders(tmp_path / "data", 2, ["x", "y", "BLUE"])
    for name in "xy":
        (data / name).rename(data / f".{name}")
    report = audit(model, data, tmp_path / "run", attacks="identity")
    assert (report.clean.accuracy, report.provenance.data.class_matches) == (1, {"BLUE": 2})
    assert "BLUE → blue" in (tmp_path / "run/report.html").read_text("utf-8")


def test_numbered_folders_are_ambiguous_until_the_order_is_named(model, tmp_path):
    data = write_color_folders(tmp_path, 2, ["1", "2", "10"])
    for subject in (model, NAMELESS):
        with pytest.raises(InputError, match=r"--label-order index.*text.*natural"):
            audit(subject, data)
    peers = {"text": ImageFolder(data).class_to_idx, "natural": find_images_and_targets(str(data))[1]}
    for order, expected in peers.items():
        assert audit(NAMELESS, data, attacks="bgr", label_order=order).provenance.data.class_matches == expected
    assert (accuracy(model, data, label_order="natural"), accuracy(model, data, label_order="text")) == (1, 1 / 3)
    with pytest.raises(InputError, match="from 0 to 2, not '10'"):
        audit(model, data, label_order="index")


def test_numbers_that_the_model_has_as_names_need_no_option(tmp_path):
    names = ["10", "1", "2"]
    assert (
        accuracy(
            load_model(ChannelMeans(), preprocessing=PLAIN, classes=names), write_color_folders(tmp_path, 1, names)
        )
        == 1
    )


def test_a_class_missing_from_one_split_shifts_nothing(tmp_path):
    write_color_folders(tmp_path / "train", 1, "abc")
    write_color_folders(tmp_path / "val", 1, ["a", ".b", "c"])
    report = audit(NAMELESS, tmp_path, attacks="identity", label_order="text")
    assert (report.clean.accuracy, [each.name for each in report.clean.per_class]) == (1, ["a", "c"])
    with pytest.raises(InputError, match="needs all of the model's 3 classes"):
        audit(NAMELESS, tmp_path / "val", label_order="text")


def test_caltechs_numbers_before_names_are_ignored(model, tmp_path):
    assert (
        accuracy(model, write_color_folders(tmp_path, 1, [f"00{9 - at}.{name}" for at, name in enumerate(COLORS)])) == 1
    )
