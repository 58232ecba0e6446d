"""What released versions wrote must open, whole. Never regenerate stored/: add a sample for each new version."""

import html
import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from toys import COLORS, PLAIN, Gains, Lamp, color_model

from tintproof import InputError, Progress, audit, compare, gate, harden, load_model, load_report, perturb, reproduce
from tintproof.report.html import report_page

AUDIT = {"attacks": ["ccp-fixed", "hue", "ccp-worst:draws=3"], "trials": 20, "batch_size": 1}
FINETUNE = {"method": "finetune", "epochs": 6, "attacks": "bgr"}


def gains():
    return load_model(Gains(), preprocessing=PLAIN, classes=COLORS)


@pytest.fixture
def v1(tmp_path):
    return shutil.copytree(Path(__file__).parent / "stored/v1", tmp_path / "v1")


@pytest.fixture
def v2(tmp_path):
    return shutil.copytree(Path(__file__).parent / "stored/v2", tmp_path / "v2")


def within(stored, loaded):
    if isinstance(stored, dict):
        return all(within(value, loaded[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(loaded) and all(map(within, stored, loaded))
    return stored == loaded


def test_a_run_opens_whole_and_pairs_with_a_new_one(v1):
    report = load_report(v1 / "run")
    assert within(json.loads((v1 / "run/report.json").read_bytes()), report.model_dump(mode="json"))
    assert report.verdict.headline in html.unescape(report_page(report, report.verdict))
    assert gate(v1 / "run", max_drop="5%").outcome == "failed"
    audit(color_model(), v1 / "images", v1 / "new", **AUDIT)
    assert [change.change for change in compare(v1 / "run", v1 / "new").attacks.values()] == [0, 0, 0]


@pytest.mark.parametrize(
    ("version", "note"),
    [
        ("v1", "The interrupted audit is from an earlier release, so it starts again."),
        ("v2", "The interrupted audit is from an earlier release, so it starts again."),
        ("v3", "The interrupted audit is from an earlier release, so it starts again."),
        ("v4", "Resuming the interrupted audit."),
    ],
)
def test_an_unfinished_audit_resumes_or_says_that_it_starts_again(v1, tmp_path, monkeypatch, version, note):
    run = shutil.copytree(Path(__file__).parent / "stored" / version / "unfinished-run", tmp_path / "unfinished")
    monkeypatch.setattr(progress := Progress(), "note", (notes := []).append)
    resumed = audit(color_model(), v1 / "images", run, resume=True, progress=progress, **AUDIT)
    assert note in notes
    assert resumed.attacks["ccp-fixed"].trials == load_report(v1 / "run").attacks["ccp-fixed"].trials
    assert not (run / ".progress").exists()


def test_broken_images_are_found_by_their_strength_in_rows_with_the_first_columns_alone(v1):
    audit(color_model(), v1 / "images", v1 / "new", attacks="hue:degrees=5/120")
    first_columns = pq.read_schema(v1 / "run/rows.parquet").names
    pq.write_table(pq.read_table(v1 / "new/rows.parquet", columns=first_columns), v1 / "new/rows.parquet")
    assert [len(load_report(v1 / "new").broken("hue:degrees=5/120", each)) for each in ("+5°", "+120°")] == [0, 9]


def test_a_model_folder_gives_its_old_logits(v1):
    model = load_model(v1 / "model")
    logits = model(model.prepare(Image.open(v1 / "images/red/0.png"))[None])
    assert logits[0].tolist() == pytest.approx([0.8643, -0.1155, 3.5421], abs=1e-3)
    assert (model.classes, model.front_end is not None) == (("blue", "green", "red"), True)


def test_an_unfinished_harden_job_of_version_1_starts_again_and_says_so(v1, monkeypatch):
    monkeypatch.setattr(progress := Progress(), "note", (notes := []).append)
    harden(gains(), v1 / "images", out=v1 / "unfinished-model", progress=progress, **FINETUNE)
    assert "The interrupted job is from an earlier release, so it starts again." in notes
    assert not (v1 / "unfinished-model/.checkpoints").exists()


def test_version_2_of_a_model_folder_gives_its_old_logits(v1, v2):
    model = load_model(Gains(), v2 / "model")
    logits = model(model.prepare(Image.open(v1 / "images/red/0.png"))[None])
    assert logits[0].tolist() == pytest.approx([0.6322, 0.1198, 0.2775], abs=1e-3)


def test_version_3_of_a_model_folder_gives_its_old_logits():
    underexposed = torch.full((1, 3, 8, 8), 0.3)
    underexposed[..., 2:-2, 2:-2] = 0.42
    model = load_model(Lamp(), Path(__file__).parent / "stored/v3/model")
    assert model(underexposed)[0].tolist() == pytest.approx([-2.6165, 2.6165], abs=1e-3)


def test_a_run_with_the_first_kind_of_field_opens_whole(v1):
    report, stored = load_report(v1 / "field-run"), json.loads((v1 / "field-run/report.json").read_bytes())
    assert within({key: stored[key] for key in stored if key != "verdict"}, report.model_dump(mode="json"))
    assert "about 2000 K warmer" in html.unescape(report_page(report, report.verdict))
    assert compare(v1 / "field-run", v1 / "field-run").attacks["field"].change == 0


def test_version_2_of_a_checkpoint_resumes(v1, v2, monkeypatch):
    monkeypatch.setattr(progress := Progress(), "note", (notes := []).append)
    options = {"method": "finetune", "epochs": 6, "augment": "ccp-variable"}
    harden(gains(), v1 / "images", out=v2 / "unfinished-model", progress=progress, **options)
    assert "Resuming the network from step 4 of 6." in notes


def test_an_exported_file_needs_no_options(v1):
    assert audit(v1 / "exported.onnx", v1 / "images", attacks="identity").clean.accuracy == 1


def test_perturbed_images_can_be_replaced(v1):
    stored = json.loads((v1 / "perturbed/manifest.json").read_bytes())
    again = json.loads(perturb(v1 / "images", v1 / "perturbed", limit=2, overwrite=True).read_bytes())
    assert again["images"] == stored["images"]


def test_a_study_is_recognized(v1):
    for split in ("train", "test"):
        shutil.copytree(v1 / "images", v1 / "data" / split)
    with pytest.raises(InputError, match=r"other settings \(seed was 0, now 1"):
        reproduce("cifar10", v1 / "data", v1 / "study", models=["resnet56"], defenses=["none"], seed=1)


@pytest.mark.parametrize(
    ("file", "key", "load"),
    [("run/report.json", "schema_version", load_report), ("model/tintproof.json", "format_version", load_model)],
)
def test_a_newer_format_asks_for_an_upgrade(v1, file, key, load):
    (v1 / file).write_text(json.dumps({key: 99}))
    with pytest.raises(InputError, match="Upgrade"):
        load((v1 / file).parent)


@pytest.mark.parametrize("task", ["multi-label", "detection"])
def test_a_run_of_another_task_opens_whole_and_its_rows_give_its_score(v1, task):
    run = v1 / f"{task}-run"
    report = load_report(run)
    stored = json.loads((run / "report.json").read_bytes())
    assert within({key: stored[key] for key in stored if key != "verdict"}, report.model_dump(mode="json"))
    assert compare(run, run).attacks["bgr"].before == pytest.approx(stored["attacks"]["bgr"]["score"])
    assert report.broken("bgr")


def test_a_model_folder_keeps_its_task(v2):
    assert load_model(Gains(), v2 / "multi-label-model").task.thresholds == (0.2, 0.5, 0.6)
