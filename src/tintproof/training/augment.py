"""Batched augmentation, with every choice keyed on the image and the epoch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tintproof.attacks import Attack, resolve_attacks
from tintproof.attacks.base import TargetModel
from tintproof.attacks.catalog import AttackChoice
from tintproof.color.spaces import to_float, to_uint8
from tintproof.errors import InputError
from tintproof.runtime.randomness import Draws
from tintproof.training.loop import Step
from tintproof.training.recipe import Distortion, Recipe

_ERASING_GRID = 8


def training_attacks(choice: AttackChoice | None, recipe: Recipe) -> dict[str, Attack]:
    attacks = resolve_attacks(choice, scale=recipe.scale, bias=recipe.bias) if choice else {}
    for attack in attacks.values():
        if attack.fit_size:
            raise InputError(f"{attack.name} is fitted to a finished model. Train on mix-search instead.")
    return attacks


def describe(attacks: Sequence[Attack]) -> list[dict[str, Any]]:
    return [{"name": attack.name, **attack.settings} for attack in attacks]


def move(step: Step, recipe: Recipe) -> Tensor:
    """Mirror, shift and distort the step's uint8 pixels."""
    pixels = step.batch.pixels
    if recipe.flip:
        # Alternating shows each image both ways every two epochs, which coin tosses do not (Jordan, 2024).
        mirrored = (step.draws("flip", epoch=0).integers(2) + step.epoch) % 2 == 1
        pixels = torch.where(mirrored.to(pixels.device).view(-1, 1, 1, 1), pixels.flip(-1), pixels)
    height, width = pixels.shape[-2:]
    if reach := int(recipe.shift * min(height, width)):
        padded = F.pad(pixels, (reach,) * 4, mode="reflect")
        corners = step.draws("shift").integers(2 * reach + 1, 2).tolist()
        crops = zip(padded, corners, strict=True)
        pixels = torch.stack([image[:, top : top + height, left : left + width] for image, (top, left) in crops])
    return distort(pixels, step.draws("distortion"), recipe.distortion)


def recolor(
    pixels: Tensor,
    step: Step,
    recipe: Recipe,
    attacks: Sequence[Attack],
    model: TargetModel | None = None,
    targets: Tensor | None = None,
) -> Tensor:
    """Shift a share of the uint8 pixels, each image by one of the attacks. A search needs `model` and `targets`."""
    if not attacks:
        return pixels
    if recipe.color_draws == "fixed-copy":
        draws, chosen = step.draws("color", epoch=0), torch.from_numpy(step.copies == 1)
    else:
        draws = step.draws("color")
        chosen = draws.fork("share").uniform() < recipe.color_share
    return attacked(pixels, attacks, draws, model, targets, chosen)


def attacked(
    pixels: Tensor,
    attacks: Sequence[Attack],
    draws: Draws,
    model: TargetModel | None,
    targets: Tensor | None,
    chosen: Tensor | bool = True,
) -> Tensor:
    picks = draws.fork("attack").integers(len(attacks))
    pixels = pixels.clone()
    for number, attack in enumerate(attacks):
        if (rows := (picks == number) & chosen).any():
            goals = None if targets is None else targets[rows]
            parameters = attack.propose(pixels[rows], goals, model, draws[rows.numpy()]).parameters
            pixels[rows] = attack.render(pixels[rows], parameters)
    return pixels


def shrink(images: Tensor, elapsed: float, recipe: Recipe) -> Tensor:
    """Early steps learn coarse features, so they can run on smaller images at little over half the cost."""
    if elapsed >= recipe.small_start:
        return images
    small: Tensor = F.interpolate(images, [side * 3 // 4 + 1 for side in images.shape[-2:]], mode="bilinear")
    return small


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
