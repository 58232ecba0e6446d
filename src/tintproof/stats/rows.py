"""rows.parquet: one row for each prediction of a run. Every statistic is computed from it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tintproof.duplicates import Signatures, duplicate_sets, from_bytes, with_groups
from tintproof.errors import InputError, reason
from tintproof.stats.intervals import Indices
from tintproof.stats.outcomes import Floats, Outcomes
from tintproof.tasks import Answers, Task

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
