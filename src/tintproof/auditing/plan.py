"""How many trials an attack gets, and which images each one sees."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tintproof.attacks import Attack
from tintproof.report.statistics import Indices
from tintproof.runtime.randomness import Draws

# Matrices differ far more than images do, so the fixed scheme learns most from many of them on few images.
_FEWEST_MATRICES = 50
_MOST_MATRICES = 200
_FEWEST_IMAGES_PER_MATRIX = 16


@dataclass(frozen=True)
class Plan:
    """Every image is attacked once in each pass. A pass deals its images out among `trials_per_pass` trials."""

    attack: Attack
    passes: int = 1
    trials_per_pass: int = 1

    @classmethod
    def of(cls, attack: Attack, images: int, trials: int | None) -> "Plan":
        if attack.randomness == "none":
            return cls(attack)
        if trials is not None or attack.randomness == "per-image":
            return cls(attack, trials or 1)
        per_pass = min(max(1, images // _FEWEST_IMAGES_PER_MATRIX), _MOST_MATRICES)
        return cls(attack, math.ceil(_FEWEST_MATRICES / per_pass), per_pass)

    def trials(self, seed: int, number: int, ids: Sequence[str]) -> Indices:
        """The trial that each image falls in during pass `number`."""
        dealt = Draws.keyed(seed, "deal", number, ids).integers(self.trials_per_pass)
        return (number * self.trials_per_pass + dealt).numpy()
