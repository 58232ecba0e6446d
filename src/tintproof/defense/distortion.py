"""The geometric and photometric augmentations that the paper trains with."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tintproof.color.pixels import to_float, to_uint8
from tintproof.defense.recipe import Distortion
from tintproof.runtime.randomness import Draws

_ERASING_GRID = 8


def distort(pixels: Tensor, draws: Draws, limits: Distortion) -> Tensor:
    """Each image gets its own amount of each distortion, uniform within the limits."""
    if limits == Distortion():
        return pixels

    def signed(purpose: str, limit: float) -> Tensor:
        return (2 * draws.fork(purpose).uniform().to(pixels.device) - 1) * limit

    images = to_float(pixels)
    if limits.flip_vertical:
        images = torch.where(_each(signed("flip", 1) > 0), images.flip(-2), images)
    if limits.rotation or limits.shear or limits.zoom:
        images = _warp(
            images, signed("turn", limits.rotation), signed("shear", limits.shear), signed("zoom", limits.zoom)
        )
    if limits.blur:
        images = _blur(images, signed("blur", limits.blur).clamp(min=1e-3))  # So half of them stay sharp.
    images = (images - 0.5) * _each(1 + signed("contrast", limits.contrast)) + 0.5
    images = images * _each(1 + signed("brightness", limits.brightness))
    if limits.erase:
        kept = draws.fork("erase").uniform(1, _ERASING_GRID, _ERASING_GRID) >= limits.erase
        images = images * F.interpolate(kept.to(images), images.shape[-2:])
    return to_uint8(images)


def _warp(images: Tensor, turn: Tensor, shear: Tensor, zoom: Tensor) -> Tensor:
    turn, slant, zero = turn.deg2rad(), (turn + shear).deg2rad(), torch.zeros_like(turn)
    aspect = images.shape[-2] / images.shape[-1]  # The grid runs from -1 to 1 along both sides.
    rows = turn.cos(), -slant.sin() * aspect, zero, turn.sin() / aspect, slant.cos(), zero
    matrices = torch.stack(rows, 1).view(-1, 2, 3) * (1 + zoom).view(-1, 1, 1)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _blur(images: Tensor, sigma: Tensor) -> Tensor:
    """A Gaussian over three pixels each way, which holds nearly all of one with a sigma up to 0.6."""
    side, padded = _each((-0.5 / sigma**2).exp()), F.pad(images, (1, 1, 1, 1), mode="replicate")
    across = padded[..., 1:-1] + side * (padded[..., :-2] + padded[..., 2:])
    return (across[..., 1:-1, :] + side * (across[..., :-2, :] + across[..., 2:, :])) / (1 + 2 * side) ** 2


def _each(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)
