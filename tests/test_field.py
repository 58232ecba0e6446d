"""Field photos: the shift is recovered from unpaired photos, and whatever color cannot explain is said."""

import json
import re

import numpy as np
import pytest
import torch
from PIL import Image
from toys import COLORS, PLAIN, ChannelMeans, lamp_model, write_lamp_folders

import tintproof
from tintproof import InputError, NoSafeModel
from tintproof.attacks.field import FieldShift
from tintproof.color.camera_shift import shifted, unshifted
from tintproof.color.illuminants import lamp_of, lighting_matrix
from tintproof.color.pixels import to_float
from tintproof.color.shift_estimation import estimate_shift
from tintproof.report.schema import PhysicalShift
from tintproof.report.wording import field_shift
from tintproof.stats.scores import _with_the_estimates_error

SIDE = 24
BRIEF = {"min_steps": 250, "max_steps": 250}


def scenes(count, seed, patches=6, classes=(0, 1, 2)):
    """Patches of muted color, with a little more of the channel that is the label."""
    random = np.random.default_rng(seed)
    labels = random.choice(classes, count)
    colors = random.uniform(50, 170, (count, patches, patches, 1)) + random.normal(0, 9, (count, patches, patches, 3))
    colors += 8 * np.eye(3)[labels][:, None, None]
    return colors.repeat(SIDE // patches, 1).repeat(SIDE // patches, 2).astype(np.uint8), labels


def lit(pixels, gains):
    """By IEC 61966-2-1, for values above its linear toe."""
    light = ((pixels / 255 + 0.055) / 1.055) ** 2.4 * gains
    return ((1.055 * light ** (1 / 2.4) - 0.055).clip(0, 1) * 255).round().astype(np.uint8)


def planes(pixels):
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)


def audited(field, out=None, labeled=True, **options):
    model = tintproof.load_model(ChannelMeans(), preprocessing=PLAIN | {"size": SIDE}, classes=COLORS)
    data = tintproof.load_data(scenes(300, 0), classes=COLORS, labeled=labeled)
    return tintproof.audit(model, data, out, field=field, **({"attacks": "identity"} | options))


WARM = np.array([1.35, 1, 0.7]) / 2


def test_a_warm_dark_room_is_measured_and_its_cost_predicted(tmp_path):
    pixels, labels = scenes(2000, 1)
    truth = (lit(pixels, WARM).mean((1, 2)).argmax(1) == labels).mean()
    report = audited(lit(pixels[:50], WARM), tmp_path / "run", suite="camera")
    result, shift = report.attacks["field"], report.field.shift

    assert next(iter(report.attacks)) == "field"
    assert result.accuracy == pytest.approx(truth, abs=0.08)
    assert result.ci95[0] < truth < result.ci95[1]
    assert shift.stops == pytest.approx(-0.93, abs=0.3)  # WARM's luminance, of which a tone curve can explain part.
    assert 4400 < shift.kelvin < 5000
    assert report.verdict.outcome == "breaks"
    assert re.match(r"The 50 field photos are about \d+ K warmer, [\d.]+ stops darker", report.verdict.headline)
    assert any("outside the model's working range in white-balance" in line for line in report.verdict.details)
    assert report.field.changed_when_undone == pytest.approx(1 - truth, abs=0.2)
    assert tintproof.gate(tmp_path / "run", max_drop="field=5%").outcome == "failed"
    assert tintproof.load_report(tmp_path / "run") == report
    page = (tmp_path / "run/report.html").read_text()
    assert page.count('alt="Field photos"') == 6
    assert 'class="field"' in page


def test_runs_with_other_field_photos_are_compared_on_the_rest(tmp_path):
    for name, gains in (("warm", WARM), ("dark", 0.3)):
        audited(lit(scenes(30, 1)[0], gains), tmp_path / name)
    assert list(tintproof.compare(tmp_path / "warm", tmp_path / "dark").attacks) == ["identity"]
    assert tintproof.compare(tmp_path / "warm", tmp_path / "warm").attacks["field"].change == 0


def test_without_labels_it_predicts_flips():
    result = audited(lit(scenes(50, 1)[0], WARM), labeled=False).attacks["field"]
    assert result.accuracy is None
    assert result.flip_rate == pytest.approx(2 / 3, abs=0.1)  # Everything turns red, and a third was already.


def test_two_samples_of_the_same_data_rarely_show_a_shift():
    estimates = [estimate_shift(planes(scenes(80, seed)[0]), planes(scenes(30, 99 + seed)[0]), 0) for seed in range(20)]
    assert sum(each.is_found for each in estimates) <= 2
    assert 0.3 < np.mean([each.p_value for each in estimates]) < 0.7


def test_a_shift_that_leaves_no_overlap_is_found():
    estimate = estimate_shift(planes(scenes(40, 0)[0]), planes(lit(scenes(30, 1)[0], 1 / 8)), 0)
    assert estimate.is_found
    assert estimate.settings[0] == pytest.approx(-3, abs=0.3)


def test_no_shift_is_said_and_passes_the_gate():
    report = audited(scenes(200, 1)[0])
    assert report.verdict.headline.startswith("No shift found in the 200 field photos")
    assert (report.attacks["field"].drop, report.verdict.outcome) == (0, "holds")
    assert tintproof.gate(report, max_drop="field=5%")


