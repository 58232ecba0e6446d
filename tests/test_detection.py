"""Detectors: their outputs and data in every form, and their score against pycocotools on the data's own files."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn
from torchvision import models
from toys import COLORS, color_model, stored, write_color_folders

import tintproof
from tintproof import InputError
from tintproof.models.engines import CompiledDetector, traced
from tintproof.stats.intervals import Design, resampling_weights
from tintproof.tasks import DETECTION

AS_THEY_ARE = {"size": 48, "mean": 0, "std": 1}
SHAPES = ((48, 32), (32, 48), (48, 48))


class Blobs(nn.Module):
    """Draws a box around the pixels where each channel is bright, as torchvision's detectors return them."""

    def forward(self, images):
        return [
            dict(zip(("boxes", "scores", "labels"), each, strict=True))
            for each in zip(*self.batched(images), strict=True)
        ]

    def batched(self, images):
        is_bright = (images > 0.5).float()
        edges = []
        for lines in (is_bright.amax(2), is_bright.amax(3)):
            places = torch.arange(lines.shape[2]).float()
            edges.append(((places + 999 * (1 - lines)).amin(2), ((places + 1) * lines).amax(2)))
        (left, right), (top, bottom) = edges
        scores = images.amax((2, 3)) * is_bright.amax((2, 3))
        return torch.stack([left, top, right, bottom], 2), scores, torch.arange(3).expand(len(images), 3)


class BatchedBlobs(Blobs):
    def forward(self, images):
        return self.batched(images)


def detector(network=None):
    return tintproof.load_model(network or Blobs(), preprocessing=AS_THEY_ARE, classes=COLORS)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """The same objects as COCO JSON and in the YOLO layout, with loose boxes, and classes in another order."""
    root, random = tmp_path_factory.mktemp("scenes"), np.random.default_rng(0)
    for folder in ("coco/val2017", "coco/annotations", "yolo/labels/val"):
        (root / folder).mkdir(parents=True)
    images, annotations = [], []
    for number in range(24):
        (width, height), lines = SHAPES[number % 3], []
        pixels = random.integers(0, 60, (height, width, 3), np.uint8)
        for channel in np.flatnonzero(random.random(3) < 0.6).tolist():
            left, top, across, down = random.integers(6, 16, 4).tolist()
            pixels[top : top + down, left : left + across, channel] = random.integers(135, 255)
            across += 2 * random.random()
            annotations.append({"id": len(annotations) + 1, "image_id": number, "category_id": 9 - channel})
            annotations[-1] |= {"bbox": [left, top, across, down], "area": across * down, "iscrowd": 0}
            shares = np.divide([left + across / 2, top + down / 2, across, down], [width, height] * 2)
            lines.append(" ".join(map(str, [2 - channel, *shares])))
        Image.fromarray(pixels).save(root / f"coco/val2017/{number:02}.png")
        images.append({"id": number, "file_name": f"{number:02}.png", "width": width, "height": height})
        if lines:
            (root / f"yolo/labels/val/{number:02}.txt").write_text("\r\n".join(lines))
    categories = [{"id": 9 - channel, "name": name} for channel, name in reversed(list(enumerate(COLORS)))]
    coco = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (root / "coco/annotations/instances_val2017.json").write_text(json.dumps(coco))
    shutil.copytree(root / "coco/val2017", root / "yolo/images/val")
    (root / "yolo/data.yaml").write_text("path: /home/someone/yolo\nval: images/val\nnames: [blue, green, red]\n")
    return root


def pycocotools_map(scenes, change=lambda pixels: pixels):
    truth, results = COCO(scenes / "coco/annotations/instances_val2017.json"), []
    for image in truth.imgs.values():
        pixels = change(np.array(Image.open(scenes / "coco/val2017" / image["file_name"])))
        (found,) = Blobs()(torch.from_numpy(pixels.copy()).permute(2, 0, 1)[None] / 255)
        for (left, top, right, bottom), score, label in zip(*(each.tolist() for each in found.values()), strict=True):
            box = [left, top, right - left, bottom - top]
            results += [{"image_id": image["id"], "category_id": 9 - label, "bbox": box, "score": score}] * (score > 0)
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return evaluation.stats[0]


