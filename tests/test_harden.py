"""harden fixes what the audit found, and never hands back a worse model."""

import copy
import io
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from test_cli import TOY
from test_training import StopAt
from torch import nn
from toys import (
    COLORS,
    PLAIN,
    Lamp,
    ShyOfBlue,
    lamp_model,
    shielded,
    small_network,
    write_color_folders,
    write_lamp_folders,
)

import tintproof
from tintproof import (
    InputError,
    NoSafeModel,
    Preprocessing,
    audit,
    compare,
    export,
    harden,
    load_data,
    load_model,
    load_report,
)
from tintproof.data.opening import open_data
from tintproof.hardening import fitting
from tintproof.hardening.checking import require_no_harm
from tintproof.hardening.splits import Splitter
from tintproof.models.classes import CIFAR10
from tintproof.models.front_ends import FrontEnd, shipped_shield
from tintproof.options import Running, Selection
from tintproof.runtime.ranks import Ranks
from tintproof.training import loop
from tintproof.training.recipe import Recipe

IMAGES = torch.rand(7, 3, 8, 8, generator=torch.Generator().manual_seed(0))
EXPOSURE = "exposure:stops=-2/2"


def same(one, other):
    return all(torch.equal(value, other.state_dict()[key]) for key, value in one.state_dict().items())


def at_most(steps, monkeypatch):
    planned = Recipe.steps
    monkeypatch.setattr(Recipe, "steps", lambda recipe, per_epoch: min(steps, planned(recipe, per_epoch)))


@pytest.fixture
def briefly(monkeypatch):
    at_most(3, monkeypatch)


@pytest.fixture(scope="module")
def lamps(tmp_path_factory):
    root = tmp_path_factory.mktemp("private-photos")
    for seed, split in enumerate(("train", "test")):
        write_lamp_folders(root / split, 50, seed)
    return root


@pytest.fixture(scope="module")
def fixed(lamps, tmp_path_factory):
    """A model without gradients, hardened from its audit."""
    folder = tmp_path_factory.mktemp("fixed")
    model = load_model(lambda images: Lamp()(images).detach(), preprocessing=PLAIN, classes="dim,bright")
    audit(model, lamps, folder / "run", attacks=EXPOSURE)
    with pytest.MonkeyPatch.context() as patch:
        at_most(200, patch)
        return model, harden(model, lamps, out=folder / "m", from_run=folder / "run"), folder / "m"


def test_it_wins_back_what_the_audit_found_and_keeps_the_clean_answers(fixed):
    _, result, folder = fixed
    change = result.comparison.attacks[EXPOSURE]
    assert (change.before, result.comparison.clean.after, change.after > 0.9) == (0.5, 1, True)
    (trained_against,) = json.loads((folder / "tintproof.json").read_text())["provenance"]["attacks"]
    assert set(trained_against["shifts"]) == {f"{EXPOSURE} at -2 stops", f"{EXPOSURE} at +2 stops", "wide-camera"}
    assert "white-balance" in result.comparison.attacks


def test_its_folder_holds_no_pictures_paths_or_file_names_and_its_audits_still_pair(fixed, lamps, tmp_path):
    _, result, folder = fixed
    for path in filter(lambda path: path.suffix in (".json", ".html"), folder.rglob("*")):
        text = path.read_text("utf-8")
        assert not any(secret in text for secret in (str(lamps.parent), "/9j/", ".png")), path
    audit(result.model, lamps, tmp_path / "again", attacks=EXPOSURE)
    assert compare(folder / "audits/after", tmp_path / "again").attacks[EXPOSURE].change == 0


def test_losing_a_lucky_gain_is_no_harm_but_losing_more_is(fixed):
    def with_exposure(before, after):
        comparison, change = fixed[1].comparison, after - before
        clean = comparison.clean.model_copy(update={"before": 0.9, "after": 0.9})
        figures = {"before": before, "after": after, "change": change, "joint_ci95": (change - 0.02, change + 0.02)}
        attacks = {"exposure": clean.model_copy(update=figures)}
        in_words = {"exposure": "under exposure"}
        return comparison.model_copy(update={"clean": clean, "attacks": attacks, "levels": {}, "in_words": in_words})

    require_no_harm("it", with_exposure(0.93, 0.885), 0.01)
    with pytest.raises(NoSafeModel, match=r"loses 5\.0 points under exposure"):
        require_no_harm("it", with_exposure(0.93, 0.85), 0.01)


