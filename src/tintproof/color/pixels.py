"""The steps that every color shift is made of: leave 8 bits, transform, return to 8 bits."""

import torch
from torch import Tensor

# Resampling overshoots 0..1 at sharp edges: a few values by this much, and all together by very little.
_LARGEST_OVERSHOOT, _MEAN_OVERSHOOT = 0.5, 0.02
_NEGATIVE_SHARE = 0.25


def to_float(pixels: Tensor) -> Tensor:
    return pixels.to(torch.float32, copy=True).div_(255)


def to_uint8(images: Tensor) -> Tensor:
    """Clip, then round. Casting alone would wrap bright values around to dark ones."""
    return (images.clamp(0, 1) * 255).round_().to(torch.uint8)


def all_levels(device: torch.device) -> Tensor:
    """A gray uint8 image `(1, 3, 1, 256)` with each level once. What becomes of it is a table for `looked_up`."""
    return torch.arange(256, dtype=torch.uint8, device=device).expand(1, 3, 1, 256)


def looked_up(tables: Tensor, pixels: Tensor) -> Tensor:
    """Replace uint8 `pixels` from one table `(1, 3, 1, 256)`, or from one for each image."""
    return tables.expand(*pixels.shape[:3], 256).gather(3, pixels.long())


def is_in_unit_range(images: Tensor) -> bool:
    """False for floats in 0..255, and for those that were centered or normalized."""
    if images.numel() == 0:
        return True
    images = images.detach()
    low, high = map(float, images.aminmax())
    if low >= 0 and high <= 1:
        return True
    if not (low >= -_LARGEST_OVERSHOOT and high <= 1 + _LARGEST_OVERSHOOT):
        return False
    below, above = (float(excess.float().relu().mean()) for excess in (-images, images - 1))
    return below + above <= _MEAN_OVERSHOOT and below <= _NEGATIVE_SHARE * float(images.float().relu().mean()) + 1e-4


def affine(images: Tensor, matrix: Tensor, offset: Tensor | float = 0.0) -> Tensor:
    """Return `matrix @ rgb + offset` at every pixel, unclipped.

    `matrix` is `(..., 3, 3)` and a tensor `offset` is `(..., 3)`, over the images' leading dimensions.
    """
    # Not a matmul: autocast and TF32 would lower its precision, and its rounding varies with the batch size.
    columns = matrix.to(images)[..., None, None].unbind(-3)
    red, green, blue = images.unsqueeze(-4).unbind(-3)
    shift = offset.to(images)[..., None, None] if isinstance(offset, Tensor) else offset
    mixed = columns[0] * red
    mixed += columns[1] * green
    mixed += columns[2] * blue
    mixed += shift
    return mixed
