"""Parquet files as the Hugging Face hub lays them out."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tintproof.data.columns import LABEL_TITLES, Column, Meanings, interpret, plain_title
from tintproof.data.imageset import ImageSet, Indices, rows_within
from tintproof.data.label_sets import SEPARATOR, joined, parts_of
from tintproof.data.layout import Layout
from tintproof.data.source import Source
from tintproof.data.splits import role_of
from tintproof.data.tables import listed_labels
from tintproof.errors import InputError, reason, some

_ROWS_PER_READ = 64
_IMAGE_TITLE = re.compile("image|img|jpe?g|png|photo|bytes", re.IGNORECASE)


def open_parquet(source: object, shards: Mapping[str, Sequence[Path]], layout: Layout) -> Source:
    """The files' names give the splits or, if there is only one such name, a column may."""
    if len(shards) == 1 and (layout.split_column or not role_of(next(iter(shards)))):
        ((name, files),) = shards.items()
        if splits := _read_columns(files, layout)[1].splits:
            return Source(str(source), set(splits), partial(list_parquet, source, files, name, layout))
    return Source(str(source), shards, lambda split: list_parquet(source, shards[str(split)], str(split), layout))


def list_parquet(source: object, files: Sequence[Path], name: str, layout: Layout, only: str | None = None) -> ImageSet:
    """With `only`, keep the rows whose column of splits says so."""
    count, meanings = _read_columns(files, layout)
    if not count:
        raise InputError(f"{source} has no rows in its {name} split. Choose another with --split.")
    schema = _schema(files[0])
    reader = partial(_read, files, _image_column(files[0], schema, layout))
    form = f"parquet, labels from '{meanings.label_title}'" if meanings.labels else "parquet"
    images = ImageSet.of(source, form, only or name, [f"{name}/{row}" for row in range(count)], reader)
    rows = np.flatnonzero(np.equal(meanings.splits, only)) if only and meanings.splits else np.arange(count)
    images = images.with_groups(meanings.groups or ()).take(rows)
    if not meanings.labels:
        return images
    feature = _features(schema).get(meanings.label_title, {})
    feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)  # Of a list, its items'.
    names, labels = feature.get("names"), [meanings.labels[row] for row in rows.tolist()]
    if any(SEPARATOR in label for label in labels):
        titles = {str(number): name for number, name in enumerate(names or ())}
        return images.with_labels([joined(titles.get(part, part) for part in parts_of(label)) for label in labels])
    values = [int(label) if names and label.isdecimal() else label or None for label in labels]
    return images.with_numbered_labels(values, names)


def holds_images(path: Path) -> bool:
    return bool(_file_columns(_schema(path)))


def _schema(path: Path) -> pa.Schema:
    with _opened(path) as file:
        return file.schema_arrow


def _features(schema: pa.Schema) -> dict[str | None, Any]:
    return dict(json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {}))


def _read_columns(files: Sequence[Path], layout: Layout) -> tuple[int, Meanings]:
    """The number of rows, and what the columns beside the images say of each."""
    schema = _schema(files[0])
    cells: dict[str, list[str]] = {column.name: [] for column in schema if _may_matter(column, layout)}
    count = 0
    for path in files:
        with _opened(path) as file:
            if not file.schema_arrow.equals(schema):
                raise InputError(f"{path} has other columns than {files[0]}. Keep one data set per folder.")
            count += file.metadata.num_rows
            for title, values in file.read(list(cells)).to_pydict().items():
                cells[title] += listed_labels(path, title, values)
    declared = [title for title, feature in _features(schema).items() if title and "names" in feature]
    columns = [Column(*column) for column in cells.items()]
    return count, interpret(files[0], columns, layout, lambda row: f"row {row}", declared)


def _may_matter(column: pa.Field, layout: Layout) -> bool:
    if pa.types.is_nested(column.type):
        return layout.labeled and not layout.label_column and plain_title(column.name) in LABEL_TITLES
    return not _is_binary(column.type)


def _is_binary(kind: pa.DataType) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _file_columns(schema: pa.Schema) -> list[str]:
    """Hugging Face's `{bytes, path}`, or else bare bytes under a name that says what they are."""
    structs = [column for column in schema if pa.types.is_struct(column.type)]
    theirs = [column.name for column in structs if column.type.get_field_index("bytes") >= 0]
    return theirs or [column.name for column in schema if _is_binary(column.type) and _IMAGE_TITLE.search(column.name)]


def _image_column(path: Path, schema: pa.Schema, layout: Layout) -> str:
    found = candidates = _file_columns(schema)
    if layout.image_column or len(found) > 1:
        wanted = [layout.image_column] if layout.image_column else ["image", "img"]
        candidates = [name for name in found if name in wanted]
    if len(candidates) != 1:
        raise InputError(f"{path} has image files under {some(found) or 'no column'}. Choose one with --image-column.")
    return candidates[0]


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
            yield (image.get("bytes") if isinstance(image, dict) else image) or b""
        start += len(chunk)


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        # Buffered, so that a huge row group is not read into memory whole.
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is not readable parquet ({reason(error)}). Copy it again.") from error
