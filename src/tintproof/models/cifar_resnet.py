"""The CIFAR ResNet of He et al. (2016), section 4.2, with the key names of the published checkpoints."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Block(nn.Module):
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
        Block(inputs, outputs, project), *(Block(outputs, outputs, project) for _ in range(blocks - 1))
    )
