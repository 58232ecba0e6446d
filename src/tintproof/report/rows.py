"""rows.parquet: one row for each prediction of a run. Every statistic is computed from it."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from tintproof.duplicates import Signatures, duplicate_sets, from_bytes, linked_sets
from tintproof.errors import InputError, reason
from tintproof.report.record import SCHEMA_VERSION
from tintproof.report.statistics import TAIL, Design, Hits, Indices
from tintproof.task import CLASSIFICATION, NO_ANSWER, Task

Floats = NDArray[np.float32]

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
        "parameters": pa.list_(pa.float32()),
        "queries": pa.int32(),
        "delta_e": pa.float32(),
        # Only in clean rows.
        "group": pa.string(),
        "signature": pa.binary(),
        "digest": pa.int64(),
    },
    metadata={"schema_version": str(SCHEMA_VERSION)},
)


def title_of(output: int, titles: Sequence[str]) -> str:
    return "no answer" if output == NO_ANSWER else titles[output]


def new_rows(attack: str, ids: Sequence[str], parameters: Floats | None = None, **columns: Any) -> pa.RecordBatch:
    """`columns` are those of SCHEMA. Any that is left out or None is null, and so is NaN."""
    count = len(ids)
    flat = np.empty(0, np.float32) if parameters is None else parameters.ravel()
    given = {"attack": [attack] * count, "image_id": ids, "trial": [0] * count} | columns
    given["parameters"] = pa.ListArray.from_arrays(np.arange(count + 1) * (flat.size // count), flat)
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
    pq.write_table(rows, path, compression="zstd")


def join_rows(parts: Sequence[Path], path: Path) -> None:
    with pq.ParquetWriter(path, SCHEMA, compression="zstd") as joined:
        for part in parts:
            joined.write_table(read_rows([part]))


@dataclass(frozen=True)
class Outcomes:
    """One attack's rows, by trial and then by image, each beside its image's clean prediction."""

    images: Indices
    units: Indices  # Copies of an image, and images of one group, are one unit.
    trials: Indices
    labels: Indices | None
    clean: Indices
    attacked: Indices
    queries: Indices
    distances: Floats  # NaN unless the attack broke the image.
    shared_draws: bool = False
    tail: float = TAIL
    task: Task = CLASSIFICATION

    @cached_property
    def design(self) -> Design:
        return Design(self.units, self.trials if self.shared_draws else None, self.tail)

    @property
    def image_count(self) -> int:
        return len(np.unique(self.images))

    @property
    def right(self) -> Hits:
        return self.task.score(self.attacked, self.classes)

    @property
    def right_when_clean(self) -> Hits:
        return self.task.score(self.clean, self.classes)

    @property
    def flipped(self) -> Hits:
        return ~self.task.score(self.attacked, self.clean)

    @property
    def classes(self) -> Indices:
        return self.clean if self.labels is None else self.labels

    def take(self, rows: Indices) -> "Outcomes":
        columns: dict[str, Any] = {
            name: each[rows] for name, each in vars(self).items() if isinstance(each, np.ndarray)
        }
        return replace(self, **columns)

    def split_by(self, keys: Indices) -> Iterator[tuple[int, "Outcomes"]]:
        order = np.argsort(keys, kind="stable")
        distinct, starts = np.unique(keys[order], return_index=True)
        return zip(distinct.tolist(), map(self.take, np.split(order, starts[1:])), strict=False)

    def best_guess(self) -> "Outcomes":
        """Of an estimated shift's trials, the first is the estimate itself."""
        return self.take(np.flatnonzero(self.trials == 0))

    def among(self, count: int) -> "Outcomes":
        """With intervals wide enough that `count` of them hold at once (Bonferroni)."""
        return replace(self, tail=self.tail / count)


class RowReader:
    """Images are numbered in the order of their ids."""

    def __init__(self, paths: Sequence[Path], task: Task, only: Collection[str] | None = None) -> None:
        self._paths, self._task = paths, task
        clean = read_rows(paths, ["image_id", "label", "prediction", "group", "signature", "digest"], CLEAN)
        if only is not None:
            clean = clean.filter(pc.is_in(clean["image_id"], pa.array(only, pa.string())))
        self.clean = clean.sort_by("image_id").combine_chunks()

    @cached_property
    def image_ids(self) -> list[str]:
        return list(self.clean["image_id"].to_pylist())

    @cached_property
    def signatures(self) -> Signatures | None:
        column = self.clean["signature"]
        return None if column.null_count else from_bytes(b"".join(column.to_pylist()))

    @cached_property
    def units(self) -> Indices:
        images = np.arange(len(self.clean))
        copies = images if self.signatures is None else duplicate_sets(self.signatures)
        groups = _integers(pc.dictionary_encode(self.clean["group"]).combine_chunks().indices.fill_null(-1))
        # Each image is linked to its set of copies and to its group, which are numbered after the images.
        links = np.hstack(
            [[images, len(images) + copies], np.stack([images, 2 * len(images) + groups])[:, groups >= 0]]
        )
        return linked_sets(links, 3 * len(images))[: len(images)]

    def outcomes(self, attack: str = CLEAN, shared_draws: bool = False) -> Outcomes:
        rows = read_rows(self._paths, ["image_id", "trial", "prediction", "queries", "delta_e"], attack)
        places = pc.index_in(rows["image_id"], self.clean["image_id"])
        rows, images = rows.filter(places.is_valid()), _integers(places.drop_null())
        trials = _integers(rows["trial"])
        outcomes = Outcomes(
            images=images,
            units=self.units[images],
            trials=trials,
            labels=None if self.clean["label"].null_count else _integers(self.clean["label"])[images],
            clean=_integers(self.clean["prediction"])[images],
            attacked=_integers(rows["prediction"]),
            queries=_integers(rows["queries"].fill_null(0)),
            distances=np.asarray(rows["delta_e"], dtype=np.float32),
            shared_draws=shared_draws,
            task=self._task,
        )
        # The file's order depends on the batch size and the ranks. This one does not.
        return outcomes.take(np.lexsort((images, trials)))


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
