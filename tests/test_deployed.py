"""Models as they are trained and deployed elsewhere give their own library's answers."""

import re
import sys
import types

import flatbuffers
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from ai_edge_litert import schema_py_generated as schema
from PIL import Image
from torch import nn
from torchvision import models
from toys import COLORS, PLAIN, color_model, stored, write_color_folders

import tintproof
from tintproof import InputError, audit, load_data, load_model
from tintproof.report.store import publish_run

IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
AT_32 = PLAIN | {"size": 32}
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
PATCHES = SMALL | {"image_size": 32, "patch_size": 8}


def made(kind, **fields):
    each = kind()
    vars(each).update(fields)
    return each


def channel_means_in_tflite(path, kind, scale=None, zero=0):
    quantization = scale and made(schema.QuantizationParametersT, scale=[scale], zeroPoint=[zero])
    tensors = [
        made(schema.TensorT, name="images", shape=[1, 8, 8, 3], type=kind, quantization=quantization),
        made(schema.TensorT, name="axes", shape=[2], type=schema.TensorType.INT32, buffer=1),
        made(schema.TensorT, name="scores", shape=[1, 3], type=kind, quantization=quantization),
    ]
    options = {"builtinOptionsType": schema.BuiltinOptions.ReducerOptions, "builtinOptions": schema.ReducerOptionsT()}
    mean = made(schema.OperatorT, inputs=[0, 1], outputs=[2], **options)
    code = schema.BuiltinOperator.MEAN
    model = made(
        schema.ModelT,
        version=3,
        operatorCodes=[made(schema.OperatorCodeT, builtinCode=code, deprecatedBuiltinCode=code)],
        subgraphs=[made(schema.SubGraphT, tensors=tensors, inputs=[0], outputs=[2], operators=[mean])],
        buffers=[schema.BufferT(), made(schema.BufferT, data=list(np.int32([1, 2]).tobytes()))],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


@pytest.mark.parametrize(
    ("kind", "scale", "zero", "told", "range_"),
    [
        (schema.TensorType.FLOAT32, None, 0, PLAIN, (0, 1)),
        (schema.TensorType.INT8, 1 / 255, -128, None, (0, 1)),
        (schema.TensorType.UINT8, 1 / 128, 128, None, (-1, 1)),
        (schema.TensorType.UINT8, 1.0, 0, None, (0, 255)),
    ],
)
def test_a_tflite_file_gives_its_own_numbers(tmp_path, kind, scale, zero, told, range_):
    model = load_model(
        channel_means_in_tflite(tmp_path / "m.tflite", kind, scale, zero), preprocessing=told, outputs="logits"
    )
    images, (low, high) = IMAGES[..., :8, :8], range_
    assert torch.allclose(model(images), low + (high - low) * images.mean((2, 3)), atol=1.5 * (scale or 1e-5))


def test_a_tflite_model_is_audited_and_its_folder_opens_with_the_file(tmp_path):
    file = channel_means_in_tflite(tmp_path / "m.tflite", schema.TensorType.INT8, 1 / 255, -128)
    again = load_model(file, stored(load_model(file, classes=COLORS), tmp_path / "folder"))
    assert audit(again, write_color_folders(tmp_path / "data"), attacks="bgr").attacks["bgr"].accuracy == pytest.approx(
        1 / 3
    )


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("m.keras", "format='onnx'"),
        ("m.engine", "ONNX file"),
        ("m.mlpackage", "Core ML"),
        ("https://host/m", "address"),
    ],
)
def test_each_other_kind_of_model_gets_its_own_remedy(name, remedy):
    with pytest.raises(InputError, match=remedy):
        load_model(name)


def reloaded(network, folder):
    network.eval().save_pretrained(folder)
    return load_model(folder, preprocessing=AT_32)


def test_embeddings_are_each_models_own(tmp_path):
    clip = transformers.CLIPVisionModelWithProjection(transformers.CLIPVisionConfig(**PATCHES, projection_dim=8))
    assert torch.allclose(reloaded(clip, tmp_path / "clip")(IMAGES), clip(IMAGES).image_embeds, atol=1e-5)
    jepa = transformers.IJepaModel(transformers.IJepaConfig(**PATCHES))
    assert torch.allclose(reloaded(jepa, tmp_path / "jepa")(IMAGES), jepa(IMAGES).last_hidden_state.mean(1), atol=1e-5)
    mae = reloaded(
        transformers.ViTMAEModel(transformers.ViTMAEConfig(**PATCHES, initializer_range=0.5)), tmp_path / "mae"
    )
    assert torch.allclose(mae(IMAGES), mae(IMAGES), atol=1e-4)


def test_a_head_that_gives_no_classes_is_refused(tmp_path):
    transformers.ViTConfig(architectures=["ViTForImageClassification"], problem_type="regression").save_pretrained(
        tmp_path
    )
    with pytest.raises(InputError, match="regression models"):
        load_model(tmp_path)
    transformers.GLPNConfig(architectures=["GLPNForDepthEstimation"]).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="depth estimation models"):
        load_model(tmp_path)


def test_a_processor_that_only_resizes_gives_transformers_logits(tmp_path):
    network = transformers.ViTForImageClassification(transformers.ViTConfig(**PATCHES)).eval()
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, do_rescale=False, do_normalize=False)
    network.save_pretrained(tmp_path), processor.save_pretrained(tmp_path)
    picture, model = Image.effect_noise((50, 40), 60).convert("RGB"), load_model(tmp_path)
    wanted = network(processor(picture, return_tensors="pt").pixel_values.float()).logits
    assert torch.allclose(model(model.prepare(picture)[None]), wanted, atol=1e-4)


