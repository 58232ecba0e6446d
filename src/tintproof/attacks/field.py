"""The shift that was measured between the user's images and photos from where the model will run."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy.linalg import hadamard
from torch import Tensor

from tintproof.attacks.base import Attack, Level
from tintproof.color.camera_shift import SETTINGS, shifted, unshifted
from tintproof.color.shift_estimation import ShiftEstimate
from tintproof.runtime.randomness import Draws

_DECIMALS = 4
# Training strays this far from the estimate in each setting, besides the estimate's own error.
_NEIGHBORHOOD = torch.tensor([0.15, 0.05, 0.03, 0.05, 0.08, 0.05, 0.005])


@dataclass(frozen=True)
class FieldShift(Attack):
    """The shift from your images to the field photos."""

    name, kind, randomness = "field", "measured", "estimated"

    shift: tuple[float, ...]  # One for each of SETTINGS.
    errors: tuple[tuple[float, ...], ...] = ()  # Independent ones, each of one standard deviation.
    black_level: tuple[float, ...] = (0, 0, 0)
    images: int = 1000

    @classmethod
    def of(cls, estimate: ShiftEstimate) -> Self:
        def stored(values: np.ndarray) -> tuple[float, ...]:
            return tuple((values.astype(float).round(_DECIMALS) + 0).tolist())

        errors = np.linalg.cholesky(estimate.covariance).T
        return cls(stored(estimate.settings), tuple(map(stored, errors)), stored(estimate.black_level.numpy()))

    @property
    def sample_size(self) -> int:
        return self.images

    def taken_as_exact(self) -> Self:
        return replace(self, errors=())

    def guesses(self) -> list[Level]:
        """The estimate, and eight others that have its covariance exactly, as in a Plackett-Burman design."""
        others = self.shift + hadamard(len(SETTINGS) + 1)[:, 1:] @ np.array(self.errors) if self.errors else []
        alternatives = [Level(f"alternative {number}", {}, list(each)) for number, each in enumerate(others, 1)]
        return [Level("estimate", {}, self.shift), *alternatives]

    def draw(self, draws: Draws) -> Tensor:
        errors = torch.cat([torch.tensor(self.errors).reshape(-1, len(SETTINGS)), _NEIGHBORHOOD.diag()])
        normal = torch.special.ndtri(draws.uniform(len(errors), 1).clamp(0.01, 0.99))
        settings: Tensor = torch.tensor(self.shift) + (normal * errors).sum(1)
        return settings

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return shifted(images, parameters, torch.tensor(self.black_level))

    def undo(self, images: Tensor) -> Tensor:
        return unshifted(images, images.new_tensor([self.shift]), torch.tensor(self.black_level))
