"""The steps that every color shift is made of: leave 8 bits, transform, return to 8 bits."""

import torch
from torch import Tensor


def to_float(pixels: Tensor) -> Tensor:
    return pixels.to(torch.float32) / 255


def to_uint8(images: Tensor) -> Tensor:
    """Clip, then round. Casting alone would wrap bright values around to dark ones."""
    return (images.clamp(0, 1) * 255).round().to(torch.uint8)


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
