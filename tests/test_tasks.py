"""Multi-label models and embeddings, against scikit-learn, and how a task is chosen."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import timm
import torch
from PIL import Image
from sklearn.metrics import average_precision_score, f1_score
from sklearn.neighbors import NearestNeighbors
from torch import nn
from toys import COLORS, PLAIN, ChannelMeans, stored, write_lamp_folders

import tintproof
from tintproof import InputError
from tintproof.report.store import publish_run
from tintproof.stats.intervals import Design, resampling_weights
from tintproof.stats.rows import Outcomes
from tintproof.tasks import MULTI_LABEL


class BrightChannels(ChannelMeans):
    def forward(self, images):
        return 10 * (super().forward(images) - 0.5)


def lamps(count=60, seed=0):
    """Each of three lamps is on or off, and its channel says so, but not always."""
    random = np.random.default_rng(seed)
    marks = random.random((count, 3)) < 0.5
    levels = 100 + 55 * marks + random.normal(0, 18, marks.shape)
    return (levels[:, None, None] + random.integers(-20, 20, (count, 8, 8, 1))).astype(np.uint8), marks.astype(int)


def tagger(**options):
    return tintproof.load_model(BrightChannels(), preprocessing=PLAIN, classes=COLORS, **options)


def outputs_for(model, pixels):
    return model(torch.from_numpy(pixels.copy()).permute(0, 3, 1, 2) / 255).detach().numpy()


def test_multi_label_scores_are_scikit_learns(tmp_path):
    pixels, marks = lamps()
    model, data = tagger(thresholds="0.3,0.5,0.7"), tintproof.load_data((pixels, marks), classes=COLORS)
    report = tintproof.audit(model, data, tmp_path / "run", attacks="bgr")
    clean, swapped = (outputs_for(model, each) for each in (pixels, pixels[..., ::-1]))
    said, said_before = (1 / (1 + np.exp(-each)) > [0.3, 0.5, 0.7] for each in (swapped, clean))
    result = report.attacks["bgr"]

    assert (report.task, report.clean.accuracy) == ("multi-label", None)
    assert report.clean.score == pytest.approx(average_precision_score(marks, clean))
    assert result.score == pytest.approx(average_precision_score(marks, swapped))
    assert result.drop_ci95[0] < result.drop == pytest.approx(report.clean.score - result.score)
    assert result.flip_rate == (said != said_before).any(1).mean()
    for average in ("micro", "macro"):
        assert result.further[f"{average} F1"].value == pytest.approx(f1_score(marks, said, average=average))
    losses = average_precision_score(marks, clean, average=None) - average_precision_score(marks, swapped, average=None)
    assert {each.name: each.drop for each in result.per_class} == pytest.approx(dict(zip(COLORS, losses, strict=True)))
    assert tintproof.gate(tmp_path / "run", max_drop="5%").outcome == "failed"
    assert "Points of mAP lost" in (tmp_path / "run/report.html").read_text()


def test_a_bootstrap_sample_scores_as_its_repeated_images_do():
    random = np.random.default_rng(0)
    answers, labels = random.integers(0, 6, (40, 2)).astype(float), random.integers(0, 2, (40, 2))  # With ties.
    weights = resampling_weights(Design(np.arange(40)))[:5]
    expected = [average_precision_score(labels, answers, average=None, sample_weight=each) for each in weights]
    assert np.allclose(MULTI_LABEL.by_class(answers, labels, weights).scores, expected)


def test_bootstrap_intervals_hold_the_true_drop():
    def sample(count, seed):
        random, rows = np.random.default_rng(seed), np.arange(count)
        labels = (random.random((count, 3)) < 0.3).astype(float)
        clean = 2 * labels + random.normal(size=labels.shape)
        attacked = clean + random.normal(size=labels.shape)
        return Outcomes(rows, rows, 0 * rows, labels, clean, attacked, 0 * rows, 0 * rows, task=MULTI_LABEL)

    world = sample(20_000, 0)
    truth = average_precision_score(world.labels, world.clean) - average_precision_score(world.labels, world.attacked)
    drops = [each.clean_score.minus(each.score, each.design) for each in (sample(200, seed) for seed in range(1, 101))]
    assert sum(each.low <= truth <= each.high for each in drops) >= 92
    assert np.mean([each.high - each.low for each in drops]) < 6 * np.std([each.value for each in drops])


def write_tagged(folder, form):
    pixels, marks = lamps()
    folder.mkdir()
    names = [[color for color, mark in zip(COLORS, row, strict=True) if mark] for row in marks]
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(folder / f"{number}.png")
    if form == "parquet":
        files = [{"bytes": (folder / f"{number}.png").read_bytes()} for number in range(len(pixels))]
        features = {"labels": {"feature": {"names": COLORS, "_type": "ClassLabel"}, "_type": "List"}}
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        table = pa.table({"image": files, "labels": [np.flatnonzero(row).tolist() for row in marks]}, metadata=metadata)
        pq.write_table(table, folder / "test.parquet")
        return folder / "test.parquet"
    if form == "jsonl":
        lines = [json.dumps({"file_name": f"{at}.png", "labels": each}) for at, each in enumerate(names)]
        (folder / "metadata.jsonl").write_text("\n".join(lines))
    elif form == "one-hot":
        lines = [",".join([f"{at}.png", *map(str, row)]) for at, row in enumerate(marks)]
        (folder / "labels.csv").write_text("\n".join(["file,red,green,blue", *lines]))
    else:
        lines = [f'{at}.png,"{form.join(each)}"' for at, each in enumerate(names)]
        (folder / "labels.csv").write_text("\n".join(["file,tags", *lines]))
    return folder


@pytest.mark.parametrize("form", ["one-hot", "jsonl", "parquet", ";", "|", ", ", " "])
def test_labels_say_that_it_is_multi_label_however_they_are_kept(tmp_path, form):
    pixels, marks = lamps()
    report = tintproof.audit(tagger(), write_tagged(tmp_path / "data", form), attacks="identity")
    assert (report.task, report.images) == ("multi-label", 60)
    assert report.clean.score == pytest.approx(average_precision_score(marks, outputs_for(tagger(), pixels)))


def test_sigmoid_outputs_without_labels_are_multi_label():
    model = tintproof.load_model(nn.Sequential(BrightChannels(), nn.Sigmoid()), preprocessing=PLAIN, classes=COLORS)
    pixels, _ = lamps()
    report, said = tintproof.audit(model, pixels, attacks="bgr"), outputs_for(tagger(), pixels) > 0
    assert report.task == "multi-label"
    assert report.attacks["bgr"].flip_rate == (said[:, 0] != said[:, 2]).mean()


def embedder():
    return tintproof.load_model(BrightChannels(), preprocessing=PLAIN, task="embedding")


def test_an_embeddings_score_is_leave_one_out_nearest_neighbor_accuracy():
    pixels, marks = lamps()
    labels = marks @ [1, 2, 4]
    clean, swapped = (outputs_for(embedder(), each) for each in (pixels, pixels[..., ::-1]))
    neighbors = NearestNeighbors(metric="cosine").fit(clean)
    others = [row[row != own][0] for own, row in enumerate(neighbors.kneighbors(swapped, 2)[1])]
    report = tintproof.audit(embedder(), (pixels, labels), attacks="bgr", batch_size=7)
    assert report.clean.score == (labels[neighbors.kneighbors(None, 1)[1][:, 0]] == labels).mean()
    assert report.attacks["bgr"].score == (labels[others] == labels).mean()


def test_without_labels_an_image_must_find_itself(tmp_path):
    pixels, _ = lamps()
    clean, swapped = (outputs_for(embedder(), each) for each in (pixels, pixels[..., ::-1]))
    nearest = NearestNeighbors(metric="cosine").fit(clean).kneighbors(swapped, 1)[1][:, 0]
    cosines = (clean * swapped).sum(1) / np.linalg.norm(clean, axis=1) ** 2
    report = tintproof.audit(embedder(), pixels, tmp_path / "run", attacks=["bgr", "identity"])
    result = report.attacks["bgr"]
    assert result.flip_rate == (nearest != np.arange(60)).mean()
    assert result.further["cosine distance moved"].value == pytest.approx(1 - cosines.mean(), abs=1e-5)
    assert (report.attacks["identity"].flip_rate, result.per_class) == (0, [])
    assert result.examples[0].attacked.prediction == "finds another image"


@pytest.mark.parametrize("task", ["multi-label", "embedding"])
@pytest.mark.parametrize("labeled", [True, False])
def test_the_default_audit_the_field_and_compare_work_for_each_task(tmp_path, task, labeled):
    pixels, marks = lamps(40)
    model, labels = (tagger(task=task), marks) if task == "multi-label" else (embedder(), marks @ [1, 2, 4])
    data = tintproof.load_data((pixels, labels), labeled=labeled, classes=COLORS if task == "multi-label" else None)
    report = tintproof.audit(model, data, tmp_path / "run", field=lamps(30, 1)[0] // 2)
    assert report.verdict.outcome != "holds"
    assert report.attacks["mix-search"].flip_rate > 0.2
    assert report.field.shift.stops < -1
    assert all(each.change == 0 for each in tintproof.compare(tmp_path / "run", tmp_path / "run").attacks.values())
    assert tintproof.load_report(tmp_path / "run") == report


def test_a_timm_model_without_a_head_is_an_embedding_and_stays_one(tmp_path):
    model = tintproof.load_model(timm.create_model("test_resnet", num_classes=0), preprocessing={"size": 32})
    assert model.task.name == tintproof.load_model(stored(model, tmp_path / "model")).task.name == "embedding"
    with pytest.raises(InputError, match="is a model for embedding, and --task says classification"):
        tintproof.load_model(model, task="classification")


def test_thresholds_are_stored_and_exported(tmp_path):
    network = nn.Sequential(ChannelMeans(), nn.Linear(3, 3))
    model = tintproof.load_model(network, preprocessing=PLAIN, classes=COLORS, thresholds=[0.2, 0.5, 0.6])
    assert tintproof.load_model(network, stored(model, tmp_path / "model")).task.thresholds == (0.2, 0.5, 0.6)
    assert tintproof.load_model(tintproof.export(model, tmp_path / "model.onnx")).task.thresholds == (0.2, 0.5, 0.6)


def test_a_bare_backbone_is_not_scored_by_its_largest_output():
    backbone = tintproof.load_model(nn.Sequential(ChannelMeans(), nn.Linear(3, 512)), preprocessing=PLAIN)
    with pytest.raises(InputError, match="--task embedding"):
        tintproof.audit(backbone, lamps()[0])
    assert tintproof.audit(backbone, lamps()[0], task="embedding", attacks="bgr").task == "embedding"


def test_a_mismatch_names_the_model_and_the_labels(tmp_path, colors):
    with pytest.raises(InputError, match=r"is a classifier, by your settings, but .* has several labels"):
        tintproof.audit(tagger(task="classification"), write_tagged(tmp_path / "data", "one-hot"))
    model = tintproof.load_model(
        tiny_transformer("ViTForImageClassification", problem_type="multi_label_classification"), preprocessing=PLAIN
    )
    with pytest.raises(InputError, match=r"is a multi-label model, by its configuration, but .* has one class"):
        tintproof.audit(model, colors)
    assert tintproof.audit(model, colors, task="multi-label", attacks="bgr").task == "multi-label"


def tiny_transformer(architecture, **settings):
    import transformers

    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=8, patch_size=4, id2label=dict(enumerate(COLORS)), **shape, **settings)
    return getattr(transformers, architecture)(config).eval()


def test_a_transformers_backbone_gives_its_pooled_output(tmp_path):
    (network := tiny_transformer("ViTModel")).save_pretrained(tmp_path)
    model, images = tintproof.load_model(tmp_path, preprocessing=PLAIN), torch.rand(2, 3, 8, 8)
    assert model.task.name == "embedding"
    assert torch.allclose(model(images), network(images).pooler_output, atol=1e-5)


def test_other_kinds_of_model_are_refused(tmp_path):
    import transformers

    transformers.OwlViTConfig(architectures=["OwlViTForObjectDetection"]).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="cannot audit text-prompted models"):
        tintproof.load_model(tmp_path)


class Middle(nn.Module):
    """How far the middle of an image is above or below mid-gray, as a direction."""

    def forward(self, images):
        levels = images[..., 2:-2, 2:-2].mean((1, 2, 3))
        return torch.stack([levels - 0.45, torch.full_like(levels, 0.1)], 1)


def test_an_embedding_is_hardened_through_its_front_end(tmp_path):
    model = tintproof.load_model(Middle(), preprocessing=PLAIN, task="embedding")
    data = write_lamp_folders(tmp_path / "data", 100)
    options = {"augment": "exposure:stops=-2", "recipe": {"max_steps": 300, "min_steps": 300}, "max_clean_drop": "5%"}
    result = tintproof.harden(model, data, out=tmp_path / "model", **options)
    assert result.comparison.score_name == "nearest-neighbor accuracy"
    assert result.comparison.attacks["exposure:stops=-2"].change > 0.3
    assert tintproof.load_model(Middle(), tmp_path / "model").task.name == "embedding"
    with pytest.raises(InputError, match="no weights with gradients"):
        tintproof.harden(model, data, out=tmp_path / "other", method="finetune")


def test_labels_on_the_same_images_are_compared_by_name(tmp_path):
    """Red and green always come together, and only red can be told from the pixels."""
    pixels, marks = lamps()
    data = tintproof.load_data((pixels, marks[:, [0, 0, 2]]), classes=COLORS)
    reordered = tintproof.load_model(
        lambda images: BrightChannels()(images).flip(1), preprocessing=PLAIN, classes=COLORS[::-1]
    )
    for name, model in (("before", tagger()), ("after", reordered)):
        tintproof.audit(model, data, tmp_path / name, attacks="bgr")
    changes = tintproof.compare(tmp_path / "before", tmp_path / "after").clean_per_class
    assert {name: each.change for name, each in changes.items()} == dict.fromkeys(COLORS, 0)


def test_trials_that_divide_the_images_have_a_flip_rate_and_no_map():
    data = tintproof.load_data(lamps(), classes=COLORS)
    divided, whole = (
        tintproof.audit(tagger(), data, attacks="ccp-fixed", trials=trials).attacks["ccp-fixed"] for trials in (None, 3)
    )
    assert divided.trials is None
    assert divided.spread.mean == pytest.approx(divided.flip_rate, abs=0.03)
    assert whole.spread.mean == pytest.approx(np.mean(whole.trials))


def test_a_multi_label_answer_names_what_it_lost_and_is_as_sure_as_its_closest_call():
    clean, shifted = torch.tensor([[9.0, 2.0, -5.0]]), torch.tensor([[9.0, -1.0, 3.0]])
    assert MULTI_LABEL.in_words(shifted[0].numpy(), clean[0].numpy(), COLORS) == "blue, red; not green"
    assert MULTI_LABEL.confidence(shifted, clean) == pytest.approx(1 / (1 + np.exp(-1)))


def test_a_search_is_told_in_changed_answers_where_it_cannot_seek_the_worst_map():
    report = tintproof.audit(tagger(), tintproof.load_data(lamps(), classes=COLORS), attacks="ccp-worst")
    assert f"{report.attacks['ccp-worst'].flip_rate:.1%} of the answers change" in report.verdict.asides[-1]


class Brightness(nn.Module):
    """Whether the middle of an image is dim, and whether it is bright."""

    def forward(self, images):
        levels = images[..., 2:-2, 2:-2].mean((1, 2, 3))
        return 30 * torch.stack([0.45 - levels, levels - 0.45], 1)


def test_a_multi_label_model_is_hardened_through_its_front_end(tmp_path):
    model = tintproof.load_model(Brightness(), preprocessing=PLAIN, classes=["dim", "bright"], thresholds=0.6)
    data = write_lamp_folders(tmp_path / "data", 100)
    options = {"augment": "exposure:stops=-2", "recipe": {"max_steps": 300, "min_steps": 300}, "max_clean_drop": "5%"}
    result = tintproof.harden(model, tintproof.load_data(data, labeled=False), out=tmp_path / "model", **options)
    assert result.comparison.attacks["exposure:stops=-2"].change < -0.3
    assert tintproof.load_model(Brightness(), tmp_path / "model").task.thresholds == (0.6,)


def test_a_rare_label_that_collapses_is_not_cleared_before_it_was_seen():
    def blue_needs_light(images):
        red, green, blue = images.mean((2, 3)).unbind(1)
        return torch.stack([red - green, green - red, (blue - 0.2).relu() * (blue > 0.5)], 1)

    count, random = 3000, np.random.default_rng(0)
    marks = np.eye(3, dtype=int)[random.integers(0, 2, count)]
    data = tintproof.load_data((np.zeros((count, 8, 8, 3), np.uint8), marks), classes=COLORS)
    marks[data.sample_order(0)[-12:], 2] = 1
    pixels = (200 * marks[:, None, None] + random.integers(0, 40, (count, 8, 8, 3))).astype(np.uint8)
    model = tintproof.load_model(blue_needs_light, preprocessing=PLAIN, classes=COLORS, outputs="logits")
    report = tintproof.audit(model, tintproof.load_data((pixels, marks), classes=COLORS), suite="camera")
    assert report.verdict.outcome == "breaks"


def test_intervals_do_not_depend_on_what_the_files_are_called(tmp_path):
    data = tintproof.load_data(lamps(), classes=COLORS)
    for name, model in (("before", tagger()), ("after", tagger(thresholds=0.4))):
        tintproof.audit(model, data, tmp_path / name, attacks="bgr")
        publish_run(tmp_path / name, tmp_path / "hashed" / name)
    named, hashed = (tintproof.compare(each / "before", each / "after") for each in (tmp_path, tmp_path / "hashed"))
    assert hashed.attacks["bgr"].before_ci95 == pytest.approx(named.attacks["bgr"].before_ci95)


def test_one_hot_columns_among_others_are_picked_by_their_ends_and_a_stray_cell_is_named(tmp_path):
    table = write_tagged(tmp_path / "data", "one-hot") / "labels.csv"
    expected, (header, *rows) = tintproof.load_data(table).fingerprint, table.read_text().splitlines()
    table.write_text("\n".join([f"{header},shop", *(f"{row},north" for row in rows)]))
    with pytest.raises(InputError, match=r"--label-column 'red..blue'"):
        tintproof.load_data(table)
    assert tintproof.load_data(table, label_column="red..blue").fingerprint == expected

    table.write_text("\n".join([header, "0.png,1,N/A,0", *rows[1:]]))
    with pytest.raises(InputError, match="line 2 has 'N/A' under 'green'"):
        tintproof.load_data(table)