def tiny():
    return nn.Sequential(nn.Conv2d(3, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())


WITH_ATTRIBUTES = pytest.mark.skipif(torch.__version__ < "2.14", reason="Its safe loader fills no subclass of list")


@pytest.mark.parametrize("base", [object, pytest.param(list, marks=WITH_ATTRIBUTES), dict])
def test_objects_of_an_absent_library_beside_the_weights_are_passed_over(tmp_path, monkeypatch, base):
    source, library = tiny(), types.ModuleType("trainer")
    library.Settings = type("Settings", (base,), {"__module__": "trainer"})
    settings = library.Settings() if base is object else library.Settings({"rate": 1})
    settings.note = [torch.ones(2)]
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "trainer", library)
        weights = source.state_dict() | {"criterion.weight": torch.ones(3)}
        torch.save({"model": weights, "opt": {"hypers": settings}}, tmp_path / "last.pth")
    assert torch.equal(load_model(tiny(), tmp_path / "last.pth", preprocessing=AT_32)(IMAGES), source(IMAGES))


def test_densenets_old_keys_load(tmp_path):
    def build():
        return models.DenseNet(4, (1, 1), 4, num_classes=3).eval()

    source = build()
    old = {re.sub(r"(layer\d+\.[a-z]+)(\d)", r"\1.\2", key): value for key, value in source.state_dict().items()}
    torch.save(old, tmp_path / "w.pth")
    assert torch.equal(load_model(build(), tmp_path / "w.pth", preprocessing=AT_32)(IMAGES), source(IMAGES))


def test_ssdlite_on_a_pretrained_backbone_loads(tmp_path, monkeypatch):
    blank = models.mobilenet_v3_large().state_dict()
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: blank)
    source = models.detection.ssdlite320_mobilenet_v3_large(num_classes=3).eval()
    torch.save(source.state_dict(), tmp_path / "last.pt")
    model, image = (
        load_model("torchvision:ssdlite320_mobilenet_v3_large", tmp_path / "last.pt"),
        torch.rand(1, 3, 320, 320),
    )
    assert torch.allclose(model(image)[0, :, 4], source(image)[0]["scores"][:100])


class Folding(nn.Conv2d):
    """As LoRA's layers do, it adds its second weights to its first in evaluation."""

    def __init__(self):
        super().__init__(3, 3, 32)
        self.extra = nn.Parameter(torch.ones_like(self.weight) / 1000)

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -self.extra.data if mode else self.extra.data
        return super().train(mode)


@pytest.mark.parametrize("mode", [True, False])
def test_layers_that_fold_their_weights_are_stored_and_loaded_unfolded(tmp_path, mode):
    model = load_model(Folding().eval(), preprocessing=AT_32, classes=COLORS)
    again = load_model(Folding().train(mode), stored(model, tmp_path / "folder"))
    assert torch.allclose(again(IMAGES), model(IMAGES), atol=1e-4)


def table(root, lines, name="labels.csv"):
    write_color_folders(root / "photos", 2)
    (root / name).parent.mkdir(exist_ok=True)
    (root / name).write_text("\n".join(lines))
    return root / name


def test_minus_one_beside_one_is_a_class_or_a_no(tmp_path):
    lines = ["path,smiling,bald", "photos/red/0.png,1,-1", "photos/red/1.png,-1,1", "photos/blue/0.png,1,1"]
    assert load_data(table(tmp_path, lines), label_column="smiling").class_sizes.tolist() == [1, 2]
    assert load_data(tmp_path / "labels.csv").class_sizes.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("name", "start"), [("lists/val.csv", ""), ("val.csv", "data/"), ("val.csv", "C:\\Users\\me\\")]
)
def test_paths_are_found_from_wherever_their_author_stood(tmp_path, name, start):
    file = table(tmp_path, ["path,label", *(f"{start}photos/{color}/0.png,{color}" for color in COLORS)], name)
    assert audit(color_model(), file, attacks="identity").clean.accuracy == 1


def test_images_without_a_tag_count_for_a_tagger_and_are_reported_for_a_classifier(tmp_path):
    lines = ["path,red,green", "photos/red/0.png,1,0", "photos/green/0.png,0,1", "photos/blue/0.png,0,0"]
    file = table(tmp_path, lines)
    assert audit(load_model(color_model(), task="multi-label"), file, attacks="identity").images == 3
    assert "images-left-out" in [each.code for each in audit(color_model(), file, attacks="identity").findings]


def test_nothing_in_a_published_run_depends_on_the_file_names(tmp_path):
    data = write_color_folders(tmp_path / "data")
    for name in ("first", "second"):
        audit(color_model(), data, tmp_path / name, attacks="ccp-variable")
        publish_run(tmp_path / name, tmp_path / f"{name}-published")
        for file in list(data.rglob("*.png")):
            file.rename(file.with_stem(f"patient-{file.stem}"))
    first, second = (pq.read_table(tmp_path / f"{name}-published/rows.parquet") for name in ("first", "second"))
    assert set(first["image_id"].to_pylist()) == set(second["image_id"].to_pylist())
    assert first["parameters"].null_count == len(first)
    assert tintproof.compare(tmp_path / "first-published", tmp_path / "first").attacks["ccp-variable"].change == 0
