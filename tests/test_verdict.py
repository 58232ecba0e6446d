"""The verdict is about light and cameras, leads with where the model works, and gives no pass without evidence."""

import json
import math
import re
import shlex
from collections import Counter

import numpy as np
import pytest
import torch
from toys import COLORS, PLAIN, ChannelMeans, lamp_model, read_rows, tinted, write_color_folders, write_lamp_folders

from tintproof import audit, compare, gate, load_data, load_model
from tintproof.report.summary import summary_of_change

LAMP = ["toys:Lamp", "--size", "8", "--mean", "0", "--std", "1", "--classes", "dim,bright"]


def primaries(per_class, names=COLORS):
    """Colors so pure that no lamp changes which channel leads."""
    pixels = np.random.default_rng(0).integers(0, 30, (3 * per_class, 8, 8, 3), dtype=np.uint8)
    labels = np.arange(len(pixels)) % 3
    pixels[np.arange(len(pixels)), :, :, labels] += 170
    return load_data((pixels, labels), classes=names)


def test_a_model_for_which_color_is_the_label_holds_and_stops_early(model):
    report = audit(model, primaries(1000))
    assert report.verdict.outcome == "holds"
    assert report.verdict.headline == "Holds under everyday conditions: from 3000 K to 10000 K and within 2 stops."
    assert report.verdict.asides[0].startswith("If your code swaps red and blue, it loses 6")
    assert (report.images, report.attacks["exposure"].images) == (3000, 160)
    outcomes = [gate(report, max_drop=f"{scope}5%").outcome for scope in ("", "camera=", "pipeline=", "plausible=")]
    assert outcomes == ["passed", "passed", "failed", "failed"]
    assert report.metrics["conditions/mean_score"] == report.attacks["combined"].score > 0.99


def test_a_limit_without_a_scope_covers_what_was_named_and_is_the_verdicts_line(model):
    data = primaries(200)
    named = audit(model, data, suite="camera", attacks="bgr")
    assert (named.verdict.outcome, gate(named, max_drop="5%").outcome) == ("holds", "failed")
    assert named.verdict.command.endswith("max_drop='camera=5%')")
    assert gate(audit(model, data, suite="quick"), max_drop="5%").outcome == "failed"
    strict = audit(model, data, suite="camera", max_drop="0.2%").verdict
    assert (strict.outcome, "max_drop" in (strict.command or "")) == ("undecided", False)
    assert "The limit is 0.2 points." in " ".join(strict.details)


def test_the_first_lines_say_where_it_fails_and_what_to_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lamp_folders(tmp_path / "my photos", 60)
    lines = cli("audit", *LAMP, "my photos", "--out", "run").splitlines()
    lead = " ".join(" ".join(lines[:2]).split())
    assert lead.startswith("Breaks at 2 stops too dark: accuracy falls from 100.0% to 50.0%")
    assert sum(math.ceil(max(1, len(line)) / 80) for line in lines) <= 24
    (command,) = (shlex.split(line) for line in lines[:12] if "tintproof harden" in line)
    assert command[2:4] == ["toys:Lamp", "my photos"]
    assert (" ".join(command[-6:]), set(LAMP) <= set(command)) == (
        "--from run --conditions everyday --out run-hardened",
        True,
    )
    assert "add tintproof.RandomLight.from_run('run') to your transforms" in "\n".join(lines)
    table = cli("audit", *LAMP, "my photos", "--out", "run", "--table", "--overwrite")
    assert re.search(r"exposure -2 stops +100.0 +50.0 +50.0 ", table)
    assert json.loads((tmp_path / "run/report.json").read_text())["verdict"]["outcome"] == "breaks"


def constant(images):
    return torch.tensor([1.0, 0, 0]).expand(len(images), 3)


def grays():
    pixels = np.random.default_rng(0).integers(20, 60, (600, 8, 8, 1), dtype=np.uint8).repeat(3, 3)
    pixels[1::2, :4] += 60
    pixels[::2, 4:] += 60
    model = load_model(lambda x: x.mean((1, 3)).unflatten(1, (2, 4)).mean(2), preprocessing=PLAIN, classes="top,low")
    return model, load_data((pixels, ["low", "top"] * 300))


def copies():
    images = primaries(7)
    pictures, labels = list(images.encoded()) * 50, np.tile(images.labels, 50)
    noise = np.random.default_rng(0).integers(0, 2, (len(pictures), 8, 8, 3), dtype=np.uint8)
    return load_data((np.stack(pictures) + noise, labels), classes=COLORS)


