"""Field photos: the shift is recovered from unpaired photos, and whatever color cannot explain is said."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from test_training import StopAt
from toys import COLORS, PLAIN, ChannelMeans, lamp_model, write_lamp_folders

import tintproof
from tintproof import InputError, NoSafeModel
from tintproof.color.camera import lamp_of, lighting_matrix
from tintproof.color.matching import Match, PhotoColors, as_cube, curved, fit_curves
from tintproof.report.schema import PhysicalShift
from tintproof.report.wording import field_shift
from tintproof.training import loop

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


def matched(own, field):
    return Match(PhotoColors.of([planes(own)]), PhotoColors.of([planes(field)]))


def test_two_samples_of_the_same_data_rarely_show_a_shift():
    matches = [matched(scenes(80, seed)[0], scenes(30, 99 + seed)[0]) for seed in range(40)]
    assert sum(each.is_shifted or each.shows_other_things for each in matches) <= 2
    assert 0.35 < np.mean([each.lights[0].p_value for each in matches]) < 0.65


def test_no_shift_is_said_and_passes_the_gate():
    report = audited(scenes(200, 1)[0])
    assert report.verdict.headline.startswith("No shift found in the 200 field photos")
    assert (report.attacks["field"].drop, report.verdict.outcome) == (0, "holds")
    assert tintproof.gate(report, max_drop="field=5%")


def test_other_shares_of_the_classes_are_no_shift():
    """Here the class is a color, so one class alone looks just like a cast."""
    assert audited(scenes(100, 1, classes=(0,))[0]).field.shift is None


def test_other_things_get_no_number_and_the_advice_to_label(tmp_path):
    stripes = np.tile(scenes(50, 1)[0][:, :1], (1, SIDE, 1, 1))
    report = audited(lit(stripes, WARM), tmp_path / "run", suite="camera")
    assert (report.attacks["field"].score, report.attacks["field"].ci95) == (None, None)
    assert "what they cost is unknown" in report.verdict.headline
    assert report.verdict.advice.startswith("Label about 100")
    assert tintproof.gate(tmp_path / "run", max_drop="field=5%").outcome == "undecided"
    with pytest.raises(InputError, match="other things"):
        tintproof.calibrate(scenes(100, 0)[0], stripes)


def test_one_photo_in_four_under_another_light_is_found_and_corrected_alone():
    pixels, labels = scenes(100, 1)
    field = np.concatenate([lit(pixels[:25], WARM / 8), pixels[25:]])
    report = audited(field)
    assert [(light.photos, bool(light.shift)) for light in report.field.lights] == [(25, True), (75, False)]
    assert report.verdict.command.startswith("tintproof.harden")  # One table would spoil the other three in four.
    low, high = report.attacks["field"].ci95
    assert low < (field.mean((1, 2)).argmax(1) == labels).mean() < high < 0.95
    calibrated = tintproof.calibrate(scenes(300, 0)[0], field)(planes(field) / 255) * 255
    assert (calibrated - planes(pixels))[25:].abs().max() < 0.01
    assert (calibrated - planes(pixels))[:25].abs().mean() < 4


def test_a_cast_that_is_small_beside_the_content_is_one_light(real_data):
    """Solid cards differ more from outlined ones than the blue lamp moves either."""
    cards = real_data / "real-light/cards"
    for seed in range(6):
        photos = tintproof.load_data(cards / "blue.zip", labeled=False).sample(100, seed)
        curves = tintproof.calibrate(cards / "home.zip", photos).curves
        assert (curves[:, 2, 20] < curves[:, 0, 20] - 0.05).all()


def test_calibrating_is_offered_first_only_if_the_model_is_then_as_sure_as_at_home():
    def by_sharpness(images):
        edges = images.diff(dim=3).abs().amax((1, 2, 3))
        return images.mean((2, 3)) * 4000 * edges[:, None] ** 4

    model = tintproof.load_model(by_sharpness, preprocessing=PLAIN | {"size": SIDE}, classes=COLORS)
    data, sharp = tintproof.load_data(scenes(300, 0), classes=COLORS), lit(scenes(100, 1)[0], WARM)
    soft = np.stack([Image.fromarray(each).filter(ImageFilter.GaussianBlur(0.8)) for each in sharp])
    verdicts = [tintproof.audit(model, data, field=each, attacks="identity").verdict for each in (sharp, soft)]
    assert [each.command.split("(")[0] for each in verdicts] == ["tintproof.calibrate", "tintproof.harden"]


def write_folders(root, pixels, names):
    for number, (each, name) in enumerate(zip(pixels, names, strict=True)):
        (root / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(each).save(root / name / f"{number}.png")
    return root


def test_labels_that_the_field_photos_have_give_the_measured_score(tmp_path):
    pixels, labels = scenes(60, 1)
    field = lit(pixels, WARM)
    report = audited(write_folders(tmp_path / "classes", field, np.array(COLORS)[labels]))
    assert report.attacks["field"].score == pytest.approx((field.mean((1, 2)).argmax(1) == labels).mean())
    assert report.field.calibrated.value > 0.9
    by_day = audited(write_folders(tmp_path / "days", field, ["monday", "tuesday"] * 30))
    assert (by_day.field.measured, by_day.field.photos) == (None, 60)


def test_curves_undo_a_known_tone_curve_and_their_inverse_gives_it_back():
    levels = np.tile(np.linspace(0.05, 0.9, 13), (3, 1))
    darker = levels**1.5 * np.array([[0.9], [0.7], [0.5]])
    before, after = (torch.tensor(each).float()[None, :, None] for each in (levels, darker))
    assert torch.allclose(curved(before, fit_curves(levels, darker)), after, atol=0.015)
    assert torch.allclose(curved(after, fit_curves(darker, levels)), before, atol=0.025)


@pytest.fixture
def shop(cli, tmp_path):
    """The table that the audit's own command writes, a field photo, and that photo under the usual light."""
    pixels, labels = scenes(300, 0)
    data = write_folders(tmp_path / "data", pixels, np.array(COLORS)[labels])
    there = scenes(100, 1)[0]
    field = write_folders(tmp_path / "shop", lit(there, WARM), ["."] * 100)
    model = ["toys:ChannelMeans", "--size", SIDE, "--mean", 0, "--std", 1, "--classes", ",".join(COLORS)]
    cli("audit", model[0], data, *model[1:], "--field", field, "--attack", "identity", "--out", tmp_path / "run")
    cli(*shlex.split(tintproof.load_report(tmp_path / "run").verdict.command)[1:])
    return tmp_path / "run.cube", field / "0.png", there[0].astype(int)