@pytest.mark.parametrize("data", ["coco", "coco/annotations/instances_val2017.json", "yolo", "yolo/data.yaml"])
def test_the_score_is_pycocotools_map(scenes, data):
    report = tintproof.audit(detector(), scenes / data, attacks="bgr")
    assert (report.task, report.images) == ("detection", 24)
    assert 0.5 < report.clean.score == pytest.approx(pycocotools_map(scenes))
    assert report.attacks["bgr"].score == pytest.approx(pycocotools_map(scenes, lambda pixels: pixels[..., ::-1]))


def as_numpy(images):
    boxes, scores, labels = Blobs().batched(images)
    return torch.cat([boxes, scores[..., None], labels[..., None]], 2).numpy()


def test_functions_and_onnx_files_score_alike(scenes, tmp_path):
    names = ["boxes", "scores", "labels"]
    torch.onnx.export(
        BatchedBlobs().eval(), torch.rand(1, 3, 48, 48), tmp_path / "m.onnx", output_names=names, verbose=False
    )
    for network in (BatchedBlobs(), as_numpy, tmp_path / "m.onnx"):
        report = tintproof.audit(detector(network), scenes / "yolo", attacks="identity")
        assert report.clean.score == pytest.approx(pycocotools_map(scenes))


def test_boxes_in_shares_may_stick_out_of_the_image():
    box = [-0.02, 0.1, 1.03, 0.9, 0.8, 1]
    model = detector(lambda images: torch.tensor([[box]] * len(images)))
    assert model(torch.rand(1, 3, 48, 48))[0, 0].tolist() == pytest.approx(box)


class Rows(nn.Module):
    def forward(self, images):
        boxes, scores, labels = Blobs().batched(images)
        return torch.cat([boxes, scores[..., None], labels[..., None]], 2)


def exported_by_ultralytics(network, path, task="detect"):
    torch.onnx.export(network.eval(), torch.rand(1, 3, 48, 48), path, output_names=["output0"], verbose=False)
    stored = onnx.load(path)
    about = {"author": "Ultralytics", "task": task, "imgsz": "[48, 48]", "names": str(dict(enumerate(COLORS)))}
    onnx.helper.set_model_props(stored, about)
    onnx.save(stored, path)
    return path


def test_an_ultralytics_export_needs_no_options(scenes, tmp_path):
    report = tintproof.audit(exported_by_ultralytics(Rows(), tmp_path / "m.onnx"), scenes / "yolo", attacks="bgr")
    assert report.clean.score == pytest.approx(pycocotools_map(scenes))
    with pytest.raises(InputError, match="must return boxes"):
        tintproof.audit(exported_by_ultralytics(nn.Flatten(2), tmp_path / "raw.onnx"), scenes / "yolo")
    with pytest.raises(InputError, match="instance segmentation model"):
        tintproof.load_model(exported_by_ultralytics(Rows(), tmp_path / "masks.onnx", "segment"))


def test_a_bootstrap_sample_scores_as_its_repeated_images_do():
    random = np.random.default_rng(0)
    corners = random.random((12, 5, 2)) / 2
    labels = np.dstack([corners, corners + 0.3, random.random((12, 5)) > 0.15, random.integers(0, 2, (12, 5))])
    answers = np.tile(labels, (1, 2, 1))
    answers[..., :5] += random.normal(0, 0.03, (12, 10, 5))
    weights = resampling_weights(Design(np.arange(12)))[:4]
    for sample, counts in zip(DETECTION.by_class(answers, labels, weights).scores, weights.astype(int), strict=True):
        repeated = (each.repeat(counts, 0) for each in (answers, labels))
        assert np.allclose(DETECTION.by_class(*repeated, np.ones((1, 12))).scores[0], sample)


def test_objects_are_lost_invented_and_renamed_and_a_wavering_one_is_no_change():
    def box(place, score, label):
        return [place / 5, 0, (place + 1) / 5, 1, score, label]

    clean = np.array([[box(0, 0.9, 0), box(1, 0.9, 0), box(2, 0.9, 0), box(3, 0.51, 0), box(4, 0.1, 1)]])
    shifted = np.array([[box(0, 0.1, 0), box(1, 0.2, 0), box(2, 0.9, 1), box(3, 0.3, 0), box(4, 0.8, 1)]])
    figures = DETECTION.further_figures(shifted, clean, None, None, np.ones((1, 1)))
    assert figures == {"objects lost": 2 / 4, "objects invented": 1 / 4, "objects renamed": 1 / 4}
    assert DETECTION.in_words(shifted[0], clean[0], COLORS) == "lost 3 red; gained 2 green"
    assert [each.is_changed for each in DETECTION.outlines(clean[0], shifted[0])] == [True, True, True, False]
    for place in range(5):
        answers = np.where(np.arange(5)[:, None] == place, shifted, clean)
        margin = DETECTION.margin(torch.from_numpy(answers), torch.from_numpy(clean))
        assert DETECTION.keeps(answers, clean)[0] == bool(margin > 0) == (place == 3)


