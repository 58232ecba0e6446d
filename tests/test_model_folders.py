"""A model folder gives the model that was written, shield and all, or a clear error."""

import shutil
from pathlib import Path

import onnx
import pytest
import timm
import torch
import transformers
from test_model_sources import transformers_folder, write_onnx
from torch import nn
from torch.nn.utils import prune
from toys import COLORS, PLAIN, seeded_network, shielded, stored

from tintproof import InputError, load_model
from tintproof.models import store as hub
from tintproof.models.store import read_manifest

IMAGES = (
    torch.rand(3, 3, 2, 2, generator=torch.Generator().manual_seed(0)).repeat_interleave(4, 2).repeat_interleave(4, 3)
)


def resnet():
    return load_model(timm.create_model("test_resnet", num_classes=3).eval(), preprocessing=PLAIN, classes=COLORS)


def same_logits(one, other, images=IMAGES):
    return torch.allclose(one(images), other(images), atol=1e-5)


def test_every_way_of_opening_a_shielded_folder_keeps_the_shield_or_fails(tmp_path):
    model = shielded(bare := resnet())
    folder = stored(model, tmp_path / "m")
    (alone := tmp_path / "alone.safetensors").write_bytes((folder / "model.safetensors").read_bytes())
    assert not same_logits(model, bare)
    for name, weights in ((folder, None), (f"local-dir:{folder}", None), ("test_resnet", folder / "model.safetensors")):
        assert same_logits(load_model(name, weights), model)
    assert same_logits(load_model("test_resnet", alone, preprocessing=PLAIN), model)

    with pytest.raises(FileNotFoundError, match=r"config\.json"):
        timm.create_model(f"local-dir:{folder}", pretrained=True)
    with pytest.raises(RuntimeError, match="tintproof_shield"):
        timm.create_model("test_resnet", num_classes=3, checkpoint_path=str(alone))
    (folder / "tintproof.json").unlink()
    with pytest.raises(InputError, match=r"tintproof\.json is missing"):
        load_model(folder)


def test_a_version_1_folder_keeps_its_shield_too(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).parent / "stored/v1/model", tmp_path / "m")
    architecture = load_model(folder).network.pretrained_cfg["architecture"]
    assert load_model(architecture, folder / "model.safetensors").front_end is not None
    monkeypatch.setattr(hub, "hf_hub_download", lambda repository, file, **options: folder / file)
    assert load_model("someone/hardened").front_end is not None
    (folder / "tintproof.json").unlink()
    for arguments in ((folder,), (architecture, folder), (architecture, folder / "model.safetensors")):
        with pytest.raises(InputError, match="holds a shielded model"):
            load_model(*arguments, preprocessing=PLAIN)


def test_transformers_cannot_open_a_shielded_network_alone(tmp_path):
    transformers_folder(tmp_path / "source", "vit")
    model = shielded(load_model(tmp_path / "source"))
    folder = stored(model, tmp_path / "m")
    assert same_logits(load_model(folder), model, model.sample_images())
    assert str(tmp_path) not in "".join(path.read_text() for path in folder.glob("*.json"))
    with pytest.raises((OSError, ValueError)):
        transformers.AutoModelForImageClassification.from_pretrained(folder)


def test_a_shielded_onnx_network_is_not_called_the_model_and_names_no_paths(tmp_path):
    graph = onnx.load(file := write_onnx(tmp_path / "m.onnx", ["n", 3, 8, 8]))
    graph.graph.node[0].doc_string = "/home/someone/train.py, line 3"
    onnx.save(graph, file)
    model = shielded(load_model(file, preprocessing=PLAIN, classes=COLORS))
    (network,) = stored(model, tmp_path / "m").glob("*.onnx")
    assert (network.name, b"someone" in network.read_bytes()) == ("network-without-shield.onnx", False)
    assert same_logits(load_model(network), model)


def test_a_pruned_network_comes_back_with_its_logits(tmp_path):
    network = timm.create_model("test_resnet", num_classes=3).eval()
    prune.l1_unstructured(network.fc, "weight", 0.5)
    model = load_model(network, preprocessing=PLAIN)
    assert same_logits(load_model(stored(model, tmp_path / "timm")), model)

    prune.l1_unstructured((own := seeded_network())[0], "weight", 0.5)
    model = load_model(own, preprocessing=PLAIN)
    assert same_logits(load_model("toys:small_network", stored(model, tmp_path / "own")), model)


def test_a_network_that_its_library_would_rebuild_wrongly_is_stored_as_weights(tmp_path):
    model = resnet()
    model.network.maxpool.stride = 1
    with torch.no_grad():
        model.network.fc.weight.mul_(100)
    folder = stored(model, tmp_path / "m")
    assert read_manifest(folder).base == "weights"
    assert same_logits(load_model(model.network, folder), model)
    with pytest.raises(InputError, match="does not give the answers that were stored"):
        load_model("test_resnet", folder)


def test_other_code_with_the_same_weights_is_noticed(tmp_path):
    folder = stored(load_model(seeded_network(), preprocessing=PLAIN), tmp_path / "m")
    (edited := seeded_network())[2] = nn.Sigmoid()
    with pytest.raises(InputError, match="Name the very code that built it"):
        load_model(edited, folder)