@pytest.mark.parametrize(
    ("case", "outcome", "gated"),
    [
        ("constant", "invalid", "failed"),
        ("constant, unlabeled", "undecided", "undecided"),
        ("gray", "undecided", "undecided"),
        ("one class", "undecided", "undecided"),
        ("no shift", "undecided", "undecided"),
        ("copies", "undecided", "undecided"),
    ],
)
def test_no_pass_without_evidence(model, case, outcome, gated):
    data, attacks = primaries(200), ["exposure", "hue:degrees=5"]
    if case.startswith("constant"):
        model = load_model(constant, preprocessing=PLAIN, classes=COLORS)
    if case == "gray":
        model, data = grays()
    data = {
        "constant, unlabeled": data.without_labels(),
        "one class": data.take(np.flatnonzero(data.labels == 0)),
        "copies": copies(),
    }.get(case, data)
    report = audit(model, data, attacks=["identity", "noise"] if case == "no shift" else attacks)
    assert (report.verdict.outcome, gate(report, max_flip_rate="4%").outcome) == (outcome, gated)


def test_images_of_one_group_count_once(model, tmp_path):
    colors = write_color_folders(tmp_path, 100)
    rows = [f"{name},{name.split('/')[0]},p{number % 12}" for number, name in enumerate(load_data(colors).ids)]
    (colors / "list.csv").write_text("\n".join(["path,label,patient", *rows]))
    report = audit(model, colors / "list.csv", attacks="exposure:stops=-1")
    assert (report.images, report.clean.independent, report.verdict.outcome) == (300, 12, "undecided")
    assert report.clean.ci95[0] == pytest.approx(0.025 ** (1 / 12))


@pytest.mark.parametrize("options", [{"attacks": "exposure:stops=-2,images=4000"}, {"suite": "camera"}])
def test_a_rare_class_that_collapses_fails_though_the_mean_holds(options):
    def blue_needs_light(images):
        red, green, blue = images.mean((2, 3)).unbind(1)
        return torch.stack([red, green, blue * (blue > 0.4)], 1)

    data = primaries(2000)
    data = data.take([*np.flatnonzero(data.labels < 2)[:3980], *np.flatnonzero(data.labels == 2)[:20]])
    report = audit(load_model(blue_needs_light, preprocessing=PLAIN, classes=COLORS), data, **options)
    assert max(result.drop for result in report.attacks.values()) < 0.012
    assert (report.verdict.outcome, gate(report, max_drop="camera=2%").outcome) == ("breaks", "failed")
    assert "for the class blue" in report.verdict.headline


def test_a_good_model_on_few_or_uneven_classes_is_not_near_chance():
    def half_elsewhere(images):
        logits = torch.cat([images.mean((2, 3)), images.new_zeros(len(images), 97)], 1)
        logits[:, 50] = 2 * (images[:, 2, 0, 0] > 14.5 / 255)
        return logits

    model = load_model(half_elsewhere, preprocessing=PLAIN, classes=[*COLORS, *map(str, range(97))])
    data = primaries(300)
    report = audit(model, data.take(np.flatnonzero(data.labels < 2)), attacks="identity")
    assert (report.clean.accuracy, report.findings) == (pytest.approx(0.5, abs=0.1), [])


def test_advice_names_the_sample_when_that_and_not_the_data_is_the_limit(model):
    data = primaries(200)
    assert "exposure:images=600" in audit(model, data, attacks="exposure:images=50").verdict.command
    small = audit(model, data.take(range(50)), attacks="exposure")
    assert (small.verdict.advice, small.verdict.command) == ("About 80 images could settle it.", None)
    assert audit(model, data.take(range(80)), attacks="exposure").verdict.outcome == "holds"


def test_limits_keep_an_audit_going_until_they_are_decided(model):
    data = primaries(1000)
    assert gate(audit(model, data), max_drop="video-range=0.5%").outcome == "undecided"
    assert gate(audit(model, data, max_drop="video-range=0.5%"), max_drop="video-range=0.5%")


def test_a_named_attack_keeps_its_full_budget_beside_a_suite(model):
    report = audit(model, primaries(500), suite="standard", attacks=["gamma", "bgr"])
    assert [report.attacks[key].images for key in ("gamma", "bgr", "grayscale")] == [1000, 1500, 640]


