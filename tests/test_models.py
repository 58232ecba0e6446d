import argparse
import json
import pathlib

import pytest
import timm
import torch
from timm.data import create_transform, resolve_model_data_config
from timm.models._hub import save_for_hf
from torch import nn
from toys import COLORS, PLAIN, ChannelMeans, small_network, tinted

from tintproof import InputError, audit, load_model
from tintproof.models.architectures import build_network

IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def resnet20():
    return build_network("cifar_resnet20").eval()


@pytest.mark.parametrize(("depth", "millions"), [(20, 0.27), (32, 0.46), (44, 0.66), (56, 0.85), (110, 1.73)])
def test_cifar_resnets_have_the_published_sizes(depth, millions):
    """He et al. (2016), Table 6, which rounds the last to 1.7."""
    count = sum(parameter.numel() for parameter in build_network(f"cifar_resnet{depth}").parameters())
    assert round(count / 1e6, 2) == millions


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module.", "model."])
@pytest.mark.parametrize("nest", [None, "state_dict", "model"])
def test_checkpoints_as_people_save_them(tmp_path, resnet20, prefix, nest):
    weights = {prefix + key: value for key, value in resnet20.state_dict().items() if "num_batches" not in key}
    torch.save({nest: weights, "args": argparse.Namespace(lr=0.1)} if nest else weights, tmp_path / "w.pt")
    model = load_model("cifar_resnet20", tmp_path / "w.pt")
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    assert torch.equal(model(IMAGES), resnet20((IMAGES - mean) / std))
    assert (model.classes[3], model.training) == ("cat", False)


@pytest.mark.parametrize(("name", "problem"), [("cifar_resnet56", "it lacks"), ("resnet18", "shapes differ")])
def test_weights_that_do_not_fit(tmp_path, resnet20, name, problem):
    torch.save(resnet20.state_dict(), tmp_path / "w.pt")
    with pytest.raises(InputError, match=rf"w\.pt does not fit.*{problem}"):
        load_model(name, tmp_path / "w.pt")


def test_code_in_a_checkpoint_is_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "ran",)

    torch.save({"state_dict": Trap()}, tmp_path / "w.pt")
    with pytest.raises(InputError, match=r"model\.state_dict\(\)"):
        load_model("cifar_resnet20", tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


def test_a_bare_architecture_is_never_assumed_to_be_imagenets(tmp_path):
    torch.save(timm.create_model("test_resnet", num_classes=3).state_dict(), tmp_path / "w.pt")
    with pytest.raises(InputError, match="--size, --mean, --std"):
        load_model("test_resnet", tmp_path / "w.pt")
    model = load_model("test_resnet", tmp_path / "w.pt", preprocessing={"size": "32x48", "mean": "0.5", "std": "1,2,3"})
    assert (model.count_outputs(), model.classes) == (3, None)
    assert (model.preprocessing.size, model.preprocessing.std) == ((32, 48), (1, 2, 3))


def test_a_timm_folder_gives_what_timm_gives(tmp_path):
    network = timm.create_model("test_vit", num_classes=3).eval()
    save_for_hf(network, tmp_path, {"label_names": COLORS}, safe_serialization=True)
    picture = tinted(0, 0, 200).resize((260, 190))
    expected = network(create_transform(**resolve_model_data_config(network))(picture)[None])
    model = load_model(tmp_path)
    assert torch.allclose(model(model.prepare(picture)[None]), expected, atol=1e-5)
    assert model.classes == COLORS

    config = json.loads((tmp_path / "config.json").read_text())
    del config["pretrained_cfg"]["mean"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="Give --mean"):
        load_model(tmp_path)


def test_a_factory_with_weights(tmp_path):
    network = small_network().eval()
    torch.save(network.state_dict(), tmp_path / "w.pt")
    model = load_model("toys:small_network", tmp_path / "w.pt", preprocessing=PLAIN)
    assert torch.equal(model(IMAGES), network(IMAGES))


def test_class_files_as_windows_saves_them(tmp_path):
    (tmp_path / "classes.txt").write_bytes("\ufeffred \r\ngreen\r\nblue\r\n\r\n".encode())
    assert load_model(ChannelMeans(), preprocessing=PLAIN, classes=tmp_path / "classes.txt").classes == COLORS


def test_the_fingerprint_follows_weights_and_preprocessing():
    network = small_network()
    first = load_model(network, preprocessing=PLAIN).fingerprint()
    assert first == load_model(network, preprocessing=PLAIN).fingerprint()
    assert first != load_model(network, preprocessing=PLAIN | {"mean": 0.5}).fingerprint()
    assert first != load_model(small_network(), preprocessing=PLAIN).fingerprint()


@pytest.mark.parametrize(
    ("network", "classes", "message"),
    [
        (ChannelMeans(), [*COLORS, "pink"], "3 outputs but 4 class names"),
        (ChannelMeans(), None, "does not name its classes"),
        (nn.Flatten(2), COLORS, r"must return logits.*\(5, 3, 64\)"),
        (nn.Linear(5, 3), COLORS, "Check --size"),
    ],
)
def test_unusable_models(colors, network, classes, message):
    with pytest.raises(InputError, match=message):
        audit(load_model(network, preprocessing=PLAIN, classes=classes), colors)