@pytest.mark.parametrize("labeled", [True, False])
def test_the_default_audit_draws_boxes_and_can_be_gated_and_compared(scenes, tmp_path, labeled):
    data = tintproof.load_data(scenes / "yolo", labeled=labeled)
    report = tintproof.audit(detector(), data, tmp_path / "run", field=scenes / "coco")
    dark = report.attacks["exposure"]
    assert report.verdict.outcome == "breaks"
    assert dark.further["objects lost"].value > 0.5
    assert {each.original.prediction[:2] for each in dark.examples} == {"1 "}
    assert tintproof.gate(tmp_path / "run", max_flip_rate="camera=5%").outcome == "failed"
    assert tintproof.compare(tmp_path / "run", tmp_path / "run").clean_answers_changed == 0


def test_images_keep_their_shape():
    prepare = detector().preprocessing.geometry()
    assert prepare(Image.new("RGB", (200, 100))).shape == (3, 24, 48)
    fit = detector().preprocessing.model_copy(update={"size": (80, 130), "crop_mode": "fit"}).geometry()
    assert [fit(Image.new("RGB", size)).shape[1:] for size in ((30, 40), (400, 100))] == [(107, 80), (32, 130)]


def test_torchvisions_detectors_load_with_their_own_classes(tmp_path):
    name = "ssdlite320_mobilenet_v3_large"
    torch.save(
        models.get_model(name, weights=None, weights_backbone=None, num_classes=4).state_dict(), tmp_path / "w.pt"
    )
    model = tintproof.load_model(f"torchvision:{name}", tmp_path / "w.pt", classes=["background", *COLORS])
    images = model.sample_images(1)
    (own,) = model.network(images)
    assert torch.allclose(model(images)[0, :, 4], own["scores"][:100])
    assert tintproof.load_model(f"torchvision:{name}", stored(model, tmp_path / "model")).task is DETECTION


def write_yolos(folder):
    import transformers

    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.YolosConfig(
        image_size=[32, 32], initializer_range=1.0, id2label=dict(enumerate(COLORS)), **shape
    )
    torch.manual_seed(0)
    network = transformers.YolosForObjectDetection(config).eval()
    processor = transformers.YolosImageProcessor(size={"shortest_edge": 32, "longest_edge": 64})
    network.save_pretrained(folder), processor.save_pretrained(folder)
    return network, processor


class Queries(nn.Module):
    """As DETR answers. `change` may depend on an image's size in a way that no trace follows."""

    def __init__(self, change=lambda images: images):
        super().__init__()
        self.change, self.head = change, nn.Linear(3, 16)

    def forward(self, images):
        values = 5 * self.head(self.change(images).amax((2, 3))).unflatten(1, (2, 8))
        return {"logits": values[..., :4], "pred_boxes": values[..., 4:].sigmoid()}


def test_a_compiled_detector_gives_the_plain_ones_answers(scenes, tmp_path):
    write_yolos(tmp_path)
    plain, fused = (
        tintproof.audit(tmp_path, scenes / "yolo", attacks="bgr", engine=each) for each in ("plain", "fused")
    )
    assert fused.provenance.engine.name == "fused"
    assert fused.attacks["bgr"].flip_rate == plain.attacks["bgr"].flip_rate
    assert fused.attacks["bgr"].score == pytest.approx(plain.attacks["bgr"].score)


def test_a_size_that_the_trace_does_not_hold_for_is_served_by_the_network():
    torch.manual_seed(0)
    traced_one = Queries().requires_grad_(False)
    network = Queries(lambda images: images / 2 if images.shape[2] < 40 else images)
    network.head = traced_one.head
    compiled, calls = CompiledDetector(traced(detector(traced_one)), network), []
    network.register_forward_hook(lambda *_: calls.append(None))
    for height in (32, 48):
        images = torch.rand(1, 3, height, 48)
        expected, _ = network(images), compiled(images)
        calls.clear()
        assert torch.allclose(compiled(images)["logits"], expected["logits"], atol=1e-4)
        assert len(calls) == (height == 32)


