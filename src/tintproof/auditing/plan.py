"""Which images an attack gets, and in how many trials."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tintproof.attacks import Attack, Search, Sweep
from tintproof.attacks.sweep import Level
from tintproof.auditing.stopping import PrecisionTarget
from tintproof.data.imageset import ImageSet
from tintproof.errors import InputError
from tintproof.report.statistics import Indices
from tintproof.runtime.randomness import Draws

# Matrices differ far more than images do, so the fixed scheme learns most from many of them on few images.
_FEWEST_MATRICES = 50
_MOST_MATRICES = 200
_FEWEST_IMAGES_PER_MATRIX = 16


@dataclass(frozen=True)
class Plan:
    """Each of `images` images is attacked once in each pass. A pass deals them out among `trials_per_pass` trials."""

    attack: Attack
    images: int
    passes: int = 1
    trials_per_pass: int = 1

    @classmethod
    def of(cls, attack: Attack, available: int, trials: int | None, target: PrecisionTarget | None = None) -> "Plan":
        if isinstance(attack, Search) and attack.fit_size:
            if available < 2:
                raise InputError(f"{attack.name} learns on some images and is scored on others. Give at least two.")
            available -= min(attack.fit_size, available // 2)
        images = min(available, attack.sample_size or available)
        if isinstance(attack, Sweep):
            return cls(attack, images, len(attack.levels()))
        if attack.randomness == "none":
            return cls(attack, images)
        if trials is not None or attack.randomness == "per-image":
            return cls(attack, images, trials or 1)
        per_pass = min(
            max(1, images // _FEWEST_IMAGES_PER_MATRIX), max(_MOST_MATRICES, target.matrices if target else 0)
        )
        return cls(attack, images, math.ceil(_FEWEST_MATRICES / per_pass), per_pass)

    @cached_property
    def levels(self) -> list[Level]:
        return self.attack.levels() if isinstance(self.attack, Sweep) else []

    @property
    def settings(self) -> dict[str, Any]:
        """As they read back from JSON."""
        return dict(json.loads(json.dumps(self.attack.settings, default=repr)))

    def trials(self, seed: int, number: int, ids: Sequence[str]) -> Indices:
        """The trial that each image falls in during pass `number`."""
        if self.trials_per_pass == 1:
            return np.full(len(ids), number)
        dealt = Draws.keyed(seed, "deal", number, ids).integers(self.trials_per_pass)
        return (number * self.trials_per_pass + dealt).numpy()

    def fit_images(self, everything: ImageSet, count: int, seed: int) -> ImageSet:
        """Up to `count` images that this plan does not score."""
        return everything.take(everything.sample_order(seed)[self.images : self.images + count])
