"""Everything that decides an audit's result, settled before it starts."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from tintproof.attacks import Attack
from tintproof.attacks.base import Level
from tintproof.attacks.catalog import Shifts
from tintproof.attacks.target import TargetModel
from tintproof.auditing.pairing import Sample
from tintproof.batch import Batch
from tintproof.data.batches import Prepare, stream_batches
from tintproof.data.imageset import Fingerprint, ImageSet, Indices
from tintproof.data.labels import model_annotations, model_labels
from tintproof.errors import InputError
from tintproof.models.classifier import Classifier
from tintproof.report.schema import MOST_PORTRAITS, FieldInfo
from tintproof.runtime.randomness import Draws
from tintproof.stats.figures import MEAN, AttackSpec, Strength
from tintproof.stats.limits import Limits
from tintproof.stats.sequential import CLEARING_LOOK, PrecisionTarget, doubling_looks, looks_for_the_mean
from tintproof.tasks import CLASSIFICATION, Answers

# Matrices differ far more than images do, so the fixed scheme learns most from many of them on few images.
_FEWEST_MATRICES = 50
_MOST_MATRICES = 200
_IMAGES_PER_MATRIX = 16

# The default suite's first look at a strength takes this many pixels, so that large images cost no more than small.
_PIXELS_AT_A_FIRST_LOOK = 500_000
# What does not decide the verdict gets these multiples of that look.
_FIRST_LOOKS_FOR_ONE_PASS, _FIRST_LOOKS_FOR_A_SEARCH = 4, 0.2
_MOST_IMAGES_FOR_A_SEARCH = 32
_MOST_ROWS = 500_000_000


@dataclass(frozen=True)
class Plan:
    """An attack's share of an audit. It takes images in the audit's random order, and may stop at any of `looks`.

    Each image is attacked once in each pass. A pass deals the images out among `trials_per_pass` trials.
    """

    attack: Attack
    looks: tuple[int, ...]
    passes: int = 1
    trials_per_pass: int = 1
    named: bool = True

    @classmethod
    def of(
        cls,
        attack: Attack,
        looks: tuple[int, ...],
        trials: int | None,
        most_matrices: int = 0,
        named: bool = True,
    ) -> "Plan":
        if levels := attack.levels():
            return cls(attack, looks, len(levels), named=named)
        if attack.randomness == "none":
            return cls(attack, looks, named=named)
        if trials is not None or attack.randomness == "per-image":
            return cls(attack, looks, trials or 1, named=named)
        if not named:
            return cls(attack, looks, 1, _MOST_MATRICES, named)
        per_pass = min(max(1, looks[0] // _IMAGES_PER_MATRIX), max(_MOST_MATRICES, most_matrices))
        return cls(attack, looks, math.ceil(_FEWEST_MATRICES / per_pass), per_pass)

    @cached_property
    def levels(self) -> list[Level]:
        return self.attack.levels()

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

    def for_scoring(self, model: TargetModel | None = None) -> AttackSpec:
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
            query_budget=attack.budget(model) if model else 0,
            passes=self.passes,
            named=self.named,
        )


def full_sample(attack: Attack, available: int) -> tuple[int]:
    if attack.fit_size and available < 2:
        raise InputError(f"{attack.name} learns on some images and is scored on others. Give at least two.")
    available -= min(attack.fit_size, available // 2)
    return (min(available, attack.sample_size or available),)


def economical_looks(attack: Attack, available: int, pixels: int) -> tuple[int, ...]:
    """Where an attack that the default suite added may stop."""
    if attack.name == MEAN:
        return looks_for_the_mean(available)
    first = doubling_looks(min(CLEARING_LOOK, _PIXELS_AT_A_FIRST_LOOK / pixels), available)[0]
    if attack.queries_model:
        last = full_sample(attack, available)[0]
        few = min(last, _MOST_IMAGES_FOR_A_SEARCH, math.ceil(first * _FIRST_LOOKS_FOR_A_SEARCH))
        return tuple(sorted({few, *doubling_looks(2 * few, last)}))
    return doubling_looks(first if attack.levels() else first * _FIRST_LOOKS_FOR_ONE_PASS, available)


def plans_for(
    attacks: Mapping[str, Attack],
    shifts: Shifts,
    limits: Limits,
    target: PrecisionTarget | None,
    model: Classifier,
    available: int,
) -> dict[str, Plan]:
    """An attack that was named has its full sample. The others get more than a first look only to decide something."""
    plans = {}
    for key, attack in attacks.items():
        if attack.fit_size and model.task is not CLASSIFICATION:
            raise InputError(
                f"{key} learns from a classifier's loss, and this is {model.task.name}. Choose other attacks."
            )
        named = attack.scope != "field" and shifts.is_named(key)
        plan = Plan.of(attack, full_sample(attack, available), shifts.trials, target.matrices if target else 0)
        plans[key] = replace(plan, named=named)
        is_set_otherwise = (target and not attack.sample_size) or (shifts.trials and attack.scope == "stress")
        if named or shifts.full_budget or is_set_otherwise or attack.scope == "field" or available <= MOST_PORTRAITS:
            continue
        looks = economical_looks(attack, available, math.prod(model.preprocessing.size))
        decides = attack.scope == "camera" or limits.shares_for(key, plans[key].for_scoring())
        plans[key] = Plan.of(attack, looks if decides else looks[:1], shifts.trials, named=False)
    if (rows := sum(plan.looks[-1] * plan.passes for plan in plans.values())) > _MOST_ROWS:
        raise InputError(f"This audit would make {rows:,} predictions, over {_MOST_ROWS:,}. Lower --trials or --limit.")
    return plans


@dataclass(frozen=True)
class AuditSpec:
    model: Classifier
    classes: list[str]
    sample: Sample
    fingerprint: Fingerprint
    plans: Mapping[str, Plan]
    limits: Limits
    target: PrecisionTarget | None
    seed: int
    settings: Mapping[str, Any]  # Other options that a resumed audit must share.
    field: FieldInfo | None = None

    @property
    def images(self) -> ImageSet:
        return self.sample.images

    @cached_property
    def order(self) -> Indices:
        """The positions of the images that are scored, in the order in which attacks take them."""
        order = self.images.sample_order(self.seed)
        return order[self.sample.is_scored[order]]

    @cached_property
    def identity(self) -> dict[str, Any]:
        return {
            "model": self.model.fingerprint(),
            "code": self.model.code_fingerprint(),
            "data": self.fingerprint.total,
            "bit_depth": self.images.bit_depth,
            "labels": sorted(self.sample.matches.items()),
            "seed": self.seed,
            **self.settings,
            "attacks": [(key, plan.settings) for key, plan in self.plans.items()],
            "samples": {key: plan.looks for key, plan in self.plans.items()},
            "limits": asdict(self.limits) if any(not plan.named for plan in self.plans.values()) else None,
        }

    def batches(self, positions: Indices, size: int, workers: int | None) -> Iterator[Batch]:
        part = self.images.take(positions)
        batches = stream_batches(part, model_labels(part, self.sample.matches), self._prepare, size, workers)
        if not part.masks:
            return batches
        masks, placed = part.masks(part.rows), self.model.preprocessing.placed
        return (
            replace(batch, labels=torch.stack([placed(next(masks), pixels.shape[1:]) for pixels in batch.pixels]))
            for batch in batches
        )

    def annotations(self, positions: Indices) -> list[Answers] | None:
        if self.images.annotations is None:
            return None
        return model_annotations(self.images.take(positions), self.sample.matches, len(self.classes))

    @cached_property
    def _prepare(self) -> Prepare:
        return self.model.preprocessing.geometry()