def test_an_exported_transformers_detector_keeps_its_processor(tmp_path):
    network, _ = write_yolos(tmp_path)
    names = {"input_names": ["pixel_values"], "output_names": ["logits", "pred_boxes"]}
    torch.onnx.export(network, torch.rand(1, 3, 32, 48), tmp_path / "model.onnx", verbose=False, **names)
    original, exported = tintproof.load_model(tmp_path), tintproof.load_model(tmp_path / "model.onnx")
    images = exported.prepare(Image.effect_noise((60, 40), 50))[None]
    assert exported.preprocessing == original.preprocessing
    assert torch.allclose(exported(images).sort(1).values, original(images).sort(1).values, atol=1e-3)


def test_a_transformers_detector_gives_its_processors_boxes(tmp_path):
    network, processor = write_yolos(tmp_path)
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 255, (40, 60, 3), np.uint8))
    outputs = network(processor(picture, return_tensors="pt")["pixel_values"])
    (theirs,) = processor.post_process_object_detection(outputs, 0, [(1, 1)])

    model = tintproof.load_model(tmp_path)
    ours = model(model.prepare(picture)[None])[0]
    expected = torch.cat([theirs["boxes"], theirs["scores"][:, None], theirs["labels"][:, None]], 1)
    assert torch.allclose(ours.sort(0).values, expected.sort(0).values, atol=1e-4)


def test_a_mismatch_names_the_model_and_the_labels(scenes, colors):
    with pytest.raises(InputError, match=r"is a classifier, .* has boxes"):
        tintproof.audit(color_model(), scenes / "yolo")
    with pytest.raises(InputError, match=r"is a detector, .* has one class for each image"):
        tintproof.audit(detector(), colors)


def test_a_bad_line_of_labels_is_named(scenes, tmp_path):
    shutil.copytree(scenes / "yolo", tmp_path / "yolo")
    (tmp_path / "yolo/labels/val/03.txt").write_text("0 0.5 0.5 0.1 0.1\n0 20 20 8 8\n")
    with pytest.raises(InputError, match=r"03.txt, line 2 is no box"):
        tintproof.load_data(tmp_path / "yolo")


@pytest.mark.parametrize(
    ("part", "key", "value", "cause"),
    [
        ("annotations", "bbox", [float("nan"), 1, 2, 3], "annotations: 0: .*finite"),
        ("annotations", "image_id", 99, "nothing has the id 99"),
        ("categories", "name", None, "categories: 0: .*string"),
        ("images", "width", 0, "images: 0: .*greater than 0"),
    ],
)
def test_a_fault_in_coco_json_is_named(scenes, tmp_path, part, key, value, cause):
    file = shutil.copytree(scenes / "coco", tmp_path / "coco") / "annotations/instances_val2017.json"
    content = json.loads(file.read_text())
    content[part][0][key] = value
    file.write_text(json.dumps(content))
    with pytest.raises(InputError, match=cause):
        tintproof.load_data(file)


def test_a_detector_is_hardened_against_the_dark(scenes, tmp_path):
    options = {"augment": "exposure:stops=-2", "recipe": {"max_steps": 150, "min_steps": 150}, "max_clean_drop": "10%"}
    result = tintproof.harden(detector(), scenes / "yolo", out=tmp_path / "model", **options)
    assert result.comparison.attacks["exposure:stops=-2"].change > 0.2
    assert tintproof.load_model(Blobs(), tmp_path / "model").is_hardened

    with pytest.raises(InputError, match="--front-end"):
        tintproof.export(result.model, tmp_path / "front.onnx")
    session = onnxruntime.InferenceSession(tintproof.export(result.model, tmp_path / "front.onnx", front_end=True))
    for size in ((32, 32), (48, 32), (20, 90)):
        dark = nn.functional.interpolate(torch.rand(1, 3, 4, 4), size) / 2
        assert np.allclose(
            session.run(None, {"images": dark.numpy()})[0], result.model.front_end(dark).detach(), atol=1e-4
        )
    with pytest.raises(InputError, match="is a front end alone"):
        tintproof.load_model(tmp_path / "front.onnx")


def test_stray_json_and_yaml_leave_class_folders_as_they_are(tmp_path):
    write_color_folders(tmp_path / "wrapper/val", 2)
    (tmp_path / "info.json").write_text("{}")
    (tmp_path / "wrapper/data.yaml").write_text("val: val\nnames: [red, green, blue]")
    assert tintproof.load_data(tmp_path).present_classes == sorted(COLORS)
