"""Shifts that particular fields meet: pathology and underwater imaging."""

from dataclasses import dataclass

from torch import Tensor

from tintproof.attacks.base import Level
from tintproof.attacks.sweep import ScalarSweep, per_image
from tintproof.color.camera import stained
from tintproof.color.spaces import from_linear, to_linear
from tintproof.runtime.randomness import Draws

# Round figures for clear sea water, in which red fades first: loss per meter, and the water's own glow.
_ATTENUATION = (0.35, 0.07, 0.04)
_VEILING_LIGHT = (0.01, 0.15, 0.22)


@dataclass(frozen=True)
class Stain(ScalarSweep):
    """More or less hematoxylin and eosin on a slide."""

    name, label, limits, unchanged = "stain", "±{:.0%} stain", (0, 1), 0
    randomness = "per-image"

    change: tuple[float, ...] = (0.1, 0.25, 0.5)

    def at(self, level: Level, draws: Draws) -> Tensor:
        """The factors on the two stains."""
        return 1 + (2 * draws.uniform(2) - 1) * level.parameters[0]

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return stained(images, parameters)


@dataclass(frozen=True)
class Underwater(ScalarSweep):
    """Seen through clear sea water."""

    name, label, limits, unchanged = "underwater", "{:g} m", (0, 100), 0

    meters: tuple[float, ...] = (1, 2, 4, 8)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        transmitted = per_image(-parameters * parameters.new_tensor(_ATTENUATION)).exp()
        glow = per_image(parameters.new_tensor(_VEILING_LIGHT))
        return from_linear(to_linear(images) * transmitted + glow * (1 - transmitted))