@pytest.mark.parametrize(
    ("field", "cause"),
    [(scenes(50, 1, classes=(0,))[0], "other proportions"), (scenes(50, 1, patches=24)[0], "scale")],
    ids=["balance", "scale"],
)
def test_other_content_gets_no_confident_figure(field, cause):
    report = audited(field)
    assert "differ in more than color" in report.verdict.headline
    assert cause in " ".join(report.field.other_differences)
    assert report.attacks["field"].ci95 == (0, 1)
    assert report.verdict.outcome == tintproof.gate(report, max_drop="field=5%").outcome == "undecided"


def test_too_few_photos_and_copies_are_counted():
    with pytest.raises(InputError, match=r"at least 20 .* has 8\. Add 12 more"):
        audited(scenes(8, 1)[0])
    with pytest.raises(InputError, match="has 40, of which 5 are different"):
        audited(np.tile(scenes(5, 1)[0], (8, 1, 1, 1)))


def test_a_folder_and_a_list_of_paths_give_the_same_shift(tmp_path):
    for number, pixels in enumerate(lit(scenes(30, 1)[0], WARM)):
        Image.fromarray(pixels).save(tmp_path / f"{number:02}.png")
    assert audited(tmp_path).field.shift == audited(sorted(tmp_path.iterdir())).field.shift


def test_undoing_a_shift_gives_the_images_back():
    images, black = to_float(planes(scenes(4, 0)[0])), torch.tensor([0.03, 0.03, 0.01])
    settings = torch.tensor([[-0.4, 0.2, 0.1, 0.2, -0.3, 0.2, 0.03]])
    assert (shifted(images, settings, black) - images).abs().mean() > 0.03
    assert torch.allclose(unshifted(shifted(images, settings, black), settings, black), images, atol=1e-4)


def test_no_lamp_changes_the_black_level():
    black = torch.tensor([0.03, 0.03, 0.01])
    lamp = torch.tensor([[1, 0.5, 0, 0, 0, 0, 0]])
    assert torch.allclose(shifted(black.view(1, 3, 1, 1), lamp, black).flatten(), black, atol=1e-5)


@pytest.mark.parametrize(("kelvin", "tint"), [(3000, 0), (5000, 0.01), (9000, -0.01)])
def test_a_lamp_of_the_sweep_is_named_as_the_sweep_names_it(kelvin, tint):
    found = lamp_of(2 * lighting_matrix(kelvin, tint).sum(1))
    assert found == (pytest.approx(kelvin, rel=0.03), pytest.approx(tint, abs=0.001), pytest.approx(1, abs=0.02))


def test_the_guesses_have_the_estimates_mean_and_covariance():
    errors = np.random.default_rng(0).normal(size=(7, 7))
    best, *others = (each.parameters for each in FieldShift(tuple(range(7)), tuple(map(tuple, errors))).guesses())
    assert np.allclose(np.mean(others, 0), best)
    assert np.allclose(np.cov(np.transpose(others), ddof=0), errors.T @ errors)


def test_the_estimates_error_adds_to_the_sampling_error_in_quadrature():
    stray = 0.04 / 1.959964
    guesses = [{"score": 0.5, "ci95": (0.47, 0.53)}, {"score": 0.5 - stray}, {"score": 0.5}]
    assert _with_the_estimates_error(guesses)["ci95"] == pytest.approx((0.45, 0.53))


def test_a_shift_in_words():
    shift = PhysicalShift(kelvin=5290, tint=0.001, stops=-0.52, power=1.01, factor=1, degrees=0, haze=0)
    assert field_shift(shift) == "about 1200 K warmer, half a stop darker"


def test_hardening_wins_back_the_fields_loss(tmp_path):
    data, there = write_lamp_folders(tmp_path / "data", 100), write_lamp_folders(tmp_path / "there", 100, seed=1)
    for path in there.rglob("*.png"):
        Image.fromarray(lit(np.asarray(Image.open(path)), 0.4)).save(path)
    photos = tintproof.load_data(there).sample(50, 0)
    result = tintproof.harden(lamp_model(), data, field=photos, method="shield", recipe=BRIEF, out=tmp_path / "model")

    before, after = (tintproof.audit(each, there, attacks="identity").clean for each in (lamp_model(), result.model))
    assert before.accuracy == 0.5
    assert after.accuracy > 0.9
    assert "stops darker" in result.remarks[0]
    assert json.loads((tmp_path / "model/audits/after/report.json").read_text())["attacks"]["field"]["drop"] < 0.1
    with pytest.raises(NoSafeModel, match="No shift found"):
        tintproof.harden(lamp_model(), data, field=write_lamp_folders(tmp_path / "same", 25, 2), out=tmp_path / "none")


def test_random_light_from_a_run_reaches_a_field_beyond_its_conditions():
    report = audited(lit(scenes(50, 1)[0], 1 / 8), conditions="stops=-1..1")
    levels = tintproof.RandomLight.from_run(report, p=1)(torch.full((500, 3, 4, 4), 0.5)).mean((1, 2, 3))
    assert 0.25 < (levels < 0.25).float().mean() < 0.6  # One stop darker is 0.36, and three are 0.18.
