"""rows.parquet: one row for each prediction of a run. Every statistic is computed from it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from tintproof.errors import InputError, reason
from tintproof.report.record import SCHEMA_VERSION
from tintproof.report.statistics import Design, Hits, Indices

CLEAN = "clean"

SCHEMA = pa.schema(
    {
        "attack": pa.string(),
        "trial": pa.int32(),
        "image_id": pa.string(),
        "label": pa.int32(),
        "prediction": pa.int32(),
        "confidence": pa.float32(),
        "parameters": pa.list_(pa.float32()),
    },
    metadata={"schema_version": str(SCHEMA_VERSION)},
)

_ROWS_PER_GROUP = 2**16


class RowWriter:
    def __init__(self, path: Path) -> None:
        self._file = pq.ParquetWriter(path, SCHEMA, compression="zstd")
        self._waiting: list[pa.RecordBatch] = []
        self._waiting_rows = 0

    def add(
        self,
        attack: str,
        trials: Indices,
        ids: Sequence[str],
        labels: Indices | None,
        predictions: Indices,
        confidences: NDArray[np.float32],
        parameters: NDArray[np.float32],
    ) -> None:
        count = len(ids)
        each_row = pa.ListArray.from_arrays(np.arange(count + 1) * (parameters.size // count), parameters.ravel())
        known = [None] * count if labels is None else labels
        columns = [[attack] * count, trials, ids, known, predictions, confidences, each_row]
        self._waiting.append(pa.record_batch(columns, schema=SCHEMA))
        self._waiting_rows += count
        if self._waiting_rows >= _ROWS_PER_GROUP:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._file.close()

    def _flush(self) -> None:
        if self._waiting:
            self._file.write_table(pa.Table.from_batches(self._waiting))
        self._waiting, self._waiting_rows = [], 0


@dataclass(frozen=True)
class Outcomes:
    """One attack's rows, by trial and then by image, each beside its image's clean prediction."""

    images: Indices
    trials: Indices
    labels: Indices | None
    clean: Indices
    attacked: Indices
    shared_draws: bool

    @property
    def design(self) -> Design:
        return Design(self.images, self.trials if self.shared_draws else None)

    @property
    def right(self) -> Hits:
        return np.equal(self.attacked, self.classes)

    @property
    def right_when_clean(self) -> Hits:
        return np.equal(self.clean, self.classes)

    @property
    def flipped(self) -> Hits:
        return np.not_equal(self.attacked, self.clean)

    @property
    def classes(self) -> Indices:
        return self.clean if self.labels is None else self.labels

    def split_by(self, keys: Indices) -> Iterator[tuple[int, "Outcomes"]]:
        order = np.argsort(keys, kind="stable")
        distinct, starts = np.unique(keys[order], return_index=True)
        for key, rows in zip(distinct, np.split(order, starts[1:]), strict=True):
            labels = None if self.labels is None else self.labels[rows]
            columns = self.images[rows], self.trials[rows], labels, self.clean[rows], self.attacked[rows]
            yield int(key), Outcomes(*columns, self.shared_draws)


class RowReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._clean = self._read(CLEAN, "image_id", "label", "prediction")

    def outcomes(self, attack: str = CLEAN, shared_draws: bool = False) -> Outcomes:
        rows = self._read(attack, "image_id", "trial", "prediction")
        images = _integers(pc.index_in(rows["image_id"], self._clean["image_id"].combine_chunks()))
        trials = _integers(rows["trial"])
        # The file's order depends on the batch size. This one does not.
        order = np.lexsort((images, trials))
        images = images[order]
        labels = None if self._clean["label"].null_count else _integers(self._clean["label"])[images]
        clean, attacked = _integers(self._clean["prediction"])[images], _integers(rows["prediction"])[order]
        return Outcomes(images, trials[order], labels, clean, attacked, shared_draws)

    def _read(self, attack: str, *columns: str) -> pa.Table:
        try:
            return pq.read_table(self._path, columns=list(columns), filters=[("attack", "==", attack)])
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{self._path} is missing or damaged ({reason(error)}). Audit again.") from error


def _integers(column: Any) -> Indices:
    return np.asarray(column, dtype=np.int64)
