"""One attack's rows, each beside its image's label and clean answer."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tintproof.stats.intervals import (
    TAIL,
    Design,
    Hits,
    Indices,
    Proportion,
    Resampled,
    Score,
    Values,
    resampling_weights,
)
from tintproof.tasks import CLASSIFICATION, Answers, Task
from tintproof.tasks.base import ByClass, Mistakes

Floats = NDArray[np.float32]


class ClassEntries(NamedTuple):
    """An entry for each row and each class that it has a part in, with how right it is there, in 0..1."""

    rows: Indices
    classes: Indices
    before: Values
    after: Values
    is_changed: Hits
    is_member: Hits  # Otherwise the row has a part only by naming the class wrongly.


@dataclass(frozen=True)
class Outcomes:
    """By trial, and then by image."""

    images: Indices
    units: Indices  # Copies of an image, and images of one group, are one unit.
    trials: Indices
    labels: Answers | None
    clean: Answers
    attacked: Answers
    queries: Indices
    distances: Floats  # NaN unless the attack broke the image.
    confidences: Floats | None = None
    margins: Floats | None = None
    extras: Hits | None = None  # The rows that are there for their class alone.
    shared_draws: bool = False
    tail: float = TAIL
    task: Task = CLASSIFICATION
    # Where an image has several classes, the scores of one: its own, and its clean one.
    of_one_class: tuple[Resampled, Resampled] | None = None
    # Bootstraps are slow, and the same rows are scored again and again.
    known: dict[bytes, ByClass] = field(default_factory=dict)

    @cached_property
    def design(self) -> Design:
        return Design(self.units, self.trials if self.shared_draws else None, self.tail)

    @property
    def image_count(self) -> int:
        return len(np.unique(self.images))

    @property
    def score(self) -> Score:
        return self.of_one_class[0] if self.of_one_class else self._scored(self.attacked)

    @property
    def clean_score(self) -> Score:
        return self.of_one_class[1] if self.of_one_class else self._scored(self.clean)

    @property
    def flipped(self) -> Hits:
        """For a mask, a share of its pixels."""
        return self.task.change(self.attacked, self.clean)

    @property
    def has_one_class_each(self) -> bool:
        """Whether `classes`, `right` and `right_when_clean` are about classes that have names."""
        return not self.task.answer_shape and (self.labels is not None or not self.task.needs_gallery)

    @property
    def classes(self) -> Answers:
        """What each answer is held against: the label if it is one class, and otherwise the clean answer."""
        return self.clean if self.labels is None or self.task.answer_shape else self.labels

    @property
    def right(self) -> Hits:
        return self.task.keeps(self.attacked, self.classes)

    @property
    def right_when_clean(self) -> Hits:
        return self.task.keeps(self.clean, self.classes)

    @cached_property
    def mistakes(self) -> tuple[Mistakes, Mistakes]:
        """Clean and attacked, where an image can have several classes."""
        clean, attacked = (self.task.mistakes(each, self.clean, self.labels) for each in (self.clean, self.attacked))
        return clean, attacked

    def class_entries(self) -> ClassEntries | None:
        """None where there are no classes, as for an embedding without labels."""
        if self.has_one_class_each:
            rows = np.arange(len(self.images))
            before, after = self.right_when_clean.astype(float), self.right.astype(float)
            return ClassEntries(rows, self.classes, before, after, self.flipped, np.ones(len(rows), bool))
        if not self.task.answer_shape:
            return None
        clean, attacked = self.mistakes
        at = rows, classes = np.nonzero(clean.chances + attacked.chances)
        before, after = (
            np.where(each.chances[at] > 0, each.hits_twice[at] / each.chances[at].clip(min=1), 1.0)
            for each in self.mistakes
        )
        return ClassEntries(rows, classes, before, after, before != after, clean.expected[at] > 0)

    def take(self, rows: Indices) -> "Outcomes":
        columns: dict[str, Any] = {
            name: each[rows] for name, each in vars(self).items() if isinstance(each, np.ndarray)
        }
        return replace(self, **columns)

    def split_by(self, keys: Indices) -> Iterator[tuple[int, "Outcomes"]]:
        order = np.argsort(keys, kind="stable")
        distinct, starts = np.unique(keys[order], return_index=True)
        return zip(distinct.tolist(), map(self.take, np.split(order, starts[1:])), strict=False)

    def by_class(self) -> Iterator[tuple[int, "Outcomes"]]:
        """The rows that have each class. Where an image can have several, its score still comes from all rows."""
        if self.has_one_class_each:
            yield from self.split_by(self.classes)
        elif self.labels is not None:
            attacked, clean = self._class_scores(self.attacked), self._class_scores(self.clean)
            for column, label in enumerate(attacked.classes.tolist()):
                members = self.take(np.flatnonzero(attacked.members[:, column]))
                own, when_clean = (
                    Resampled(each.scores[:, column], members.design.images.count, self._optimism(each)[column])
                    for each in (attacked, clean)
                )
                yield label, replace(members, of_one_class=(own, when_clean))

    def without_extras(self) -> "Outcomes":
        return self if self.extras is None or not self.extras.any() else self.take(np.flatnonzero(~self.extras))

    def among(self, count: int) -> "Outcomes":
        """With intervals wide enough that `count` of them hold at once (Bonferroni)."""
        return replace(self, tail=self.tail / count)

    def _scored(self, answers: Answers) -> Score:
        if not self.task.answer_shape:
            return Proportion(self.task.keeps(answers, self.classes))
        by_class = self._class_scores(answers)
        with np.errstate(invalid="ignore"):
            means = np.nansum(by_class.scores, 1) / np.isfinite(by_class.scores).sum(1)
        optimism = self._optimism(by_class)
        return Resampled(means, self.design.images.count, float(optimism.sum()) / max(1, len(optimism)))

    def _class_scores(self, answers: Answers) -> ByClass:
        assert self.labels is not None
        parts = (answers, self.images, self.units, self.trials * self.shared_draws)
        key = hashlib.sha256(b"".join(each.tobytes() for each in parts)).digest()
        if key not in self.known:
            self.known[key] = self.task.by_class(answers, self.labels, resampling_weights(self.design))
        return self.known[key]

    def _optimism(self, by_class: ByClass) -> Values:
        """Average precision is too high on few examples. This is what each class would lose if one more were missed."""
        lost = np.nan_to_num(by_class.scores[0]) / (by_class.members.sum(0) + 1)
        return np.asarray(lost * self.task.has_thresholds)
