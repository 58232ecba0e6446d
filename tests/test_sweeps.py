import numpy as np
import pytest
from PIL import Image
from skimage import color
from toys import read_rows

from tintproof import audit, compare, load_data


def test_each_level_is_scored_and_the_headline_is_the_worst(model, colors):
    (result,) = audit(model, colors, attacks="channel-order:order=bgr/gbr/rbg").attacks.values()
    assert {level.label: level.accuracy for level in result.sweep.levels} == pytest.approx(
        {"bgr": 1 / 3, "gbr": 0, "rbg": 1 / 3}
    )
    assert (result.sweep.worst_level.label, result.accuracy, result.spread) == ("gbr", 0, None)


def test_a_sweep_runs_on_its_own_seeded_sample(model, colors, tmp_path):
    report = audit(model, colors, tmp_path / "run", attacks=["bgr", "gamma:images=12"])
    swept = {row["image_id"] for row in read_rows(tmp_path / "run") if row["attack"] == "gamma:images=12"}
    assert [result.images for result in report.attacks.values()] == [30, 12]
    assert swept == set(load_data(colors).sample(12, seed=0).ids)


def test_the_smallest_breaking_shift(model, tmp_path):
    """Pure red still leads after 40 degrees, and has turned green after 80."""
    for name, rgb in (("red", (200, 0, 0)), ("green", (90, 100, 90))):
        (tmp_path / name).mkdir()
        Image.new("RGB", (8, 8), rgb).save(tmp_path / name / "a.png")
    (result,) = audit(model, tmp_path, attacks="hue:degrees=40/80/120").attacks.values()
    faint, vivid = result.sweep.smallest_breaks
    assert (faint.image_id, vivid.image_id, result.sweep.levels[vivid.level].label) == (
        "green/a.png",
        "red/a.png",
        "+80°",
    )
    expected = color.deltaE_ciede2000(*color.rgb2lab(np.array([(200, 0, 0), (133, 200, 0)]) / 255))
    assert vivid.delta_e == pytest.approx(expected, abs=0.02)
    assert {example.trial for example in result.examples} == {vivid.level}


def test_destinations_and_histograms(model, colors):
    (result,) = audit(model, colors / "red", attacks="bgr").attacks.values()
    assert [(each.name, each.share, each.flips) for each in result.flips_to] == [("blue", 1, 10)]
    reds = np.stack([np.asarray(Image.open(path))[..., 0] for path in (colors / "red").iterdir()])
    expected = np.histogram(reds, 32, (0, 256))[0] / reds.size
    assert result.histogram_before.red == result.histogram_after.blue == pytest.approx(expected, abs=1e-5)


def test_sweeps_compare_level_by_level(model, colors, tmp_path):
    audit(model, colors, tmp_path / "run", attacks="exposure:stops=-1/1")
    assert list(compare(tmp_path / "run", tmp_path / "run").levels["exposure:stops=-1/1"]) == ["-1 stops", "+1 stops"]
