import copy
import json
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image
from toys import COLORS, PLAIN, read_rows, small_network, write_color_folders

import tintproof
from tintproof import Attack, InputError, audit, load_model, load_report, mix
from tintproof.data import batches


def test_figures_that_can_be_worked_out_by_hand(model, colors):
    report = audit(model, colors, attacks=["identity", "bgr"])
    same, swapped = report.attacks.values()
    assert (report.images, report.clean.accuracy, same.accuracy, same.flip_rate) == (30, 1, 1, 0)
    assert (swapped.accuracy, swapped.drop, swapped.relative_drop, swapped.flip_rate) == pytest.approx(
        (1 / 3, 2 / 3, 2 / 3, 2 / 3)
    )
    assert {each.name: (each.images, each.drop) for each in swapped.per_class} == {
        "red": (10, 1),
        "green": (10, 0),
        "blue": (10, 1),
    }
    assert same.examples == []
    assert {(each.original.prediction, each.attacked.prediction) for each in swapped.examples} == {
        ("red", "blue"),
        ("blue", "red"),
    }


def test_report_json_has_the_promised_keys(model, colors, tmp_path):
    report = audit(model, colors, tmp_path / "run", attacks="ccp-variable")
    stored = json.loads((tmp_path / "run/report.json").read_text())
    assert (stored["schema_version"], stored["images"], stored["clean"]["accuracy"]) == (1, 30, 1)
    result = stored["attacks"]["ccp-variable"]
    assert (result["kind"], result["images"], result["trials"]) == ("extreme", 30, [result["accuracy"]])
    assert result["settings"] == {"scale": 2, "bias": 0, "low": 0, "high": 1}
    assert result["ci95"][0] < result["accuracy"] < result["ci95"][1]
    assert load_report(tmp_path / "run") == report
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["report.html", "report.json", "rows.parquet"]


def test_rows_replay_every_prediction(model, colors, tmp_path):
    audit(model, colors, tmp_path / "run", attacks=["ccp-fixed", "ccp-variable"], scale=1, bias=30, trials=2)
    rows = [row for row in read_rows(tmp_path / "run") if row["attack"] != "clean"]
    assert len(rows) == 30 * 2 * 2
    for row in rows:
        replayed = mix(np.asarray(Image.open(colors / row["image_id"])), np.reshape(row["parameters"], (3, 3)), 1, 30)
        means = replayed.mean((0, 1))
        assert means[row["prediction"]] == means.max()


def test_batch_size_and_workers_change_nothing(model, tmp_path):
    colors = write_color_folders(tmp_path / "colors", 20)
    names = ["ccp-fixed", "ccp-variable", "camera-matrix:leak=1,images=25", "ccp-worst:images=20"]
    one = audit(model, colors, tmp_path / "one", attacks=names, batch_size=7, workers=0)
    other = audit(model, colors, tmp_path / "other", attacks=names, batch_size=64, workers=3)
    rows = [[row | {"confidence": 0, "delta_e": 0} for row in read_rows(tmp_path / run)] for run in ("one", "other")]
    assert rows[0] == rows[1]
    unsure = {"examples": {"__all__": {"original": {"confidence"}, "attacked": {"confidence"}, "delta_e": True}}}
    for name in names:
        assert one.attacks[name].model_dump(exclude=unsure) == other.attacks[name].model_dump(exclude=unsure)


def test_the_papers_protocol(model, colors, tmp_path):
    result = audit(model, colors, tmp_path / "run", attacks="ccp-fixed", trials=30).attacks["ccp-fixed"]
    rows = [row for row in read_rows(tmp_path / "run") if row["attack"] == "ccp-fixed"]
    right = np.reshape([row["prediction"] == row["label"] for row in rows], (30, 30)).mean(1)
    assert len({tuple(row["parameters"]) for row in rows}) == 30
    assert result.trials == pytest.approx(right)
    spread = result.spread
    assert (spread.mean, spread.deviation, spread.minimum, spread.maximum) == pytest.approx(
        (right.mean(), right.std(ddof=1), right.min(), right.max())
    )


