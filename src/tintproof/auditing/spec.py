"""Everything that decides an audit's result, settled before it starts."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tintproof.attacks import Attack
from tintproof.attacks.base import Level
from tintproof.attacks.target import TargetModel
from tintproof.batch import Batch
from tintproof.data.batches import Prepare, stream_batches
from tintproof.data.imageset import Fingerprint, ImageSet, Indices
from tintproof.data.labels import model_annotations, model_labels
from tintproof.errors import InputError
from tintproof.models.classifier import Classifier
from tintproof.report.gate import Limits
from tintproof.report.precision import PrecisionTarget
from tintproof.report.record import FieldInfo
from tintproof.report.spec import AttackSpec, Strength
from tintproof.runtime.randomness import Draws
from tintproof.tasks import Answers

# Matrices differ far more than images do, so the fixed scheme learns most from many of them on few images.
_FEWEST_MATRICES = 50
_MOST_MATRICES = 200
_FEWEST_IMAGES_PER_MATRIX = 16

# The images that an economical attack starts with. The camera's decide the verdict, and may get more.
_SAMPLE_FOR_A_SWEEP, _SAMPLE_FOR_ONE_PASS, _SAMPLE_FOR_A_SEARCH = 200, 400, 32
_LAST_LOOK = 12_800
_FEWER_IF_LARGE = 8

# For each attack that is still running, its passes: a sweep's strengths, or the trials of any other.
Conditions = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Plan:
    """An attack's share of an audit. It takes images in the audit's random order, and may stop at any of `looks`.

    Each image is attacked once in each pass. A pass deals the images out among `trials_per_pass` trials.
    """

    attack: Attack
    looks: tuple[int, ...]
    passes: int = 1
    trials_per_pass: int = 1

    @classmethod
    def of(
        cls, attack: Attack, looks: tuple[int, ...], trials: int | None, most_matrices: int = 0, is_scarce: bool = False
    ) -> "Plan":
        """`is_scarce` says that passes are dear, as for an economical attack on large images."""
        if levels := attack.levels() or attack.guesses():
            return cls(attack, looks, len(levels))
        if attack.randomness == "none":
            return cls(attack, looks)
        if trials is not None or attack.randomness == "per-image":
            return cls(attack, looks, trials or 1)
        images_each = _FEWEST_IMAGES_PER_MATRIX // (_FEWER_IF_LARGE if is_scarce else 1)
        per_pass = min(max(1, looks[0] // images_each), max(_MOST_MATRICES, most_matrices))
        return cls(attack, looks, math.ceil(_FEWEST_MATRICES / per_pass), per_pass)

    @cached_property
    def levels(self) -> list[Level]:
        return self.attack.levels() or self.attack.guesses()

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

    def for_scoring(self, model: TargetModel) -> AttackSpec:
        attack = self.attack
        return AttackSpec(
            name=attack.name,
            description=attack.description(),
            kind=attack.kind,
            scope=attack.scope,
            settings=self.settings,
            randomness=attack.randomness,
            looks=self.looks,
            strengths=tuple(Strength(level.label, level.position) for level in attack.levels()),
            neutral=attack.neutral,
            query_budget=attack.budget(model),
        )


def full_sample(attack: Attack, available: int) -> tuple[int]:
    if attack.fit_size and available < 2:
        raise InputError(f"{attack.name} learns on some images and is scored on others. Give at least two.")
    available -= min(attack.fit_size, available // 2)
    return (min(available, attack.sample_size or available),)


def economical_looks(attack: Attack, available: int, has_limit: bool, are_large: bool = False) -> tuple[int, ...]:
    """Doubling counts for what a verdict or a gate's limit hangs on, and one small sample for the rest."""
    if attack.queries_model:
        first, last = _SAMPLE_FOR_A_SEARCH, full_sample(attack, available)[0]
    else:
        first, last = _SAMPLE_FOR_A_SWEEP if attack.levels() else _SAMPLE_FOR_ONE_PASS, min(available, _LAST_LOOK)
    first = min(last, first // _FEWER_IF_LARGE) if are_large else first
    # A look shortly before the last would save little, and cost it precision.
    looks = (*(count for step in range(16) if (count := first << step) * 1.5 <= last), last)
    return looks if attack.scope == "camera" or has_limit else looks[:1]


@dataclass(frozen=True)
class AuditSpec:
    model: Classifier
    classes: list[str]
    images: ImageSet
    fingerprint: Fingerprint
    matches: Mapping[str, int]  # From the data's class names to the model's outputs.
    plans: Mapping[str, Plan]
    limits: Limits
    target: PrecisionTarget | None
    seed: int
    settings: Mapping[str, Any]  # Other options that a resumed audit must share.
    field: FieldInfo | None = None

    @cached_property
    def order(self) -> Indices:
        return self.images.sample_order(self.seed)

    @cached_property
    def identity(self) -> dict[str, Any]:
        return {
            "model": self.model.fingerprint(),
            "code": self.model.code_fingerprint(),
            "data": self.fingerprint.total,
            "bit_depth": self.images.bit_depth,
            "labels": sorted(self.matches.items()),
            "seed": self.seed,
            **self.settings,
            "attacks": [(key, plan.settings) for key, plan in self.plans.items()],
            "samples": {key: plan.looks for key, plan in self.plans.items()},
            "limits": asdict(self.limits) if any(len(plan.looks) > 1 for plan in self.plans.values()) else None,
        }

    def batches(self, positions: Indices, size: int, workers: int | None) -> Iterator[Batch]:
        part = self.images.take(positions)
        return stream_batches(part, self._labels_of(part), self._prepare, size, workers)

    def _labels_of(self, images: ImageSet) -> Answers | None:
        if images.annotations is None:
            return model_labels(images, self.matches)
        return model_annotations(images, self.matches, len(self.classes))

    @cached_property
    def _prepare(self) -> Prepare:
        return self.model.preprocessing.geometry()
