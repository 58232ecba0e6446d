"""rows.parquet: one row for each prediction of a run. Every statistic is computed from it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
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

Floats = NDArray[np.float32]

CLEAN = "clean"
NO_ANSWER = -1  # The prediction where the model's outputs were NaN.

SCHEMA = pa.schema(
    {
        "attack": pa.string(),
        "trial": pa.int32(),
        "image_id": pa.string(),
        "label": pa.int32(),
        "prediction": pa.int32(),
        "confidence": pa.float32(),
        "parameters": pa.list_(pa.float32()),
        "queries": pa.int32(),
        "delta_e": pa.float32(),
    },
    metadata={"schema_version": str(SCHEMA_VERSION)},
)


def title_of(output: int, titles: Sequence[str]) -> str:
    return "no answer" if output == NO_ANSWER else titles[output]


class Rows:
    """Rows that wait to be written."""

    def __init__(self) -> None:
        self._batches: list[pa.RecordBatch] = []

    def add(
        self,
        attack: str,
        ids: Sequence[str],
        labels: Indices | None,
        predictions: Indices,
        confidences: Floats,
        trials: Indices | None = None,
        parameters: Floats | None = None,
        queries: Indices | None = None,
        distances: Floats | None = None,
    ) -> None:
        count = len(ids)
        flat = np.empty(0, np.float32) if parameters is None else parameters.ravel()
        columns = {
            "attack": [attack] * count,
            "trial": [0] * count if trials is None else trials,
            "image_id": ids,
            "label": labels,
            "prediction": predictions,
            "confidence": confidences,
            "parameters": pa.ListArray.from_arrays(np.arange(count + 1) * (flat.size // count), flat),
            "queries": queries,
            "delta_e": None if distances is None else pa.array(distances, mask=np.isnan(distances)),
        }
        filled = [[None] * count if values is None else values for values in columns.values()]
        # Copied into Arrow's own memory. Small pieces left in torch's heap would pin the large ones between them.
        self._batches.append(pa.record_batch(filled, schema=SCHEMA).take(pa.array(range(count))))

    def table(self) -> pa.Table:
        return pa.Table.from_batches(self._batches, SCHEMA)


def write_rows(rows: pa.Table, path: Path) -> None:
    pq.write_table(rows, path, compression="zstd")


def join_rows(parts: Sequence[Path], path: Path) -> None:
    with pq.ParquetWriter(path, SCHEMA, compression="zstd") as joined:
        for part in parts:
            with _reading(part), pq.ParquetFile(part) as file:
                rows = file.read(use_threads=False)
            joined.write_table(rows.cast(SCHEMA))


@dataclass(frozen=True)
class Outcomes:
    """One attack's rows, by trial and then by image, each beside its image's clean prediction."""

    images: Indices
    trials: Indices
    labels: Indices | None
    clean: Indices
    attacked: Indices
    queries: Indices
    distances: Floats  # NaN unless the attack broke the image.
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

    def take(self, rows: Indices) -> "Outcomes":
        columns: dict[str, Any] = {
            name: each[rows] for name, each in vars(self).items() if isinstance(each, np.ndarray)
        }
        return replace(self, **columns)

    def split_by(self, keys: Indices) -> Iterator[tuple[int, "Outcomes"]]:
        order = np.argsort(keys, kind="stable")
        distinct, starts = np.unique(keys[order], return_index=True)
        return zip(distinct.tolist(), map(self.take, np.split(order, starts[1:])), strict=True)


class RowReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._clean = self._read(CLEAN, "image_id", "label", "prediction").sort_by("image_id").combine_chunks()

    def image_ids(self, images: Indices) -> list[str]:
        return list(self._clean["image_id"].take(images).to_pylist())

    def outcomes(self, attack: str = CLEAN, shared_draws: bool = False) -> Outcomes:
        rows = self._read(attack, "image_id", "trial", "prediction", "queries", "delta_e")
        images, trials = _integers(pc.index_in(rows["image_id"], self._clean["image_id"])), _integers(rows["trial"])
        outcomes = Outcomes(
            images=images,
            trials=trials,
            labels=None if self._clean["label"].null_count else _integers(self._clean["label"])[images],
            clean=_integers(self._clean["prediction"])[images],
            attacked=_integers(rows["prediction"]),
            queries=_integers(rows["queries"].fill_null(0)),
            distances=np.asarray(rows["delta_e"], dtype=np.float32),
            shared_draws=shared_draws,
        )
        # The file's order depends on the batch size and the ranks. This one does not.
        return outcomes.take(np.lexsort((images, trials)))

    def _read(self, attack: str, *columns: str) -> pa.Table:
        with _reading(self._path):
            return pq.read_table(self._path, columns=list(columns), filters=[("attack", "==", attack)])


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is missing or damaged ({reason(error)}). Audit again.") from error


def _integers(column: Any) -> Indices:
    return np.asarray(column, dtype=np.int64)
