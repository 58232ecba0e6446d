"""Two CIFAR-10 networks as the notebooks of the paper's authors build them."""

import torch
from torch import Tensor, nn

_VGG16_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))
_GROWTH, _DENSE_BLOCKS, _LAYERS_PER_BLOCK, _DENSE_DROPOUT = 35, 4, 6, 0.2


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
