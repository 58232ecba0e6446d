"""The model that the user runs, from checkpoints and exports as they are really saved."""

import argparse
import collections
import datetime
import json
import sys
import types
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import pytest
import timm
import torch
import torchvision
import transformers
from onnx import TensorProto, helper
from test_model_sources import PICTURES, logits_for, transformers_folder
from test_resuming import interrupt
from torch import nn
from torchvision.transforms import v2
from toys import COLORS, PLAIN, ChannelMeans, accuracy, read_rows, seeded_network, small_network

from tintproof import InputError, audit, load_model
from tintproof.auditing import runner
from tintproof.models import store as hub

IMAGES = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


@pytest.fixture
def load(tmp_path):
    def saved_and_loaded(checkpoint, **options):
        torch.save(checkpoint, tmp_path / "w.pt")
        return load_model("toys:small_network", tmp_path / "w.pt", preprocessing=PLAIN, **options)

    return saved_and_loaded


def test_plain_extras_beside_the_weights(load):
    extras = [
        np.array([0.5, 0.9]),
        np.array(["a", "b"]),
        np.random.RandomState(0).get_state(),
        np.bool_(True),
        collections.defaultdict(list, loss=[1.0]),
        collections.deque([1, 2], 5),
        datetime.datetime.now(datetime.UTC),
        argparse.Namespace(lr=0.1, data=Path("data")),
        types.SimpleNamespace(a=range(3)),
        torch.__version__,
    ]
    optimizer = torch.optim.Adam(seeded_network().parameters()).state_dict()
    weights = seeded_network().state_dict()
    for checkpoint in ({"weights": weights, "extras": extras, "optimizer": optimizer}, {**weights, "epoch": 3}):
        assert torch.equal(load(checkpoint)(IMAGES), seeded_network()(IMAGES))


def prefixed(prefix, network):
    return {prefix + key: value for key, value in network.state_dict().items()}


@pytest.mark.parametrize(
    ("layout", "keys"),
    [
        (
            lambda raw, ema: {"state_dict": prefixed("", raw), "state_dict_ema": prefixed("", ema)},
            ("state_dict", "state_dict_ema"),
        ),
        (
            lambda raw, ema: {
                "model": prefixed("", raw),
                "model_ema": torch.optim.swa_utils.AveragedModel(ema).state_dict(),
            },
            ("model", "model_ema"),
        ),
        (lambda raw, ema: {"state_dict": prefixed("net.", raw) | prefixed("ema.module.", ema)}, ("net", "ema")),
    ],
)
def test_raw_and_averaged_weights_are_ambiguous_until_one_is_named(load, layout, keys):
    networks = seeded_network(), small_network().eval()
    with pytest.raises(InputError, match=f"--weights-key {keys[1]}"):
        load(layout(*networks))
    for key, network in zip(keys, networks, strict=True):
        assert torch.equal(load(layout(*networks), weights_key=key)(IMAGES), network(IMAGES))


def test_a_checkpoints_own_class_names_are_used(load):
    checkpoint = {"model": seeded_network().state_dict(), "class_to_idx": {"red": 2, "blue": 0, "green": 1}}
    assert (load(checkpoint).classes, load(checkpoint, classes="a,b,c").classes) == (
        ("blue", "green", "red"),
        ("a", "b", "c"),
    )


def test_a_classes_file_is_found_beside_its_toml_file(tmp_path):
    (tmp_path / "names.txt").write_text("\n".join(COLORS))
    (tmp_path / "m.toml").write_text('size = 8\nmean = 0\nstd = 1\nclasses = "names.txt"')
    assert load_model(ChannelMeans(), config=tmp_path / "m.toml").classes == COLORS


@torch.no_grad()
def test_googlenet_with_auxiliary_heads_and_its_input_transform(tmp_path):
    network = torchvision.models.googlenet(transform_input=True, init_weights=False).eval()
    network.fc = nn.Linear(1024, 3)
    torch.save(network.state_dict(), weights := tmp_path / "w.pt")
    assert load_model("torchvision:googlenet.IMAGENET1K_V1", weights).network.transform_input is True
    with pytest.raises(InputError, match="--transform-input"):
        load_model("torchvision:googlenet", weights, preprocessing=IMAGENET | {"size": 32})
    model = load_model("torchvision:googlenet", weights, preprocessing=IMAGENET | {"size": 32}, transform_input=True)
    inputs = model.network_input(model.sample_images())
    assert torch.equal(model.network(inputs), network(inputs))


def test_a_factory_of_a_timm_network_has_no_preprocessing_of_its_own(tmp_path):
    (tmp_path / "nets.py").write_text("import timm\ndef build():\n    return timm.create_model('test_resnet')")
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "w.pt")
    with pytest.raises(InputError, match="--size, --mean, --std"):
        load_model(f"{tmp_path}/nets.py:build", tmp_path / "w.pt")
    assert "r160_in1k" in load_model("test_resnet.r160_in1k", tmp_path / "w.pt").origin


def test_a_transformer_is_built_for_the_size_that_is_given(tmp_path):
    torch.save(timm.create_model("test_vit", img_size=32).state_dict(), tmp_path / "w.pt")
    assert load_model("test_vit", tmp_path / "w.pt", preprocessing=PLAIN | {"size": 32}).count_outputs() == 1000


@pytest.mark.parametrize("resize", [37, "40x40"])
def test_resize_in_pixels_is_torchvisions(resize):
    model = load_model(ChannelMeans(), preprocessing=PLAIN | {"size": 32, "resize": resize})
    theirs = v2.Compose([v2.Resize(37 if resize == 37 else (40, 40)), v2.CenterCrop(32), v2.PILToTensor()])
    assert all(torch.equal(model.prepare(picture), theirs(picture) / 255) for picture in PICTURES)


