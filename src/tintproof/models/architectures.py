"""Networks by name. Importing this adds our own to timm's registry, which has none for CIFAR."""

from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import Tensor, nn
from torch.nn import functional as F

from tintproof.errors import InputError, reason
from tintproof.models.checkpoints import Weights

_VGG16_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))
_GROWTH, _DENSE_BLOCKS, _LAYERS_PER_BLOCK, _DENSE_DROPOUT = 35, 4, 6, 0.2

_PATCH_VALUES = 3 * 2 * 2
_WHITENING_RIDGE = 5e-4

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


class _ResNetBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, project: bool) -> None:
        super().__init__()
        self.projection = nn.Conv2d(inputs, outputs, 1, stride=2) if project and inputs != outputs else None
        self.added_channels = outputs - inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride=2 if self.added_channels else 1, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)

    def forward(self, features: Tensor) -> Tensor:
        residual: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(features)).relu_()))
        if self.projection is not None:
            features = self.projection(features)
        elif self.added_channels:
            # He et al.'s shortcut without parameters: every second pixel, and zeros for the new channels.
            side = self.added_channels // 2
            features = F.pad(features[:, :, ::2, ::2], (0, 0, 0, 0, side, side))
        return residual.add_(features).relu_()


class CifarResNet(nn.Module):
    def __init__(self, depth: int, num_classes: int = 10, project: bool = False) -> None:
        """With `project`, a shortcut that changes size is a 1x1 convolution."""
        super().__init__()
        blocks = (depth - 2) // 6
        self.num_classes, self.num_features = num_classes, 64
        self.conv1 = nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1 = _stage(16, 16, blocks, project)
        self.layer2 = _stage(16, 32, blocks, project)
        self.layer3 = _stage(32, 64, blocks, project)
        self.linear = nn.Linear(64, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(module.weight)

    def forward(self, images: Tensor) -> Tensor:
        features = self.bn1(self.conv1(images.contiguous(memory_format=torch.channels_last))).relu_()
        logits: Tensor = self.linear(self.layer3(self.layer2(self.layer1(features))).mean((2, 3)))
        return logits


def _stage(inputs: int, outputs: int, blocks: int, project: bool) -> nn.Sequential:
    return nn.Sequential(
        _ResNetBlock(inputs, outputs, project), *(_ResNetBlock(outputs, outputs, project) for _ in range(blocks - 1))
    )


class CifarVGG16(nn.Module):
    """Thirteen convolutions, each with ReLU before its batch norm, and one hidden layer."""

    def __init__(self, num_classes: int = 10) -> None:
        super().__init__()
        self.num_classes, self.num_features = num_classes, 512
        layers: list[nn.Module] = []
        inputs = 3
        for width, depth in _VGG16_STAGES:
            for layer in range(depth):
                between = nn.Dropout(0.3 if width == 64 else 0.4)
                layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU(), nn.BatchNorm2d(width)]
                layers.append(between if layer < depth - 1 else nn.MaxPool2d(2, ceil_mode=True))
                inputs = width
        self.features = nn.Sequential(*layers)
        self.hidden = nn.Sequential(
            nn.Dropout(0.5), nn.Linear(512, 512), nn.ReLU(), nn.BatchNorm1d(512), nn.Dropout(0.5)
        )
        self.linear = nn.Linear(512, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.linear(self.hidden(self.features(images).mean((2, 3))))
        return logits


class SmallDenseNet(nn.Module):
    """What the paper's CIFAR-10 tables call DenseNet121: 24 dense layers, with a seventh of its weights."""

    def __init__(self, num_classes: int = 10) -> None:
        super().__init__()
        self.num_classes, self.num_features = num_classes, _GROWTH * (1 + _LAYERS_PER_BLOCK)
        self.conv1 = nn.Conv2d(3, _GROWTH, 3, padding=1, bias=False)
        layers: list[nn.Module] = []
        for block in range(_DENSE_BLOCKS):
            if block:
                layers += [_activated_conv(self.num_features, 1), nn.AvgPool2d(2, ceil_mode=True)]
            layers += [_DenseLayer(_GROWTH * (1 + layer)) for layer in range(_LAYERS_PER_BLOCK)]
        self.features = nn.Sequential(*layers, nn.BatchNorm2d(self.num_features), nn.ReLU())
        self.linear = nn.Linear(self.num_features, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.linear(self.features(self.conv1(images)).mean((2, 3)))
        return logits


class _DenseLayer(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.grow = _activated_conv(inputs, 3)

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([features, self.grow(features)], 1)


def _activated_conv(inputs: int, side: int) -> nn.Module:
    conv = nn.Conv2d(inputs, _GROWTH, side, padding=side // 2, bias=False)
    return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(), conv, nn.Dropout(_DENSE_DROPOUT))


class QuickNet(nn.Module):
    """A frozen layer that whitens 2x2 patches, three convolution groups, and a linear head.

    With `mirror`, it averages in evaluation mode over each image and its mirror image. Folders of version 1 do not
    say, and had it on.
    """

    def __init__(self, num_classes: int = 10, widths: tuple[int, ...] = (64, 192, 192), mirror: bool = True) -> None:
        super().__init__()
        self.num_classes, self.num_features, self.mirror = num_classes, widths[-1], mirror
        self.conv1 = nn.Conv2d(3, 2 * _PATCH_VALUES, 2).requires_grad_(False)
        self.groups = nn.Sequential(*map(_quick_group, (2 * _PATCH_VALUES, *widths), widths))
        self.linear = nn.Linear(widths[-1], num_classes, bias=False)
        nn.init.normal_(self.linear.weight, std=0.1)

    @torch.no_grad()
    def fit_whitening(self, images: Tensor) -> None:
        """Set the first layer from a sample of normalized training images."""
        patches = F.unfold(images, 2).transpose(1, 2).reshape(-1, _PATCH_VALUES).cpu().double()
        variances, directions = torch.linalg.eigh(patches.T.cov())
        filters = directions.T / (variances[:, None] + _WHITENING_RIDGE).sqrt()
        # Both signs, so that the activation that follows loses nothing.
        filters = torch.cat([filters, -filters])
        self.conv1.weight.copy_(filters.float().view_as(self.conv1.weight))
        self.conv1.get_parameter("bias").copy_((-filters @ patches.mean(0)).float())

    def forward(self, images: Tensor) -> Tensor:
        if self.mirror and not self.training:
            return (self._logits(images) + self._logits(images.flip(-1))) / 2
        return self._logits(images)

    def _logits(self, images: Tensor) -> Tensor:
        features = self.groups(F.gelu(self.conv1(images.contiguous(memory_format=torch.channels_last))))
        # Scaled down so that the head and the biases learn well at the same rate.
        logits: Tensor = self.linear(features.amax((2, 3))) * (10 / self.num_features)
        return logits


def _quick_group(inputs: int, outputs: int) -> nn.Module:
    pooled = _conv(inputs, outputs), nn.MaxPool2d(2), _norm(outputs), nn.GELU()
    return nn.Sequential(*pooled, _conv(outputs, outputs), _norm(outputs), nn.GELU())


def _conv(inputs: int, outputs: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(conv.weight.data[:inputs])
    return conv


def _norm(channels: int) -> nn.Module:
    norm = nn.BatchNorm2d(channels, momentum=0.2)
    norm.weight.requires_grad_(False)
    return norm


CIFAR_ARCHITECTURES: dict[str, Callable[..., nn.Module]] = {
    **{f"cifar_resnet{depth}": partial(CifarResNet, depth) for depth in (20, 32, 44, 56, 110)},
    "cifar_resnet56_projection": partial(CifarResNet, 56, project=True),
    "cifar_vgg16": CifarVGG16,
    "cifar_small_densenet": SmallDenseNet,
    "cifar_quicknet": QuickNet,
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
