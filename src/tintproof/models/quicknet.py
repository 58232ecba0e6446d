"""A CIFAR-scale network that trains in minutes on a CPU. Its design follows Keller Jordan's airbench."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_PATCH_VALUES = 3 * 2 * 2
_WHITENING_RIDGE = 5e-4


class QuickNet(nn.Module):
    """A frozen layer that whitens 2x2 patches, three convolution groups, and a linear head.

    With `mirror`, it averages in evaluation mode over each image and its mirror image. Folders of version 1 do not
    say, and had it on.
    """

    def __init__(self, num_classes: int = 10, widths: tuple[int, ...] = (64, 192, 192), mirror: bool = True) -> None:
        super().__init__()
        self.num_classes, self.num_features, self.mirror = num_classes, widths[-1], mirror
        self.conv1 = nn.Conv2d(3, 2 * _PATCH_VALUES, 2).requires_grad_(False)
        self.groups = nn.Sequential(*map(_group, (2 * _PATCH_VALUES, *widths), widths))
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


def _group(inputs: int, outputs: int) -> nn.Module:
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
