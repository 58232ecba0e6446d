"""Everything that decides an audit's result, settled before it starts: the task, the images, and each attack's plan."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tintproof.attacks import Attack
from tintproof.attacks.base import Level, TargetModel
from tintproof.attacks.catalog import Shifts
from tintproof.batch import Batch
from tintproof.data.batches import signatures_in, stream_batches, without_unreadable
from tintproof.data.imageset import Fingerprint, ImageSet, Indices
from tintproof.data.labels import LabelRules, model_annotations, model_labels, with_delimited_labels
from tintproof.data.source import FOR_EVALUATION, Source, role_of
from tintproof.duplicates import among, duplicate_sets, with_groups
from tintproof.errors import InputError
from tintproof.models.classifier import Classifier
from tintproof.models.loading import load_model
from tintproof.models.transformers_models import ZeroShot
from tintproof.options import Running, Selection
from tintproof.report.schema import MOST_SINGLE_IMAGES, FieldInfo
from tintproof.report.scoring import NOTABLE_SHARE
from tintproof.runtime.devices import pick_device
from tintproof.runtime.randomness import Draws
from tintproof.runtime.ranks import Ranks
from tintproof.stats.figures import MEAN, AttackSpec, Strength
from tintproof.stats.limits import Limits
from tintproof.stats.sequential import CLEARING_SAMPLE, PrecisionTarget, doubling_sizes, sizes_for_the_mean
from tintproof.tasks import CLASSIFICATION, EMBEDDING, MULTI_LABEL, Answers

_LABELS_IN_WORDS = {"one class": "one class for each image", "sets": "several labels for an image"}

# Matrices differ far more than images do, so the fixed scheme learns most from many of them on few images.
_FEWEST_MATRICES = 50
_MOST_MATRICES = 200
_IMAGES_PER_MATRIX = 16

# The default suite's first sample for a strength takes this many pixels, so that large images cost no more than small.
_PIXELS_IN_A_FIRST_SAMPLE = 500_000
# What does not decide the verdict gets these multiples of that sample.
_FIRST_SAMPLES_FOR_ONE_PASS, _FIRST_SAMPLES_FOR_A_SEARCH = 4, 0.2
_MOST_IMAGES_FOR_A_SEARCH = 32
_MOST_ROWS = 500_000_000


class Sample(NamedTuple):
    """The images of an audit."""

    images: ImageSet
    matches: dict[str, int]  # From the data's class names to the model's outputs.
    outputs: int
    available: int  # How many it could have had, without a limit.
    is_training_split: bool
    is_scored: NDArray[np.bool_]
    related: Indices | None  # For an embedding: the same number for images that are no match for each other.


class Sampler(NamedTuple):
    selection: Selection
    rules: LabelRules
    running: Running
    ranks: Ranks

    def sample(self, model: Classifier, source: Source, most: int | None, held_out: bool) -> tuple[Classifier, Sample]:
        """With `held_out`, images that tintproof trained or chose the model on are left out, if enough remain."""
        source = source.labeled_with(model.task.label_kind)
        for split in self._splits(source) if held_out and model.training_images is not None else ():
            settled, sample = self._of_split(model, source, split, most, held_out=True)
            if len(sample.images) > MOST_SINGLE_IMAGES:
                return settled, sample
        return self._of_split(model, source, self.selection.split, most, held_out=False)

    def _of_split(
        self, model: Classifier, source: Source, split: str | None, most: int | None, held_out: bool
    ) -> tuple[Classifier, Sample]:
        model, everything = paired(model, source.images(split, FOR_EVALUATION))
        outputs = model.working_copy(pick_device(self.running.device)).count_outputs()
        # Matched on the whole set, so that a sample neither hides a wrong name nor narrows the classes.
        matches = class_matches(model, outputs, everything, self.rules)
        images = everything.sample(self.selection.limit, self.running.seed).sample(most, self.running.seed)
        beyond_the_limit = len(everything) - len(images)
        if self.selection.skip_unreadable:
            images = without_unreadable(images, self.running.workers, self.running.progress, self.ranks)
        images = self._unseen(model, images) if held_out else images
        related, is_scored = self._queries(model, images, matches)
        has_other_splits = any(role_of(name) in FOR_EVALUATION for name in source.splits)
        is_training_split = has_other_splits and role_of(images.split or "") == "training"
        available = beyond_the_limit + int(is_scored.sum())
        return model, Sample(images, matches, outputs, available, is_training_split, is_scored, related)

    def _splits(self, source: Source) -> Iterator[str | None]:
        """`harden` chooses on the validation split, and leaves the test split unseen."""
        yield self.selection.split
        if self.selection.split is None and source.split_for(["validation"]) and (test := source.split_for(["test"])):
            yield test

    def _unseen(self, model: Classifier, images: ImageSet) -> ImageSet:
        assert model.training_images is not None
        signatures = signatures_in(images, model.preprocessing.geometry(), self.running, self.ranks)
        is_seen = among(signatures, model.training_images)
        return images if is_seen.mean() <= NOTABLE_SHARE else images.keeping((~is_seen).tolist(), "seen in training")

    def _queries(
        self, model: Classifier, images: ImageSet, matches: dict[str, int]
    ) -> tuple[Indices | None, NDArray[np.bool_]]:
        """An embedding must find another image than a copy of the query. One that has no such match is not scored."""
        everything = np.ones(len(images), bool)
        if not model.task.needs_gallery or not len(images):
            return None, everything
        copies = duplicate_sets(signatures_in(images, model.preprocessing.geometry(), self.running, self.ranks))
        if (labels := model_labels(images, matches)) is None:
            return copies, everything
        related = with_groups(copies, images.groups) if images.groups else copies
        distinct = np.unique(np.column_stack([labels, related]), axis=0)
        has_a_match = np.bincount(distinct[:, 0])[labels] > 1
        if not has_a_match.any():
            raise InputError(
                f"Each class of {images.source} has only one image, once copies and groups count as one, so there "
                "is no match to find. Give more images of each class, or pass --no-labels."
            )
        return related, has_a_match


def paired(model: Classifier, images: ImageSet) -> tuple[Classifier, ImageSet]:
    """The model with its task settled, and the images with their labels as that task reads them."""
    if isinstance(model.network, ZeroShot) and model.classes is None:
        if len(images.class_names) < 2:
            raise InputError(f"{model.name} needs the names of the classes. Pass --classes, or data with labels.")
        arguments, model = model.arguments, load_model(model, classes=images.class_names)
        model.arguments = arguments
    if model.task.name in (CLASSIFICATION.name, MULTI_LABEL.name):
        images = with_delimited_labels(images, model.class_spellings())
    if model.task_source is None:
        model = _with_the_likely_task(model, images)
    called, wanted = model.task.called, model.task.label_kind
    could_be_sets = (images.label_kind, wanted) == ("one class", "sets")
    if could_be_sets and model.task_source == "your settings":
        images = images.with_label_sets()
    if images.label_kind not in (None, wanted):
        remedy = "If no other class applies, pass --task multi-label" if could_be_sets else "Give data of its kind"
        labels = _LABELS_IN_WORDS.get(str(images.label_kind), images.label_kind)
        raise InputError(
            f"{model.name} is {called}, by {model.task_source or 'its outputs'}, but "
            f"{images.source} has {labels}. {remedy}, or pass --no-labels."
        )
    return model, images


def class_matches(model: Classifier, outputs: int, images: ImageSet, rules: LabelRules) -> dict[str, int]:
    """An embedding model has no classes, so the data's own are numbered. Masks hold the model's numbers."""
    if images.masks:
        return {str(number): number for number in range(outputs)}
    if not model.task.needs_gallery:
        return rules.match(images, model.class_spellings(), outputs)
    names = rules.own_classes(images)
    numbers = {name: number for number, name in enumerate(sorted(set(names.values())))}
    return {name: numbers[meant] for name, meant in names.items()}


def labeled_batches(
    images: ImageSet, matches: Mapping[str, int], model: Classifier, size: int, workers: int | None
) -> Iterator[Batch]:
    """With each image's class or mask. Boxes and sets of labels are only needed for scoring."""
    batches = stream_batches(images, model_labels(images, matches), model.preprocessing.geometry(), size, workers)
    if not images.masks:
        return batches
    masks, placed = images.masks(images.rows), model.preprocessing.placed
    return (
        replace(batch, labels=torch.stack([placed(next(masks), pixels.shape[1:]) for pixels in batch.pixels]))
        for batch in batches
    )


