"""Fitting a shield, by shifting colors at random and asking it to shift them back."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from tintproof.attacks import Attack
from tintproof.attacks.ccp import CCPVariable
from tintproof.color.pixels import affine, to_float, to_uint8
from tintproof.color.whitening import OPPONENT
from tintproof.data.batches import Prepare
from tintproof.data.pixel_cache import PixelCache
from tintproof.defense.augment import move, recolor
from tintproof.defense.loop import Objective, Step, Trainer
from tintproof.defense.recipe import Recipe
from tintproof.models.preprocessing import Preprocessing
from tintproof.models.shield import Shield, thumbnail
from tintproof.runtime.randomness import Draws

# Models mind a wrong hue far more than a wrong brightness.
_ERROR_WEIGHTS = torch.tensor([[1.0], [4.0], [4.0]])
# Gray photos exist, and a shield that never saw one would tint them.
_GRAY_SHARE = 0.02
_SWAPS = torch.eye(3)[torch.tensor(list(itertools.permutations(range(3)))[1:])]


@dataclass(frozen=True)
class AssortedShifts(Attack):
    """CCP at several scales and biases, white-balance casts and channel swaps."""

    name = "assorted"
    kind = "extreme"
    randomness = "per-image"

    def draw(self, draws: Draws) -> Tensor:
        """Return `[matrix | offset]`, `(N, 3, 4)`."""
        family, scale, bias = draws.fork("family").uniform(3, 1, 1).unbind(1)
        # The paper's two settings, then anything around them.
        scale = torch.where(family < 0.45, 2, torch.where(family < 0.55, 1, 0.8 + 1.7 * scale))
        bias = torch.where(family < 0.45, 0, torch.where(family < 0.55, 30, 45 * bias))
        remixed = draws.uniform(3, 3) * scale / 3
        cast = torch.diag_embed((0.9 * draws.fork("cast").uniform(3) - 0.5).exp())
        swapped = _SWAPS[draws.fork("swap").integers(len(_SWAPS))]
        matrix = torch.where(family < 0.78, remixed, torch.where(family < 0.88, cast, swapped))
        return torch.cat([matrix, torch.where(family < 0.78, bias / 255, 0).expand(-1, 3, 1)], 2)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return affine(images, parameters[..., :3], parameters[..., 3])


def thumbnails_for(preprocessing: Preprocessing) -> Prepare:
    """A shield only ever looks at thumbnails, so fitting one costs the same at any image size."""
    geometry = preprocessing.geometry()

    def prepare(picture: Image.Image) -> Tensor:
        return to_uint8(thumbnail(to_float(geometry(picture))))

    return prepare


def fit_shield(
    trainer: Trainer, shield: Shield, thumbnails: PixelCache, recipe: Recipe, targets: Sequence[Attack] = ()
) -> None:
    """It learns `targets` beside the assorted shifts, so that it keeps those. It needs neither labels nor the model."""
    # The paper's own attack is the largest part of those already.
    attacks = [AssortedShifts(), *(attack for attack in targets if attack != CCPVariable())]
    weighted_basis = (_ERROR_WEIGHTS * OPPONENT).to(trainer.device)

    def loss_at(step: Step) -> Tensor:
        pixels = move(step, recipe)
        shifted = to_float(recolor(pixels, step, recipe, attacks))
        wanted = to_float(pixels)
        gray = (step.draws("gray").uniform(1, 1, 1) < _GRAY_SHARE).to(trainer.device)
        shifted, wanted = (torch.where(gray, wanted.mean(1, keepdim=True), each) for each in (shifted, wanted))
        matrix, offset = shield.correction(shifted)
        # Unclipped, so that an overshoot keeps its gradient.
        error = matrix @ shifted.flatten(2) + offset[..., None] - wanted.flatten(2)
        return torch.matmul(weighted_basis, error).abs().mean()

    shield.requires_grad_(True).to(trainer.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    trainer.fit("shield", Objective(shield.train(), loss_at), thumbnails, recipe)