def test_one_option_changes_one_thing_about_a_processor(tmp_path):
    for family, expected in (("resnet", (0.875, "center", "bicubic")), ("vit", (1, "squash", "bilinear"))):
        transformers_folder(tmp_path / family, family)
        told = load_model(tmp_path / family, preprocessing={"size": 64}).preprocessing
        assert (told.crop_fraction, told.crop_mode, told.interpolation) == expected


def test_a_config_cannot_make_transformers_fetch_a_kernel(tmp_path, monkeypatch):
    transformers_folder(tmp_path, "vit")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"attn_implementation": "someone/kernel"}))
    asked = []
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", lambda _, wanted, *rest: asked.append(wanted))
    assert load_model(tmp_path).network.config._attn_implementation in ("sdpa", "eager")
    assert not any(asked)


def means_as_onnx(path, name, shape, outputs):
    nodes = [
        helper.make_node("ReduceMean", [name], [outputs[-1]], axes=[2, 3], keepdims=0),
        *(helper.make_node("Neg", [outputs[-1]], [other]) for other in outputs[:-1]),
    ]
    ends = [helper.make_tensor_value_info(each, TensorProto.FLOAT, ["n", 3]) for each in outputs]
    graph = helper.make_graph(nodes, "means", [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)], ends)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path)
    return path


def test_onnx_as_optimum_exports_it(tmp_path):
    transformers_folder(tmp_path, "vit")
    (tmp_path / "model.safetensors").unlink()
    means_as_onnx(tmp_path / "model.onnx", "pixel_values", ["batch", "channels", "height", "width"], ["logits"])
    expected = transformers.AutoImageProcessor.from_pretrained(tmp_path)(PICTURES, return_tensors="pt").pixel_values
    for model in map(load_model, (tmp_path, tmp_path / "model.onnx")):
        assert model.classes == COLORS
        assert torch.allclose(logits_for(model), expected.mean((2, 3)), atol=1e-5)


def test_one_of_several_outputs_is_named(tmp_path, colors):
    file = means_as_onnx(tmp_path / "m.onnx", "x", ["n", 3, 8, 8], ["embedding", "head"])
    with pytest.raises(InputError, match=r"'embedding', 'head'.*--output-name"):
        load_model(file, preprocessing=PLAIN)
    assert accuracy(load_model(file, preprocessing=PLAIN, classes=COLORS, output_name="head"), colors) == 1
    pair = load_model(lambda x: (-x.mean((2, 3)), x.mean((2, 3))), preprocessing=PLAIN, classes=COLORS, output_name="1")
    assert accuracy(pair, colors) == 1


def test_a_model_whose_answers_depend_on_its_batch_gets_one_image_at_a_time(colors, tmp_path):
    def quantized(images):
        step = images.abs().max() / 3
        return ((images / step).round() * step).mean((2, 3))

    model = load_model(quantized, preprocessing=PLAIN, classes=COLORS)
    for size in (1, 30):
        report = audit(model, colors, tmp_path / str(size), attacks="ccp-variable", batch_size=size)
        assert [finding.code for finding in report.findings] == ["depends-on-batch"]
    assert read_rows(tmp_path / "1") == read_rows(tmp_path / "30")


def write_factory(folder, sign):
    folder.mkdir(exist_ok=True)
    (folder / "signs.py").write_text(f"SIGN = {sign}")
    code = """import signs, toys
class Net(toys.ChannelMeans):
    def forward(self, images):
        return signs.SIGN * super().forward(images)"""
    (folder / "net.py").write_text(code)
    return load_model(f"{folder}/net.py:Net", preprocessing=PLAIN, classes=COLORS)


def test_files_of_one_name_are_different_modules_and_an_edit_ends_a_run(colors, tmp_path, monkeypatch):
    first, second = write_factory(tmp_path / "a", 1), write_factory(tmp_path / "b", -1)
    assert torch.equal(first(IMAGES), -second(IMAGES))
    monkeypatch.setattr(runner, "SECONDS_BETWEEN_SAVES", 0)
    interrupt(first, colors, tmp_path / "run", attacks="bgr", after=20)
    with pytest.raises(InputError, match="code was"):
        audit(write_factory(tmp_path / "a", -10), colors, tmp_path / "run", attacks="bgr", resume=True)


def test_other_tools_checkpoints_get_one_sentence(load, tmp_path, monkeypatch):
    module = types.ModuleType("ultralytics.nn")
    module.Model = type("Model", (), {"__module__": module.__name__})
    monkeypatch.setitem(sys.modules, "ultralytics", types.ModuleType("ultralytics"))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with pytest.raises(InputError, match="yolo export"):
        load({"model": module.Model()})
    with pytest.raises(InputError, match="merge_and_unload"):
        load({"base_model.model.0.lora_A.weight": torch.ones(1)})
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="merge_and_unload"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("kind", "advice"), [("GatedRepoError", "ask for access"), ("RepositoryNotFoundError", "check it")]
)
def test_the_hubs_refusals_say_what_to_do(monkeypatch, kind, advice):
    def refuse(*arguments, **options):
        error = getattr(huggingface_hub.errors, kind)
        raise error.__new__(error)

    monkeypatch.setattr(hub, "hf_hub_download", refuse)
    monkeypatch.setattr("tintproof.runtime.hub.is_offline_mode", lambda: False)
    with pytest.raises(InputError, match=advice):
        load_model("someone/model")