def test_pillow_reads_the_table_that_the_audit_offers(shop):
    cube, photo, wanted = shop
    table = ImageFilter.Color3DLUT(33, np.loadtxt(cube, skiprows=2))
    assert np.abs(np.asarray(Image.open(photo).filter(table)) - wanted).mean() < 3
    assert Image.open(cube.with_suffix(".png")).width > 0


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not installed")
def test_ffmpeg_gives_the_modules_colors(shop):
    cube, photo, _ = shop
    command = ["ffmpeg", "-i", photo, "-vf", f"lut3d={cube.name}", "by-ffmpeg.png"]
    subprocess.run(command, cwd=cube.parent, check=True, capture_output=True)
    module = tintproof.calibrate(cube.parent / "data", photo.parent)
    wanted = module(planes(np.array(Image.open(photo))[None]) / 255)[0] * 255
    assert (planes(np.array(Image.open(cube.parent / "by-ffmpeg.png"))[None])[0] - wanted).abs().max() <= 1


def test_calibrate_replaces_only_its_own_files_and_only_if_asked(tmp_path):
    own, field, out = scenes(100, 0)[0], lit(scenes(50, 1)[0], WARM), tmp_path / "shop.cube"
    tintproof.calibrate(own, field, out)
    with pytest.raises(InputError, match="--overwrite"):
        tintproof.calibrate(own, field, out)
    tintproof.calibrate(own, field, out, overwrite=True)
    Image.new("RGB", (4, 4)).save(tmp_path / "shop.png")
    with pytest.raises(InputError, match="in the way"):
        tintproof.calibrate(own, field, out, overwrite=True)