@pytest.fixture
def large_images(monkeypatch):
    """A first look then has ten images, as at 224 pixels."""
    monkeypatch.setattr("tintproof.auditing.spec._PIXELS_IN_A_FIRST_SAMPLE", 10 * 8 * 8)


def test_margins_find_the_worst_condition_before_any_answer_has_changed(tmp_path, large_images):
    def fades_with_hue(images):
        """Only a turn of 15° takes the lead of some red images, though any turn that way shortens it."""
        red, green, blue = images.mean((2, 3)).unbind(1)
        is_fragile = images[:, 2, 0, 0] > 0.04
        return torch.stack(
            [red - (green - blue).relu() * torch.where(is_fragile, 4, 2) * (red > green), green, blue], 1
        )

    model = load_model(fades_with_hue, preprocessing=PLAIN, classes=COLORS)
    report = audit(model, primaries(300), tmp_path, suite="camera", conditions="hue=-15..15,gamma=0.9..1.1,stops=-1..0")
    counts = Counter((row["attack"], row["strength"]) for row in read_rows(tmp_path))
    assert (report.verdict.outcome, counts["hue", "+15°"], report.attacks["hue"].images) == ("breaks", 900, 900)
    assert max(counts[name, label] for name, label in (("hue", "-15°"), ("hue", "-5°"), ("gamma", "power 1.1"))) <= 20


def test_the_headlines_figures_add_up_with_the_clean_score(tmp_path):
    def often_wrong(images):
        return lamp_model()(images) * (1 - 2 * (images[:, :1, 0, 0] > images[:, :1, 0, 1] + 0.1))

    model = load_model(often_wrong, preprocessing=PLAIN, classes="dim,bright")
    for count in (300, 1500):
        report = audit(
            model, write_lamp_folders(tmp_path / str(count), count), suite="camera", conditions="stops=-2..0"
        )
        before, after = map(float, re.search(r"from (\S+)% to (?:about )?([\d.]+)%", report.verdict.headline).groups())
        loss = float(re.search(r"it loses (\S+) points", report.verdict.details[1])[1])
        assert (before, before - after) == pytest.approx((100 * report.clean.score, loss), abs=0.11)
        assert ("about" in report.verdict.headline, before < 95) == (count == 1500, True)


class FailsInTheDark(ChannelMeans):
    def forward(self, images):
        means = super().forward(images)
        is_dark = (means.amax(1, keepdim=True) < 0.45) & (images[:, :1, 0, 0] * 255).round().remainder(4).eq(0)
        return torch.where(is_dark, -means, means)


def test_compare_takes_the_worst_strength_and_joins_on_ids(model, tmp_path):
    data = [(tinted(number % 3, number), COLORS[number % 3]) for number in range(600)]
    audit(model, data, tmp_path / "a", attacks="exposure")
    worse = audit(
        load_model(FailsInTheDark(), preprocessing=PLAIN, classes=COLORS),
        data,
        tmp_path / "b",
        attacks="exposure:stops=-2/-1/1",
        limit=400,
    )
    comparison = compare(tmp_path / "a", tmp_path / "b")
    change = comparison.attacks["exposure"]
    assert (comparison.images, change.after) == (400, worse.attacks["exposure:stops=-2/-1/1"].accuracy)
    assert change.ci95[0] < change.change < change.ci95[1] < -0.1
    assert list(comparison.conditions_that("bad")) == ["exposure at -2 stops"]
    assert summary_of_change(comparison).headline == "The model got worse at 2 stops too dark."


def test_images_too_few_to_clear_a_model_are_not_spent_on_trying(model, large_images):
    report = audit(model, primaries(20))
    assert report.verdict.outcome == "undecided"
    assert (report.images, min(level.images for level in report.attacks["hue"].sweep.levels)) == (60, 10)
    assert "could settle it" in report.verdict.advice
    assert 30 <= len(report.attacks["ccp-fixed"].trial_flip_rates) <= 80


def test_a_few_images_do_not_prove_that_a_model_holds_only_at_neutral():
    levels = np.array([100, 41, 42, 43, 44, 45, 220, 221, 222, 223, 224, 225])
    pixels = np.broadcast_to(levels[:, None, None, None] + [10, 0, -10], (12, 8, 8, 3)).astype(np.uint8)
    data = load_data((pixels, (levels > 128).astype(int)), classes=["dim", "bright"])
    report = audit(lamp_model(), data, attacks="exposure:stops=2")
    assert (report.verdict.outcome, report.verdict.details[0]) == (
        "undecided",
        "It seems to hold only at the right exposure.",
    )
