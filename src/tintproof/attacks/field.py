"""The light that was measured in photos from where the model will run, and its undoing."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from tintproof.attacks.base import Attack
from tintproof.color.curves import curved
from tintproof.color.matching import Calibration, Match
from tintproof.runtime.randomness import Draws

_MOST_IMAGES = 1000


@dataclass(frozen=True)
class FieldShift(Attack):
    """Your images under the light of the field photos."""

    name, kind, randomness = "field", "measured", "per-image"

    curves: tuple[tuple[tuple[float, ...], ...], ...]  # For each light, a tone curve for each channel.
    photos: tuple[int, ...]  # How many have that light.

    @classmethod
    def of(cls, match: Match) -> Self:
        curves = (light.simulating.double().round(decimals=5).tolist() for light in match.lights)
        return cls(tuple(tuple(map(tuple, each)) for each in curves), tuple(len(each.photos) for each in match.lights))

    @property
    def sample_size(self) -> int:
        return _MOST_IMAGES

    def draw(self, draws: Draws) -> Tensor:
        """The number of a light."""
        ends = torch.tensor(self.photos).cumsum(0)
        return torch.searchsorted(ends, draws.integers(sum(self.photos), 1), right=True).float()

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return curved(images, torch.tensor(self.curves)[parameters[:, 0].long().cpu()])


@dataclass(frozen=True)
class Calibrated(Attack):
    """Field photos, made to look like your own."""

    name, kind = "calibrated", "plausible"

    calibration: Calibration

    @property
    def settings(self) -> dict[str, Any]:
        return {}

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        calibrated: Tensor = self.calibration(images)
        return calibrated
