"""rows.parquet, with one row for each prediction of a run, and reading an attack's outcomes from it."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from tintproof.duplicates import Signatures, duplicate_sets, from_bytes, with_groups
from tintproof.errors import InputError, reason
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

SCHEMA_VERSION = 1
CLEAN = "clean"

SCHEMA = pa.schema(
    {
        "attack": pa.string(),
        "trial": pa.int32(),
        "strength": pa.string(),
        "image_id": pa.string(),
        "label": pa.int32(),
        "prediction": pa.int32(),
        "confidence": pa.float32(),
        "margin": pa.float32(),
        "round": pa.int32(),
        "extra": pa.bool_(),
        "parameters": pa.list_(pa.float32()),
        "queries": pa.int32(),
        "delta_e": pa.float32(),
        "answer": pa.list_(pa.float32()),  # In place of the prediction, where an answer is more than a class.
        # Only in clean rows.
        "truth": pa.list_(pa.float32()),  # Likewise in place of the label.
        "group": pa.string(),
        "signature": pa.binary(),
        "digest": pa.int64(),
    },
    metadata={"schema_version": str(SCHEMA_VERSION)},
)
# Only these columns repeat their values. Looking for repeats among a model's scores takes longer than writing them.
_ENCODING: dict[str, Any] = {"compression": "zstd", "use_dictionary": ["attack", "strength", "image_id", "group"]}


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


def new_rows(attack: str, ids: Sequence[str], **columns: Any) -> pa.RecordBatch:
    """`columns` are those of SCHEMA. Any that is left out or None is null, and so is NaN."""
    count = len(ids)
    given: dict[str, Any] = {"attack": [attack] * count, "image_id": ids, "trial": [0] * count} | columns
    given["parameters"] = np.empty((count, 0)) if columns.get("parameters") is None else columns["parameters"]
    if np.ndim(given.get("prediction", 0)) > 1:
        given["answer"] = given.pop("prediction")
    for name in ("parameters", "answer", "truth"):
        if given.get(name) is not None:
            starts = np.cumsum([0, *(each.size for each in given[name])])
            flat = np.concatenate(given[name], axis=None).astype(np.float32)
            given[name] = pa.ListArray.from_arrays(starts, flat)
    arrays = [
        pa.nulls(count, column.type) if values is None else pa.array(values, column.type, from_pandas=True)
        for column in SCHEMA
        for values in [given.get(column.name)]
    ]
    # Copied into Arrow's own memory. Small pieces left in torch's heap would pin the large ones between them.
    return pa.record_batch(arrays, schema=SCHEMA).take(pa.array(range(count)))


def read_rows(paths: Sequence[Path], columns: list[str] | None = None, attack: str | None = None) -> pa.Table:
    """Columns that an older file lacks are null."""
    filters = None if attack is None else [("attack", "==", attack)]
    with _reading(paths):
        return pq.read_table(list(map(str, paths)), columns=columns, filters=filters, schema=SCHEMA, use_threads=False)


def write_rows(rows: pa.Table, path: Path) -> None:
    pq.write_table(rows, path, **_ENCODING)


def join_rows(parts: Sequence[Path], path: Path) -> None:
    with pq.ParquetWriter(path, SCHEMA, **_ENCODING) as joined:
        for part in parts:
            joined.write_table(read_rows([part]))


class Rows:
    """A run's rows, wherever `read` finds those of an attack. Images are numbered in the order of their ids."""

    def __init__(self, read: Callable[[str, list[str]], pa.Table], task: Task) -> None:
        self._read, self.task = read, task
        self._label, self._answer = ("truth", "answer") if task.answer_shape else ("label", "prediction")
        self._known: dict[bytes, Any] = {}
        clean = read(CLEAN, ["image_id", self._label, self._answer, "group", "signature", "digest"])
        self.clean = clean.sort_by("image_id").combine_chunks()

    @classmethod
    def in_file(cls, path: Path, task: Task) -> "Rows":
        return cls(lambda attack, columns: read_rows([path], columns, attack), task)

    @cached_property
    def image_ids(self) -> list[str]:
        return list(self.clean["image_id"].to_pylist())

    @cached_property
    def signatures(self) -> Signatures | None:
        column = self.clean["signature"]
        return None if column.null_count else from_bytes(b"".join(column.to_pylist()))

    @cached_property
    def units(self) -> Indices:
        copies = np.arange(len(self.clean)) if self.signatures is None else duplicate_sets(self.signatures)
        units = with_groups(copies, self.clean["group"].to_pylist())
        # Numbered by their content, so that a bootstrap draws the same images whatever their files are called.
        by_content = np.argsort(_integers(self.clean["digest"].fill_null(0)), kind="stable")
        _, numbers = np.unique(units[by_content], return_index=True)
        return numbers[np.unique(units, return_inverse=True)[1]]

    def outcomes(self, attack: str = CLEAN, shared_draws: bool = False, with_extras: bool = False) -> Outcomes:
        """Extra images were tried for their class's sake alone, and would bias any figure of all classes."""
        columns = ["image_id", "trial", self._answer, "confidence", "margin", "queries", "delta_e", "extra"]
        rows = self._read(attack, columns)
        rows = rows if with_extras else rows.filter(pc.invert(rows["extra"].fill_null(False)))
        images, trials = _integers(pc.index_in(rows["image_id"], self.clean["image_id"])), _integers(rows["trial"])
        outcomes = Outcomes(
            images=images,
            units=self.units[images],
            trials=trials,
            labels=None if self._labels is None else self._labels[images],
            clean=self._clean_answers[images],
            attacked=self._answers(rows[self._answer]),
            confidences=_floats(rows["confidence"]),
            margins=_floats(rows["margin"]),
            queries=_integers(rows["queries"].fill_null(0)),
            distances=_floats(rows["delta_e"]),
            extras=np.asarray(rows["extra"].fill_null(False), dtype=bool),
            shared_draws=shared_draws,
            task=self.task,
            known=self._known,
        )
        # The file's order depends on the batch size and the ranks. This one does not.
        return outcomes.take(np.lexsort((images, trials)))

    @cached_property
    def _labels(self) -> Answers | None:
        """Images differ so much in their number of boxes that each has an array of its own."""
        column = self.clean[self._label]
        if column.null_count:
            return None
        if len(self.task.answer_shape) < 2:
            return self._answers(column)
        each_image = (np.asarray(each.values).reshape(self.task.answer_shape) for each in column)
        return np.fromiter(each_image, object, len(column))

    @cached_property
    def _clean_answers(self) -> Answers:
        return self._answers(self.clean[self._answer])

    def _answers(self, column: pa.ChunkedArray) -> Answers:
        """Arrays of different lengths are filled up with -1."""
        if not self.task.answer_shape:
            return _integers(column)
        lengths = _integers(pc.list_value_length(column))
        is_given = np.arange(lengths.max()) < lengths[:, None]
        answers = np.full(is_given.shape, -1, np.float32)
        answers[is_given] = np.asarray(pc.list_flatten(column))
        return answers.reshape(len(answers), *self.task.answer_shape)


@contextmanager
def _reading(paths: Sequence[Path]) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        name = paths[0] if len(paths) == 1 else f"A file of rows in {paths[0].parent}"
        raise InputError(
            f"{name} is missing or damaged ({reason(error):.100}). Restore it, or audit again with --overwrite."
        ) from error


def _integers(column: Any) -> Indices:
    return np.asarray(column, dtype=np.int64)


def _floats(column: Any) -> Floats:
    return np.asarray(column, dtype=np.float32)
