"""Each kind of model against its own library, image by image."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torchvision
import transformers
from onnx import TensorProto, helper
from torch import nn
from toys import COLORS, PLAIN, ChannelMeans, accuracy, read_rows, seeded_network, shielded, stored, tinted

from tintproof import InputError, audit, export, harden, load_model
from tintproof.models.classes import imagenet_classes

PICTURES = [tinted(channel, 0, 24).resize(size) for channel, size in enumerate([(90, 61), (45, 70), (32, 32)])]
IMAGES = torch.rand(5, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def logits_for(model):
    with torch.no_grad():
        return model(torch.stack([model.prepare(picture) for picture in PICTURES]))


def transformers_folder(folder, family):
    labels = {"id2label": dict(enumerate(COLORS))}
    if family == "resnet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], **labels)
        processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.875)
    else:
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
        config = transformers.ViTConfig(image_size=32, initializer_range=0.5, **sizes, **labels)
        processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=[0.3, 0.5, 0.6])
    network = transformers.AutoModelForImageClassification.from_config(config).eval()
    network.save_pretrained(folder)
    processor.save_pretrained(folder)
    return network(**processor(PICTURES, return_tensors="pt")).logits


@pytest.mark.parametrize("family", ["resnet", "vit"])
def test_transformers(tmp_path, colors, family):
    expected, model = transformers_folder(tmp_path / "m", family), load_model(tmp_path / "m")
    assert torch.allclose(logits_for(model), expected, atol=1e-4)
    assert model.classes == COLORS

    tuned = harden(model, colors, out=tmp_path / "h", method="finetune", epochs=1, max_clean_drop="100%").model
    network = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "h")
    inputs = transformers.AutoImageProcessor.from_pretrained(tmp_path / "h")(PICTURES, return_tensors="pt")
    for each in (tuned, load_model(tmp_path / "h")):
        assert torch.allclose(logits_for(each), network(**inputs).logits, atol=1e-4)


def test_torchvision(tmp_path):
    network = torchvision.models.shufflenet_v2_x0_5(num_classes=3).eval()
    torch.save(network.state_dict(), tmp_path / "w.pt")
    with pytest.raises(InputError, match="--size, --mean, --std"):
        load_model("torchvision:shufflenet_v2_x0_5", tmp_path / "w.pt")
    model = load_model("torchvision:shufflenet_v2_x0_5.IMAGENET1K_V1", tmp_path / "w.pt")
    preset = torchvision.models.ShuffleNet_V2_X0_5_Weights.IMAGENET1K_V1.transforms()
    inputs = model.network_input(torch.stack([model.prepare(picture) for picture in PICTURES]))
    assert torch.allclose(inputs, torch.stack([preset(picture) for picture in PICTURES]), atol=1e-5)
    stored(shielded(model), tmp_path / "h")
    assert torch.equal(load_model(tmp_path / "h").network(inputs), network(inputs))


def test_a_factory_in_a_file_with_a_lightning_checkpoint_and_a_toml(tmp_path):
    (tmp_path / "my_net.py").write_text("from toys import small_network as build")
    weights = {f"net._orig_mod.{key}": value for key, value in seeded_network().state_dict().items()}
    saved = {"state_dict": weights | {"loss.weight": torch.ones(3)}, "hyper_parameters": {"data": tmp_path}}
    torch.save(saved | {"best": np.float64(0.9)}, tmp_path / "last.ckpt")
    settings = (
        'size = 8\nmean = [104, 117, 123]\nstd = 1\ninput_range = 255\nchannels = "bgr"\nclasses = ["a", "b", "c"]'
    )
    (tmp_path / "m.toml").write_text(settings, "utf-8-sig")
    model = load_model(f"{tmp_path}/my_net.py:build", tmp_path / "last.ckpt", config=tmp_path / "m.toml")
    caffe_style = IMAGES.flip(1) * 255 - torch.tensor([104, 117, 123]).view(3, 1, 1)
    assert torch.allclose(model(IMAGES), seeded_network()(caffe_style))
    assert model.classes == ("a", "b", "c")


def test_a_whole_pickled_model_gets_advice(tmp_path):
    torch.save(seeded_network(), tmp_path / "whole.pt")
    with pytest.raises(InputError, match=r"torch\.save\(model\.state_dict\(\), path\)"):
        load_model("toys:small_network", tmp_path / "whole.pt")


def test_statistics_in_the_wrong_range_are_refused():
    with pytest.raises(InputError, match="add --input-range 255"):
        load_model(ChannelMeans(), preprocessing={"size": 8, "mean": "123,117,104", "std": "58,57,57"})


@pytest.mark.parametrize(
    "wrap",
    [
        lambda logits: logits.softmax(1),
        lambda logits: logits.log_softmax(1),
        lambda logits: (logits, "features"),
        lambda logits: {"features": None, "logits": logits},
        lambda logits: logits[..., None, None],
        lambda logits: logits.softmax(1).numpy(),
    ],
)
def test_every_form_of_output_gives_the_same_probabilities(wrap):
    model = load_model(lambda images: wrap(images.mean((2, 3))), preprocessing=PLAIN)
    assert torch.allclose(model(IMAGES).softmax(1), IMAGES.mean((2, 3)).softmax(1))


@pytest.mark.parametrize("squash", [torch.sigmoid, lambda logit: logit])
def test_a_single_output_is_the_second_class(squash):
    def blueness(images):
        return (images[:, 2] - 0.4).mean((1, 2))

    model = load_model(lambda images: squash(blueness(images)), preprocessing=PLAIN, classes=["red", "blue"])
    assert torch.allclose(model(IMAGES).softmax(1)[:, 1], blueness(IMAGES).sigmoid())
    assert accuracy(model, [(tinted(0, 0), "red"), (tinted(2, 0), "blue")]) == 1


def test_1001_outputs_have_a_background_first():
    def always_goldfish(images):
        return torch.eye(1001)[2].expand(len(images), -1) * 5

    model = load_model(always_goldfish, preprocessing=PLAIN, classes="imagenet")
    assert model.classes == ("background", *imagenet_classes())
    assert accuracy(model, [(tinted(0, 0), "goldfish")]) == 1


def write_onnx(path, shape, kind=TensorProto.FLOAT):
    """Channel means, as ONNX."""
    axes = [2, 3] if shape[1] == 3 else [1, 2]
    nodes = [
        helper.make_node("Cast", ["x"], ["f"], to=TensorProto.FLOAT),
        helper.make_node("ReduceMean", ["f"], ["y"], axes=axes, keepdims=0),
    ]
    ends = (
        [helper.make_tensor_value_info("x", kind, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [shape[0], 3])],
    )
    graph = helper.make_graph(nodes, "means", *ends)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path)
    return path


@pytest.mark.parametrize("shape", [["n", 3, 6, 10], [1, 3, 6, 10], ["n", 6, 10, 3], [4, 6, 10, 3]])
@pytest.mark.parametrize("kind", [TensorProto.FLOAT, TensorProto.UINT8])
def test_onnx_in_every_layout(tmp_path, colors, shape, kind):
    told = {"mean": 0, "std": 1, "input_range": 255} if kind == TensorProto.FLOAT else {}
    model = load_model(write_onnx(tmp_path / "m.onnx", shape, kind), preprocessing=told, classes=COLORS)
    expected = torch.stack([model.prepare(picture) for picture in PICTURES]).mean((2, 3)) * 255
    assert model.preprocessing.size == (6, 10)
    assert torch.allclose(logits_for(model), expected)
    assert accuracy(model, colors, batch_size=7) == 1


@pytest.mark.parametrize(("batch", "kind"), [("n", TensorProto.FLOAT), (2, TensorProto.UINT8)])
def test_onnx_is_searched_by_queries_shielded_and_exported_as_one_file(tmp_path, colors, batch, kind):
    told = {"mean": 0, "std": 1, "input_range": 255}
    model = load_model(write_onnx(tmp_path / "m.onnx", [batch, 8, 8, 3], kind), preprocessing=told, classes=COLORS)
    assert audit(model, colors, attacks="mix-search:eps=0.3").attacks["mix-search:eps=0.3"].accuracy == 0
    with pytest.raises(InputError, match="--method shield"):
        harden(model, colors, out=tmp_path / "h", method="finetune")
    hardened = harden(model, colors, out=tmp_path / "h", method="shield", epochs=1).model
    session = onnxruntime.InferenceSession(export(tmp_path / "h", tmp_path / "one.onnx"))
    (scores,) = session.run(None, {"images": IMAGES[:2].numpy()})
    assert scores == pytest.approx(hardened(IMAGES[:2]).detach().numpy(), abs=0.05)
    assert json.loads(session.get_modelmeta().custom_metadata_map["tintproof"])["classes"] == list(COLORS)
    assert torch.allclose(load_model(tmp_path / "one.onnx")(IMAGES), hardened(IMAGES), atol=0.05)


def test_a_float_onnx_file_is_never_assumed_to_be_imagenets(tmp_path):
    with pytest.raises(InputError, match="Give --mean, --std"):
        load_model(write_onnx(tmp_path / "m.onnx", ["n", 3, 8, 8]))


def test_a_module_in_training_mode_is_audited_in_evaluation_mode(colors):
    model = load_model(nn.Sequential(nn.Dropout2d(0.9), ChannelMeans()).train(), preprocessing=PLAIN, classes=COLORS)
    assert (accuracy(model, colors), model.network.training) == (1, True)


def test_a_real_keras_export(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    import keras

    layers = [keras.layers.Rescaling(1 / 255), keras.layers.Conv2D(4, 3), keras.layers.GlobalAveragePooling2D()]
    network = keras.Sequential([keras.Input((20, 28, 3)), *layers, keras.layers.Dense(3, activation="softmax")])
    pictures = [picture.resize((28, 20)) for picture in PICTURES]
    expected = network.predict(np.stack(pictures).astype(np.float32), verbose=0)
    network.export(str(tmp_path / "m.onnx"), format="onnx")
    model = load_model(tmp_path / "m.onnx", preprocessing={"input_range": 255, "mean": 0, "std": 1})
    assert model(torch.stack([model.prepare(each) for each in pictures])).softmax(1).numpy() == pytest.approx(
        expected, abs=1e-5
    )


def test_the_resnet56_keeps_its_predictions_in_onnx(real_data, tmp_path):
    model = load_model("cifar_resnet56", real_data / "weights/resnet56-4bfd9763.th")
    for name, each in (("torch", model), ("onnx", export(model, tmp_path / "m.onnx"))):
        audit(each, real_data / "cifar10", tmp_path / name, attacks="bgr", limit=300)
    ours, theirs = ([row["prediction"] for row in read_rows(tmp_path / name)] for name in ("torch", "onnx"))
    assert ours == theirs