def test_a_class_may_lose_four_times_the_limit(fixed):
    def losing(share):
        change = fixed[1].comparison.clean.model_copy(update={"change": -share, "joint_ci95": (-0.1, -0.001)})
        return fixed[1].comparison.model_copy(update={"clean_per_class": {"dim": change}})

    require_no_harm("it", losing(0.012), 0.01)
    with pytest.raises(NoSafeModel, match=r"loses 5\.0 points on the class dim"):
        require_no_harm("it", losing(0.05), 0.01)


def test_a_later_audit_recognizes_the_training_images_and_does_not_send_it_in_circles(fixed, lamps):
    function, _, folder = fixed
    model = load_model(function, folder)
    seen, unseen = (audit(model, lamps, attacks="exposure:stops=10", split=split) for split in ("train", "test"))
    assert ([finding.code for finding in seen.findings], unseen.findings) == (["seen-in-training"], [])
    assert (unseen.verdict.outcome, unseen.verdict.command) == ("breaks", None)


def test_a_model_that_still_breaks_is_told_what_was_fixed_where_it_holds_and_what_is_left(fixed, tmp_path):
    def by_the_frame(images):
        """It allows for the exposure, until the dark leaves too little of it."""
        evidence = images[..., 2:-2, 2:-2].mean((1, 2, 3)) - 1.04 * images[..., 0, :].mean((1, 2)) - 0.02
        return 10 * torch.stack([-evidence, evidence], 1)

    model = load_model(by_the_frame, preprocessing=PLAIN, classes="dim,bright")
    model.is_hardened, model.improvement = True, load_model(fixed[0], fixed[2]).improvement
    data = write_lamp_folders(tmp_path, 100, seed=7)
    report = audit(model, data, suite="camera", conditions="stops=-8..2,noise=0")
    told = r"Hardening raised its accuracy .* from 50% to \d+%\. It holds .*\. It still breaks .* too dark"
    assert re.match(told, report.verdict.headline)
    assert -8 < report.holds_under.stops[0] < 0 < report.holds_under.stops[1] == 2
    assert (
        eval(report.verdict.command, {"tintproof": tintproof, "model": model, "data": data}).verdict.outcome == "holds"
    )


def test_conditions_with_no_change_of_light_left_are_not_offered_for_a_gate(tmp_path):
    model = lamp_model()
    model.is_hardened = True
    report = audit(model, write_lamp_folders(tmp_path, 100), suite="camera", conditions="stops=-2..2,hue=-5..5")
    assert (report.verdict.outcome, report.holds_under, report.verdict.command) == ("breaks", None, None)


def test_it_takes_its_conditions_and_limit_from_the_audit_and_hands_them_on(lamps, tmp_path, briefly):
    audit(lamp_model(), lamps, tmp_path / "run", conditions="stops=-3..0", max_drop="camera=8%")
    result = harden(lamp_model(), lamps, out=tmp_path / "m", from_run=tmp_path / "run", method="shield")
    assert result.audit_keywords == {"conditions": "stops=-3..0", "max_drop": "8%"}
    assert list(result.comparison.levels["exposure"]) == ["-3 stops", "-2 stops", "-1 stops"]
    assert "white-balance" not in result.comparison.attacks


def test_without_splits_a_later_audit_takes_the_held_out_images_alone(tmp_path, briefly):
    data = write_lamp_folders(tmp_path / "photos", 100)
    result = harden(lamp_model(), data, out=tmp_path / "m", method="shield", conditions="stops=-1..0")
    assert audit(result.model, data, attacks="identity").images == result.comparison.images == 40


