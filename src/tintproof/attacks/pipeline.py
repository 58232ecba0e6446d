"""Mistakes that software makes between the camera and the model."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from tintproof.attacks.base import Attack, Level, Sweep
from tintproof.color.spaces import BT601, BT709, affine, ycbcr_matrix

Order = Literal["rbg", "grb", "gbr", "brg", "bgr"]
Mixup = Literal["limited-as-full", "full-as-limited", "601-as-709", "709-as-601"]


@dataclass(frozen=True)
class Identity(Attack):
    """No change: any flip comes from the model itself."""

    name = "identity"
    kind = "plausible"
    about_color = False

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return images


@dataclass(frozen=True)
class Grayscale(Attack):
    """No color: the mean of the three channels."""

    name = "grayscale"
    kind = "plausible"
    in_software = True

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return images.mean(-3, keepdim=True).expand_as(images)


@dataclass(frozen=True)
class BGR(Attack):
    """Red and blue swapped, as OpenCV loads them."""

    name = "bgr"
    kind = "plausible"
    in_software = True

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return images.flip(-3)


@dataclass(frozen=True)
class ChannelOrder(Sweep):
    """The channels in each wrong order."""

    name = "channel-order"
    in_software = True

    order: tuple[Order, ...] = get_args(Order)

    def levels(self) -> list[Level]:
        return [
            Level(order, {"order": order}, torch.eye(3)[["rgb".index(letter) for letter in order]].flatten().tolist())
            for order in dict.fromkeys(self.order)
        ]

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return affine(images, parameters.reshape(-1, 3, 3))


@dataclass(frozen=True)
class VideoRange(Sweep):
    """Video decoded with the wrong range or matrix."""

    name = "video-range"
    in_software = True

    mixup: tuple[Mixup, ...] = get_args(Mixup)

    def levels(self) -> list[Level]:
        full, limited, high_definition = _encoding(BT601), _encoding(BT601, limited=True), _encoding(BT709)
        written_and_read = {
            "limited-as-full": (limited, full),
            "full-as-limited": (full, limited),
            "601-as-709": (full, high_definition),
            "709-as-601": (high_definition, full),
        }
        return [
            Level(mixup, {"mixup": mixup}, (read.inverse() @ written)[:3].flatten().tolist())
            for mixup, (written, read) in written_and_read.items()
            if mixup in self.mixup
        ]

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        transform = parameters.reshape(-1, 3, 4)
        return affine(images, transform[..., :3], transform[..., 3])


def _encoding(standard: tuple[float, float], limited: bool = False) -> Tensor:
    """From (r, g, b, 1) to (y, cb, cr, 1). Limited range has luma in 16..235 and chroma in 16..240."""
    encoding: Tensor = torch.block_diag(ycbcr_matrix(standard), torch.ones(1))
    if limited:
        encoding[:3] *= torch.tensor([[219], [224], [224]]) / 255
        encoding[0, 3] = 16 / 255
    return encoding