def _with_the_likely_task(model: Classifier, images: ImageSet) -> Classifier:
    """A row of scores could be a classifier's, a multi-label model's or an embedding."""
    hint = model.task_hint if images.label_kind is None else None
    if hint == EMBEDDING.name:
        raise InputError(
            f"{model.name} names no classes, and has as many outputs as an embedding usually does. "
            "Say which it is, with --task embedding, --task classification or --task multi-label."
        )
    if images.label_kind != "sets" and hint != MULTI_LABEL.name:
        return model
    settled = load_model(model, task=MULTI_LABEL.name)
    settled.arguments = model.arguments
    return settled


@dataclass(frozen=True)
class Plan:
    """An attack's part of an audit. It takes images in the audit's order, and may stop at any of `sample_sizes`.

    Each image is attacked once in each pass. A pass deals the images out among `trials_per_pass` trials.
    """

    attack: Attack
    sample_sizes: tuple[int, ...]
    passes: int = 1
    trials_per_pass: int = 1
    named: bool = True

    @classmethod
    def of(
        cls,
        attack: Attack,
        sample_sizes: tuple[int, ...],
        trials: int | None,
        most_matrices: int = 0,
        named: bool = True,
    ) -> "Plan":
        if levels := attack.levels():
            return cls(attack, sample_sizes, len(levels), named=named)
        if attack.randomness == "none":
            return cls(attack, sample_sizes, named=named)
        if trials is not None or attack.randomness == "per-image":
            return cls(attack, sample_sizes, trials or 1, named=named)
        if not named:
            return cls(attack, sample_sizes, 1, _MOST_MATRICES, named)
        per_pass = min(max(1, sample_sizes[0] // _IMAGES_PER_MATRIX), max(_MOST_MATRICES, most_matrices))
        return cls(attack, sample_sizes, math.ceil(_FEWEST_MATRICES / per_pass), per_pass)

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
            sample_sizes=self.sample_sizes,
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


def economical_sizes(attack: Attack, available: int, pixels: int) -> tuple[int, ...]:
    """Where an attack that the default suite added may stop."""
    if attack.name == MEAN:
        return sizes_for_the_mean(available)
    first = doubling_sizes(min(CLEARING_SAMPLE, _PIXELS_IN_A_FIRST_SAMPLE / pixels), available)[0]
    if attack.queries_model:
        last = full_sample(attack, available)[0]
        few = min(last, _MOST_IMAGES_FOR_A_SEARCH, math.ceil(first * _FIRST_SAMPLES_FOR_A_SEARCH))
        return tuple(sorted({few, *doubling_sizes(2 * few, last)}))
    return doubling_sizes(first if attack.levels() else first * _FIRST_SAMPLES_FOR_ONE_PASS, available)


def plans_for(
    attacks: Mapping[str, Attack],
    shifts: Shifts,
    limits: Limits,
    target: PrecisionTarget | None,
    model: Classifier,
    available: int,
) -> dict[str, Plan]:
    """An attack that was named has its full sample. The others go beyond a first one only to decide something."""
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
        if (
            named
            or shifts.full_budget
            or is_set_otherwise
            or attack.scope == "field"
            or available <= MOST_SINGLE_IMAGES
        ):
            continue
        sample_sizes = economical_sizes(attack, available, math.prod(model.preprocessing.size))
        decides = attack.scope == "camera" or limits.shares_for(key, plans[key].for_scoring())
        plans[key] = Plan.of(attack, sample_sizes if decides else sample_sizes[:1], shifts.trials, named=False)
    if (rows := sum(plan.sample_sizes[-1] * plan.passes for plan in plans.values())) > _MOST_ROWS:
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
            "samples": {key: plan.sample_sizes for key, plan in self.plans.items()},
            "limits": asdict(self.limits) if any(not plan.named for plan in self.plans.values()) else None,
        }

    def batches(self, positions: Indices, size: int, workers: int | None) -> Iterator[Batch]:
        return labeled_batches(self.images.take(positions), self.sample.matches, self.model, size, workers)

    def annotations(self, positions: Indices) -> list[Answers] | None:
        if self.images.annotations is None:
            return None
        return model_annotations(self.images.take(positions), self.sample.matches, len(self.classes))