def test_hardening_again_builds_on_the_front_end_that_is_there(fixed, lamps, tmp_path, briefly):
    first = fixed[1].model
    with pytest.raises(InputError, match="hardened already"):
        harden(first, out=tmp_path / "none")
    again = harden(
        first,
        lamps,
        out=tmp_path / "m",
        method="shield",
        augment=EXPOSURE,
        max_clean_drop="20%",
        recipe={"learning_rate": 1e-5},
    )
    assert again.comparison.attacks[EXPOSURE].after > 0.75
    both = harden(first, lamps, out=tmp_path / "both", method="shield", augment="bgr", max_clean_drop="45%").model
    assert same(FrontEnd.of(both.front_end).corrector, first.front_end)
    assert torch.allclose(load_model(fixed[0], tmp_path / "both")(IMAGES), both(IMAGES), atol=1e-5)


def test_a_corrector_and_a_shield_export_to_onnx_with_the_same_answers(fixed, tmp_path):
    model = load_model(
        Lamp(), preprocessing={"size": (40, 52), "mean": 0.1, "std": (0.8, 0.9, 1)}, classes="dim,bright"
    )
    model.front_end = FrontEnd(shipped_shield(), fixed[1].model.front_end).module()
    model.is_hardened = True
    path = export(model, tmp_path / "deploy/model.onnx")
    assert load_model(path).is_hardened
    session, images = onnxruntime.InferenceSession(path), nn.functional.interpolate(IMAGES, (40, 52), mode="bilinear")
    for batch in (images, images[:1] / 4, images.mean(1, keepdim=True).repeat(1, 3, 1, 1)):
        assert np.allclose(session.run(None, {"images": batch.numpy()})[0], model(batch).detach(), atol=1e-3)
    assert (list(path.parent.iterdir()), b"site-packages" in path.read_bytes()) == ([path], False)
    with pytest.raises(InputError, match="--overwrite"):
        export(model, path)
    alone = onnxruntime.InferenceSession(export(model, path, front_end=True, overwrite=True))
    assert np.allclose(alone.run(None, {"images": images.numpy()})[0], model.front_end(images).detach(), atol=1e-3)


def test_without_data_only_the_classes_that_the_shipped_shield_knows(model, tmp_path):
    with pytest.raises(InputError, match="Give some of your photos"):
        harden(model, out=tmp_path / "m")
    result = harden(
        load_model(lambda images: images.flatten(1)[:, :10], preprocessing=PLAIN, classes=CIFAR10), out=tmp_path / "m"
    )
    assert (result.comparison, result.note.startswith("Not audited")) == (None, True)
    assert same(result.model.front_end, shipped_shield())


@pytest.mark.parametrize("method", ["shield", "finetune", "both"])
def test_each_method_changes_its_own_part_and_never_the_source(lamps, tmp_path, method, monkeypatch):
    at_most(80, monkeypatch)
    model = lamp_model()
    before = copy.deepcopy(model)
    result = harden(model, lamps, out=tmp_path / "m", method=method, eval_limit=20)
    assert (same(model, before), model.front_end) == (True, None)
    assert same(result.model.network, before.network) == ("fine-tune" not in result.choice)
    assert (result.model.front_end is None, any("fine-tune" in score.name for score in result.scores)) == (
        method == "finetune",
        method != "shield",
    )
    reloaded = load_model("toys:Lamp", tmp_path / "m")
    assert load_report(tmp_path / "m/audits/after").provenance.model.fingerprint == reloaded.fingerprint()


def test_the_shield_really_trains_on_what_is_named(lamps, tmp_path, briefly):
    options = {"method": "shield", "max_clean_drop": "100%", "eval_limit": 10}
    for name in ("bgr", "grayscale"):
        with pytest.raises(KeyboardInterrupt):
            harden(lamp_model(), lamps, out=tmp_path / name, augment=name, progress=StopAt(3), **options)
    one, other = (torch.load(tmp_path / name / ".checkpoints/shield.pt")["module"] for name in ("bgr", "grayscale"))
    assert not torch.equal(one["outputs.weight"], other["outputs.weight"])
    with pytest.raises(InputError, match="No color correction can undo 'noise'"):
        harden(lamp_model(), lamps, out=tmp_path / "m", augment="noise", **options)


