import pytest
from toys import COLORS, PLAIN, ChannelMeans, write_color_folders

from tintproof import InputError, audit, compare, load_model
from tintproof.report.summary import summary_of_change


class BlindToBlue(ChannelMeans):
    """Calls both red and blue images red, so a swap of the two no longer changes its answer."""

    def forward(self, images):
        means = super().forward(images)
        return means @ means.new_tensor([[1, 0, 0], [0, 1.5, 0], [1, 0, 0]])


@pytest.fixture
def runs(model, tmp_path):
    colors = write_color_folders(tmp_path / "data", 20)

    def run(first=None, second=None, data=colors):
        other = load_model(BlindToBlue(), preprocessing=PLAIN, classes=COLORS)
        audit(model, data, tmp_path / "a", **{"attacks": "bgr"} | (first or {}))
        audit(other, data, tmp_path / "b", **{"attacks": "bgr", "batch_size": 7} | (second or {}))
        return tmp_path / "a", tmp_path / "b"

    return run


def test_shows_the_gain_and_the_class_that_paid_for_it(runs):
    comparison = compare(*runs())
    assert (comparison.clean.change, comparison.attacks["bgr"].change) == pytest.approx((-1 / 3, 1 / 3))
    assert {name: each.change for name, each in comparison.clean_per_class.items()} == {
        "red": 0,
        "green": 0,
        "blue": -1,
    }
    verdict = summary_of_change(comparison)
    assert verdict.headline == "The model got worse on clean images, and better under bgr."
    assert "Classes that lost clean accuracy: blue." in verdict.details[-1]


def test_a_bug_that_the_suite_added_stands_below_the_headline(runs):
    default = {"attacks": None, "conditions": "stops=-1..1"}
    summary = summary_of_change(compare(*reversed(runs(default, default))))
    assert (summary.rating != "bad", "bgr" in summary.headline) == (True, False)
    assert summary.details[-1].startswith("Beyond what cameras do, it got worse under bgr")


def test_without_labels_fewer_flips_are_better(runs, tmp_path):
    comparison = compare(*runs(data=tmp_path / "data/blue"))
    assert (comparison.clean, comparison.attacks["bgr"].change, comparison.clean_answers_changed) == (None, -1, 1)
    assert comparison.rating_of(comparison.attacks["bgr"]) == "good"


def test_attacks_pair_on_settings_and_not_on_keys(runs):
    comparison = compare(*runs({"attacks": ["ccp-fixed:scale=1", "bgr"]}, {"attacks": "ccp-fixed", "scale": 1}))
    assert (list(comparison.attacks), comparison.unpaired) == (["ccp-fixed:scale=1"], ["bgr"])


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"seed": 1}, "--seed"),
        ({}, {"trials": 2}, "--trials"),
        ({}, {"attacks": "grayscale"}, "no attack in common"),
        ({"attacks": "ccp-variable"}, {"attacks": "ccp-variable", "scale": 1}, "different settings"),
    ],
)
def test_a_mismatch_is_refused(runs, first, second, message):
    with pytest.raises(InputError, match=message):
        compare(*runs(first, second))


def test_other_images_under_the_same_names_are_refused(model, runs, tmp_path):
    before, _ = runs()
    audit(model, write_color_folders(tmp_path / "other", 20, first_seed=50), tmp_path / "c", attacks="bgr")
    with pytest.raises(InputError, match="different images"):
        compare(before, tmp_path / "c")
