"""Parquet files as the Hugging Face hub lays them out."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tintproof.data.imageset import ImageSet, Indices, rows_within
from tintproof.errors import InputError, reason, some

_ROWS_PER_READ = 64


def list_parquet(
    source: object, files: Sequence[Path], split: str, labeled: bool, label_column: str | None
) -> ImageSet:
    with _opened(files[0]) as first:
        schema = first.schema_arrow
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    image_column = _image_column(files[0], schema)
    label_column = _label_column(files[0], schema, features, label_column) if labeled else None

    counts, values = [], []
    for path in files:
        with _opened(path) as file:
            if not file.schema_arrow.equals(schema):
                raise InputError(f"{path} has other columns than {files[0]}. Keep one data set per folder.")
            counts.append(file.metadata.num_rows)
            if label_column:
                values += file.read([label_column]).column(0).to_pylist()
    if not sum(counts):
        raise InputError(f"{source} has no rows in its {split} split. Choose another with --split.")

    ids = [f"{split}/{row}" for row in range(sum(counts))]
    images = ImageSet.of(source, split, ids, partial(_read, files, image_column))
    return images.with_numbered_labels(values, features.get(label_column, {}).get("names"))


def holds_images(path: Path) -> bool:
    with _opened(path) as file:
        return bool(_file_columns(file.schema_arrow))


def _file_columns(schema: pa.Schema) -> list[str]:
    structs = (column for column in schema if pa.types.is_struct(column.type))
    return [column.name for column in structs if column.type.get_field_index("bytes") >= 0]


def _image_column(path: Path, schema: pa.Schema) -> str:
    candidates = _file_columns(schema)
    if len(candidates) > 1:
        candidates = [name for name in candidates if name in ("image", "img")]
    if len(candidates) != 1:
        raise InputError(
            f"{path} needs one Hugging Face image column, best named 'image'. It has {some(schema.names, 8)}."
        )
    return candidates[0]


def _label_column(path: Path, schema: pa.Schema, features: dict[str, Any], wanted: str | None) -> str | None:
    plain = [column.name for column in schema if not pa.types.is_nested(column.type)]
    for name in [wanted] if wanted else ["label", "labels"]:
        if name in plain:
            return name
    if wanted:
        raise InputError(f"{path} has no labels under '{wanted}'. Pass --label-column with one of {some(plain, 8)}.")
    candidates = [name for name in schema.names if "names" in features.get(name, ())]
    if len(candidates) > 1:
        raise InputError(f"{path} has several label columns ({some(candidates)}). Choose one with --label-column.")
    return candidates[0] if candidates else None


def _read(files: Sequence[Path], column: str, rows: Indices) -> Iterator[bytes]:
    start = 0
    for path in files:
        with _opened(path) as file:
            for group in range(file.num_row_groups):
                count = file.metadata.row_group(group).num_rows
                if len(wanted := rows_within(rows, start, count)):
                    yield from _read_group(file, group, column, wanted)
                start += count


def _read_group(file: pq.ParquetFile, group: int, column: str, rows: Indices) -> Iterator[bytes]:
    start = 0
    for chunk in file.iter_batches(_ROWS_PER_READ, [group], [column], use_threads=False):
        for image in chunk.column(0).take(rows_within(rows, start, len(chunk))).to_pylist():
            # A row without bytes fails in the decoder, which names it.
            yield (image or {}).get("bytes") or b""
        start += len(chunk)


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        # Buffered, so that a huge row group is not read into memory whole.
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is not readable parquet ({reason(error)}). Copy it again.") from error
