"""Builds networks by name. Importing it adds our own to timm's registry, which has none for CIFAR."""

from collections.abc import Callable
from functools import partial
from typing import Any

import timm
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import nn

from tintproof.errors import InputError, reason
from tintproof.models.cifar_resnet import CifarResNet
from tintproof.models.paper_networks import CifarVGG16, SmallDenseNet
from tintproof.models.quicknet import QuickNet
from tintproof.models.weights import Weights

CIFAR_ARCHITECTURES: dict[str, Callable[..., nn.Module]] = {
    **{f"cifar_resnet{depth}": partial(CifarResNet, depth) for depth in (20, 32, 44, 56, 110)},
    "cifar_resnet56_projection": partial(CifarResNet, 56, project=True),
    "cifar_vgg16": CifarVGG16,
    "cifar_small_densenet": SmallDenseNet,
    "cifar_quicknet": QuickNet,
}

# The published CIFAR ResNets were trained with ImageNet's statistics, not CIFAR-10's.
_CIFAR_CONFIG = {
    "input_size": (3, 32, 32),
    "mean": IMAGENET_DEFAULT_MEAN,
    "std": IMAGENET_DEFAULT_STD,
    "crop_pct": 1.0,
    "interpolation": "bilinear",
    "num_classes": 10,
    "first_conv": "conv1",
    "classifier": "linear",
}

# timm looks this name up in the module that registers a model.
default_cfgs = generate_default_cfgs(dict.fromkeys(CIFAR_ARCHITECTURES, _CIFAR_CONFIG))


def _register(name: str) -> None:
    def create(pretrained: bool = False, **options: Any) -> nn.Module:
        build: Any = CIFAR_ARCHITECTURES[name]
        network: nn.Module = build_model_with_cfg(build, name, pretrained, kwargs_filter=("in_chans",), **options)
        return network

    create.__name__ = name
    register_model(create)


for _name in CIFAR_ARCHITECTURES:
    _register(_name)


def build_network(architecture: str, **options: Any) -> nn.Module:
    """A network with fresh weights. Only names in the registry are built, never a path or a hub id."""
    if ":" in architecture or not timm.is_model(architecture):
        raise InputError(
            f"'{architecture}' is not an architecture. Give a timm name, or one of: {', '.join(CIFAR_ARCHITECTURES)}."
        )
    try:
        return timm.create_model(architecture, pretrained=False, **options)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{architecture} cannot be built ({reason(error)}). Check its name.") from error


def build_for_weights(architecture: str, weights: Weights, size: tuple[int, int] | None) -> nn.Module:
    """A fresh network with as many outputs as these weights have, and for inputs of this size."""
    network = build_network(architecture)
    config = timm_config(network)
    heads = config.get("classifier") or ()
    head = f".{heads if isinstance(heads, str) else next(iter(heads), '')}.weight"
    matches = sorted((key for key in weights if f".{key}".endswith((head, f"{head}_orig"))), key=len)
    options: dict[str, Any] = {}
    if matches and (outputs := len(weights[matches[0]])) != config["num_classes"]:
        options["num_classes"] = outputs
    if size and config.get("fixed_input_size") and size != tuple(config["input_size"][1:]):
        options["img_size"] = size
    return build_network(architecture, **options) if options else network


def timm_config(network: nn.Module) -> dict[str, Any]:
    """What timm knows about a network that it built; empty for any other."""
    return dict(getattr(network, "pretrained_cfg", {}))
