"""One attack's rows, each beside its image's label and clean answer."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tintproof.report.bootstrap import resampling_weights
from tintproof.report.statistics import TAIL, Design, Hits, Indices
from tintproof.report.task_scores import Resampled, Score, Share
from tintproof.tasks import CLASSIFICATION, Answers, Task
from tintproof.tasks.base import ByClass

Floats = NDArray[np.float32]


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
        return ~self.task.keeps(self.attacked, self.clean)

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
                    Resampled(each.scores[:, column], members.design.images.count) for each in (attacked, clean)
                )
                yield label, replace(members, of_one_class=(own, when_clean))

    def best_guess(self) -> "Outcomes":
        """Of an estimated shift's trials, the first is the estimate itself."""
        return self.take(np.flatnonzero(self.trials == 0))

    def among(self, count: int) -> "Outcomes":
        """With intervals wide enough that `count` of them hold at once (Bonferroni)."""
        return replace(self, tail=self.tail / count)

    def _scored(self, answers: Answers) -> Score:
        if not self.task.answer_shape:
            return Share(self.task.keeps(answers, self.classes))
        scores = self._class_scores(answers).scores
        with np.errstate(invalid="ignore"):
            return Resampled(np.nansum(scores, 1) / np.isfinite(scores).sum(1), self.design.images.count)

    def _class_scores(self, answers: Answers) -> ByClass:
        assert self.labels is not None
        parts = (answers, self.images, self.units, self.trials * self.shared_draws)
        key = hashlib.sha256(b"".join(each.tobytes() for each in parts)).digest()
        if key not in self.known:
            self.known[key] = self.task.by_class(answers, self.labels, resampling_weights(self.design))
        return self.known[key]