def test_the_fixed_scheme_spreads_many_matrices_over_few_passes(model, tmp_path):
    colors = write_color_folders(tmp_path / "colors", 150)
    result = audit(model, colors, attacks="ccp-fixed").attacks["ccp-fixed"]
    assert len(result.trials) >= 50
    assert len(result.trials) * result.spread.images_per_trial == pytest.approx(2 * 450)
    # By symmetry, any channel is as likely to come out strongest.
    assert result.ci95[0] < 1 / 3 < result.ci95[1]
    assert result.spread.between_matrices > result.spread.sampling_noise > 0


def test_without_labels_there_is_never_an_accuracy(model, colors, tmp_path):
    report = audit(model, colors / "red", tmp_path / "run", attacks="bgr")
    result = report.attacks["bgr"]
    assert report.clean.accuracy is report.clean.ci95 is result.accuracy is result.drop is result.trials is None
    assert result.flip_rate == 1
    assert "accuracy" not in (tmp_path / "run/report.html").read_text("utf-8").lower()


def test_predictions_range_over_all_classes_unless_restricted(model, tmp_path):
    two = write_color_folders(tmp_path, 5, COLORS[:2])
    swapped = audit(model, two, attacks="bgr").attacks["bgr"]
    assert {each.attacked.prediction for each in swapped.examples} == {"blue"}
    restricted = audit(model, two, attacks="bgr", restrict_classes=True).attacks["bgr"]
    assert restricted.accuracy > swapped.accuracy == 0.5
    assert "blue" not in {each.attacked.prediction for each in restricted.examples}


def test_the_users_model_is_left_as_it_was(colors):
    network = small_network().train()
    network[1].eval()
    before = copy.deepcopy(network.state_dict())
    audit(load_model(network, preprocessing=PLAIN, classes=COLORS), colors, attacks="bgr")
    assert (network.training, network[1].training) == (True, False)
    assert all(torch.equal(value, before[key]) for key, value in network.state_dict().items())
    assert all(parameter.requires_grad and parameter.grad is None for parameter in network.parameters())


def test_an_attack_of_ones_own(model, colors):
    @dataclass(frozen=True)
    class Roll(Attack):
        """Each channel moved to the next."""

        name, kind = "roll", "plausible"
        steps: int = 1

        def apply(self, images, parameters):
            return images.roll(self.steps, 1)

    report = audit(model, colors, attacks=[Roll(), Roll(3)])
    assert {key: result.accuracy for key, result in report.attacks.items()} == {"roll": 0, "roll:steps=3": 1}


@pytest.mark.parametrize("workers", [0, 2])
def test_images_stream(model, tmp_path, monkeypatch, workers):
    alive, most = weakref.WeakValueDictionary(), 0
    geometry = tintproof.Preprocessing.geometry(model.preprocessing)

    def counting(picture):
        nonlocal most
        pixels = geometry(picture)
        alive[id(pixels)] = pixels
        most = max(most, len(alive))
        return pixels

    images = tintproof.load_data(write_color_folders(tmp_path, 50))
    assert sum(map(len, batches.stream_batches(images, None, counting, 8, workers))) == 150
    assert most <= 2 * 8 + 2


def test_a_run_is_replaced_only_on_request_and_only_by_a_whole_one(model, colors, tmp_path):
    run = tmp_path / "run"
    first = audit(model, colors, run, attacks="bgr")
    (run / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        audit(model, colors, run)

    (colors / "red/z.png").write_bytes(b"not a picture")
    with pytest.raises(InputError, match=r"z\.png"):
        audit(model, colors, run, overwrite=True)
    assert load_report(run) == first

    (colors / "red/z.png").unlink()
    audit(model, colors, run, attacks="identity", overwrite=True)
    assert list(load_report(run).attacks) == ["identity"]
    assert (run / "notes.txt").read_text() == "mine"


def test_a_folder_of_other_files_is_never_written_to(model, colors):
    with pytest.raises(InputError, match="other files"):
        audit(model, colors, colors, overwrite=True)


def test_two_jobs_cannot_share_a_folder(model, colors, tmp_path):
    class Intruder(tintproof.Progress):
        def start(self, *stage):
            audit(model, colors, tmp_path / "run")

    with pytest.raises(InputError, match="Another job"):
        audit(model, colors, tmp_path / "run", progress=Intruder())


def test_an_unknown_keyword_is_refused(model, colors):
    with pytest.raises(TypeError, match="no keyword 'attack'"):
        audit(model, colors, attack="bgr")