SHY = ["toys:ShyOfBlue", *TOY[1:], "--method", "finetune", "--augment", "exposure:stops=-2"]


@pytest.fixture
def eager(tmp_path):
    (tmp_path / "r.toml").write_text("learning_rate = 0.2\nepochs = 10\ncolor_share = 1\ndistillation = 0")
    return [write_color_folders(tmp_path / "data", 30), "--recipe", tmp_path / "r.toml", "--out", tmp_path / "m"]


def test_a_fine_tune_that_moves_the_clean_outputs_too_far_is_blended_back(cli, eager, tmp_path):
    assert "blended with the original" in cli("harden", *SHY, *eager)
    assert -3.5 < load_model("toys:ShyOfBlue", tmp_path / "m").network.bias[2] < -1.5


def test_a_refusal_writes_nothing_exits_with_1_and_offers_the_trade(cli, eager, tmp_path):
    output = cli("harden", *SHY, *eager, "--max-clean-drop", "0%", expect=1)
    assert "points of clean accuracy to win" in " ".join(output.split())
    assert not (tmp_path / "m").exists()
    (command,) = (shlex.split(line) for line in output.splitlines() if "tintproof harden" in line)
    assert "Audit and gate it" in cli(*command[1:])


def test_a_model_that_nothing_hurts_is_left_alone(model, colors, tmp_path):
    audit(model, colors, tmp_path / "run", attacks="exposure:stops=-1")
    with pytest.raises(NoSafeModel, match="nothing to fix"):
        harden(model, colors, out=tmp_path / "m", from_run=tmp_path / "run")
    with pytest.raises(InputError, match="leave out --from"):
        harden(shielded(model), colors, out=tmp_path / "m", from_run=tmp_path / "run")


def test_clear_harm_on_the_test_split_stops_the_model(lamps, tmp_path):
    """The training labels are all `bright`, which the held-out part of them rewards."""
    images = load_data(lamps, "train")
    mislabeled = [(Image.open(file), "bright") for file in images.encoded()]
    options = {
        "method": "finetune",
        "augment": "bgr",
        "recipe": {"optimizer": "adam", "learning_rate": 0.5, "epochs": 20},
    }
    mislabeled.append((Image.new("RGB", (8, 8)), "dim"))
    with pytest.raises(NoSafeModel, match=r"kept for the report.*loses [\d.]+ points on clean images"):
        harden(lamp_model(), mislabeled, eval_data=load_data(lamps, "test"), out=tmp_path / "m", **options)
    assert not (tmp_path / "m").exists()


@pytest.mark.parametrize(("method", "task"), [("shield", None), ("finetune", None), ("shield", "multi-label")])
def test_a_shift_that_changes_the_label_is_left_out_and_named(tmp_path, monkeypatch, method, task):
    at_most(60, monkeypatch)
    network = ShyOfBlue()
    network.bias.data.fill_(-5)
    model = load_model(network, preprocessing=PLAIN, classes=COLORS, task=task)
    data = write_color_folders(tmp_path / "data", 60)
    result = harden(model, data, out=tmp_path / "m", method=method, augment=["hue:degrees=120", "exposure:stops=-2"])
    assert result.remarks[0].startswith("Left out hue:degrees=120 at +120°")
    assert not any("exposure" in remark for remark in result.remarks)
    assert result.comparison.clean.after == 1


class SoftmaxInEvaluation(nn.Linear):
    def forward(self, images):
        logits = super().forward(images.mean((2, 3)))
        return logits if self.training else logits.softmax(1)


def test_a_head_that_differs_in_training_is_tuned_as_it_is_deployed(tmp_path):
    head = SoftmaxInEvaluation(3, 3).eval()
    head.load_state_dict({"weight": 4 * torch.eye(3), "bias": torch.tensor([-1.5, -1.5, -4.5])})
    model, data = load_model(head, preprocessing=PLAIN, classes=COLORS), write_color_folders(tmp_path / "data", 60)
    recipe = {"learning_rate": 0.05, "epochs": 15, "distillation": 0}
    result = harden(model, data, out=tmp_path / "m", method="finetune", augment="exposure:stops=1", recipe=recipe)
    assert (result.comparison.clean.before < 0.8, result.comparison.clean.after) == (True, 1)


