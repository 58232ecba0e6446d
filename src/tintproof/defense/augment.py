"""Batched augmentation, with every choice keyed on the image and the epoch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tintproof.attacks import Attack, resolve_attacks
from tintproof.attacks.catalog import AttackChoice
from tintproof.attacks.target import TargetModel
from tintproof.defense.distortion import distort
from tintproof.defense.loop import Step
from tintproof.defense.recipe import Recipe
from tintproof.errors import InputError


def training_attacks(choice: AttackChoice, recipe: Recipe) -> dict[str, Attack]:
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
    picks = draws.fork("attack").integers(len(attacks))
    pixels = pixels.clone()
    for number, attack in enumerate(attacks):
        if (rows := chosen & (picks == number)).any():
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