def test_too_few_photos_and_copies_are_counted():
    with pytest.raises(InputError, match=r"at least 20 .* has 8\. Add 12 more"):
        audited(scenes(8, 1)[0])
    with pytest.raises(InputError, match="has 40, of which 5 are different"):
        audited(np.tile(scenes(5, 1)[0], (8, 1, 1, 1)))


def test_a_folder_and_a_list_of_paths_give_the_same_shift(tmp_path):
    for number, pixels in enumerate(lit(scenes(30, 1)[0], WARM)):
        Image.fromarray(pixels).save(tmp_path / f"{number:02}.png")
    assert audited(tmp_path).field.shift == audited(sorted(tmp_path.iterdir())).field.shift


@pytest.mark.parametrize(("kelvin", "tint"), [(3000, 0), (5000, 0.01), (9000, -0.01)])
def test_a_lamp_of_the_sweep_is_named_as_the_sweep_names_it(kelvin, tint):
    found = lamp_of(2 * lighting_matrix(kelvin, tint).sum(1))
    assert found == (pytest.approx(kelvin, rel=0.03), pytest.approx(tint, abs=0.001), pytest.approx(1, abs=0.02))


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


def test_an_interrupted_job_does_not_resume_for_another_field(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    model = tintproof.load_model(ChannelMeans(), preprocessing=PLAIN | {"size": SIDE}, classes=COLORS)
    data, there = tintproof.load_data(scenes(300, 0), classes=COLORS), scenes(50, 1)[0]
    options = {"conditions": "stops=-1..1", "out": tmp_path / "model"}
    with pytest.raises(KeyboardInterrupt):
        tintproof.harden(model, data, field=lit(there, WARM), progress=StopAt(3), **options)
    with pytest.raises(InputError, match="other settings"):
        tintproof.harden(model, data, field=lit(there, WARM[::-1]), **options)


def test_random_light_from_a_run_reaches_a_field_beyond_its_conditions():
    report = audited(lit(scenes(50, 1)[0], 1 / 8), conditions="stops=-1..1")
    levels = tintproof.RandomLight.from_run(report, p=1)(torch.full((500, 3, 4, 4), 0.5)).mean((1, 2, 3))
    assert 0.25 < (levels < 0.25).float().mean() < 0.6  # One stop darker is 0.36, and three are 0.18.


def test_the_lines_for_pillow_and_opencv_in_the_docs_apply_the_table(tmp_path, monkeypatch):
    import cv2

    monkeypatch.chdir(tmp_path)
    Path("shop.cube").write_bytes(as_cube(torch.linspace(0, 1, 33) ** torch.tensor([[0.7], [1.0], [1.5]])))
    pixels = np.random.default_rng(0).integers(16, 256, (8, 8, 3), np.uint8)
    names = {
        "picture": Image.fromarray(pixels),
        "bgr": pixels[..., ::-1].copy(),
        "cv2": cv2,
        "ImageFilter": ImageFilter,
    }
    page = (Path(__file__).parent.parent / "docs/field.md").read_text("utf-8")
    exec(page.split("```python")[1].split("```")[0], names)
    expected = 255 * (pixels / 255) ** [0.7, 1, 1.5]
    assert np.abs(np.array(names["calibrated"]) - expected).max() < 1.5
    assert np.abs(names["calibrated_bgr"][..., ::-1] - expected).max() < 1.5


def test_a_clipped_sky_does_not_bend_the_curves():
    """The dusk photos are exposed for the sky, which by day is plain white."""
    scene = np.tile([0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.6, 0.9, 1.2, 1.4, 1.6, 1.8, 1.9], (3, 1))
    curves = fit_curves(scene / 2, scene.clip(max=1))
    assert curves[0, [8, 20, 28]].tolist() == pytest.approx([0.5, 1, 1], abs=0.03)