def test_resuming_inside_any_stage_ends_with_the_same_weights(colors, tmp_path, monkeypatch, briefly):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    torch.manual_seed(0)
    model = load_model(small_network().eval(), preprocessing=PLAIN, classes=COLORS)
    options = {"method": "both", "augment": ["bgr", "exposure:stops=1"], "max_clean_drop": "100%"}
    straight = harden(model, colors, out=tmp_path / "straight", **options).model
    for steps in (2, 3, 3):
        with pytest.raises(KeyboardInterrupt):
            harden(model, colors, out=tmp_path / "m", progress=StopAt(steps), **options)
    assert same(harden(model, colors, out=tmp_path / "m", progress=StopAt(2), **options).model, straight)


def divided(data, eval_data=None):
    splitter = Splitter(Preprocessing(size=32, mean=0, std=1).geometry(), Selection(), Running(), Ranks())
    return splitter.split(open_data(data), eval_data and open_data(eval_data), None)


def test_it_chooses_on_the_validation_split_and_reports_on_the_test_split(tmp_path):
    for seed, split in enumerate(("train", "val", "test")):
        write_color_folders(tmp_path / split, first_seed=100 * seed)
    training, choosing, report, is_unseen, _ = divided(tmp_path)
    assert (len(training), choosing.split, report.split, is_unseen) == (30, "val", "test", True)


def test_without_splits_it_holds_images_out_and_says_that_the_model_may_have_seen_them(colors):
    training, choosing, report, is_unseen, note = divided(colors)
    assert sorted([*training.ids, *choosing.ids, *report.ids]) == load_data(colors).ids
    assert (len(report), is_unseen, "may have seen" in note) == (6, False, True)


def test_it_never_trains_on_a_copy_of_an_image_that_it_reports_on(tmp_path):
    data, copies = write_color_folders(tmp_path / "data", 6, size=32), []
    for file in list(load_data(data).encoded())[::2]:
        Image.open(file).resize((48, 48)).save(resaved := io.BytesIO(), "JPEG", quality=85)
        copies.append(Image.open(resaved))
    assert divided(data, copies).training.passed_over == {"also among the audited images": 9}
    with pytest.raises(InputError, match="too few images"):
        divided(data, data)


def test_a_group_that_is_in_both_splits_is_not_trained_on(tmp_path):
    ids = load_data(write_color_folders(tmp_path, 12)).ids
    rows = [f"{name},{name.split('/')[0]},v{at % 6},{'val' if at % 12 < 2 else 'train'}" for at, name in enumerate(ids)]
    (tmp_path / "frames.csv").write_text("\n".join(["path,label,video_id,split", *rows]))
    training, choosing, report, *_ = divided(tmp_path / "frames.csv")
    assert set(report.groups) == {"v0", "v1"}
    assert {*training.groups, *choosing.groups} == {"v2", "v3", "v4", "v5"}


def test_it_never_trains_on_a_copy_of_an_image_that_it_chooses_on(tmp_path):
    for split in ("train", "test"):
        write_color_folders(tmp_path / split, 15, size=32, first_seed=100 * (split == "test"))
    for file in list((tmp_path / "train").rglob("*.png")):
        shutil.copy(file, file.with_stem(f"{file.stem}-copy"))
    training, choosing, *_ = divided(tmp_path)
    assert {name.replace("-copy", "") for name in training.ids}.isdisjoint(
        name.replace("-copy", "") for name in choosing.ids
    )


def test_a_measured_clean_loss_beyond_the_limit_stops_the_model_however_few_images_show_it(fixed):
    def losing(points):
        figures = {"change": -points / 100, "ci95": (-0.035, 0.005), "joint_ci95": (-0.035, 0.005)}
        return fixed[1].comparison.model_copy(update={"clean": fixed[1].comparison.clean.model_copy(update=figures)})

    require_no_harm("it", losing(1), 0.01)
    with pytest.raises(NoSafeModel, match=r"loses 1\.4 points on clean images \(-0\.5 to 3\.5\)") as refusal:
        require_no_harm("a fine-tune", losing(1.4), 0.01)
    assert refusal.value.retry_with == {"--max-clean-drop": "2%"}


def test_another_jobs_checkpoints_outlive_a_refusal_and_a_run_without_data(model, colors, tmp_path):
    out = shutil.copytree(Path(__file__).parent / "stored/v2/unfinished-model", tmp_path / "m")
    audit(model, colors, tmp_path / "run", attacks="exposure:stops=-1")
    with pytest.raises(InputError, match="unfinished training with other settings"):
        harden(model, colors, out=out, from_run=tmp_path / "run")
    harden(load_model(lambda images: images.flatten(1)[:, :10], preprocessing=PLAIN, classes=CIFAR10), out=out)
    assert (out / ".checkpoints/network.pt").exists()


def test_class_names_do_not_decide_what_a_method_trains_against(lamps, tmp_path, briefly):
    model = load_model(
        lambda images: Lamp()(images).repeat(1, 5) - torch.arange(10), preprocessing=PLAIN, classes=CIFAR10
    )
    result = harden(
        model, load_data(lamps, "train", labeled=False), out=tmp_path / "m", method="shield", conditions="stops=-1"
    )
    assert (FrontEnd.of(result.model.front_end).shield, "exposure" in result.comparison.attacks) == (None, True)


def test_a_lamp_is_never_taken_for_a_change_of_label(tmp_path, briefly):
    """An untrained corrector sees nothing odd in any image, and one stop less turns every bright one dim."""
    data = write_lamp_folders(tmp_path / "data", 30)
    result = harden(lamp_model(), data, out=tmp_path / "m", method="shield", conditions="stops=-2..0,kelvin=5000..6500")
    assert not re.search("stops| K", " ".join(result.remarks))


def test_the_default_method_runs_to_its_end_and_the_model_then_holds(tmp_path, monkeypatch):
    data = write_lamp_folders(tmp_path / "data/train", 100).parent
    write_lamp_folders(data / "test", 100, seed=1)
    monkeypatch.setattr(progress := tintproof.Progress(), "note", (notes := []).append)
    conditions = "stops=-2..1,kelvin=4000..6500"
    result = harden(lamp_model(), data, out=tmp_path / "m", conditions=conditions, progress=progress)
    assert [verdict.outcome for verdict in result.comparison.verdicts] == ["breaks", "holds"]
    assert any(note.startswith("This takes about") for note in notes)
    assert re.search(r"the front end takes [\d.]+ ms", result.remarks[-1])


def test_a_resumed_job_keeps_its_first_audit_and_leaves_nothing_behind(lamps, tmp_path, monkeypatch, briefly):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    options = {"out": tmp_path / "m", "method": "shield", "max_clean_drop": "100%"}
    with pytest.raises(KeyboardInterrupt):
        harden(lamp_model(), lamps, progress=StopAt(2), **options)
    stages, progress = [], tintproof.Progress()
    monkeypatch.setattr(progress, "start", lambda stage, *_: stages.append(stage))
    harden(lamp_model(), lamps, progress=progress, **options)
    assert ("Auditing the original" in stages, "Trying candidate 2 of 3" in stages) == (False, True)
    assert not (tmp_path / "m/.checkpoints").exists()


def test_a_network_that_is_more_sensitive_to_its_weights_gets_a_lower_rate():
    def rate(gain):
        network = nn.Sequential(nn.Flatten(), nn.Linear(192, 3, bias=False))
        network[1].weight.data = torch.randn(3, 192, generator=torch.Generator().manual_seed(0)) / gain
        return fitting._rate(load_model(network, preprocessing=PLAIN, classes=COLORS), IMAGES)

    assert rate(200) == pytest.approx(rate(2000) * 10, rel=0.2)
