"""Data sets in shards: parquet files, here or on the Hugging Face hub, and WebDataset's tar files."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from posixpath import join, split
from typing import Any

import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tintproof.data.decoding import is_image_name
from tintproof.data.imageset import SEPARATOR, Encoded, ImageSet, Indices, joined, parts_of, rows_within
from tintproof.data.source import Source, role_of, shards_by_split
from tintproof.data.tables import LABEL_TITLES, Column, Meanings, interpret, listed_labels, plain_title
from tintproof.data.trees import Archive
from tintproof.errors import InputError, reason, some
from tintproof.options import Layout
from tintproof.runtime.hub import downloading
from tintproof.runtime.output_folders import files_under

_ROWS_PER_READ = 64
_IMAGE_TITLE = re.compile("image|img|jpe?g|png|photo|bytes", re.IGNORECASE)

# Where the hub keeps its own parquet copy of a set that was uploaded in another format.
_CONVERTED = "refs/convert/parquet"

_LABEL_KEYS = ("label", "cls", "class", "category", "target")


def open_parquet(source: object, shards: Mapping[str, Sequence[Path]], layout: Layout) -> Source:
    """The files' names give the splits or, if there is only one such name, a column may."""
    if len(shards) == 1 and (layout.split_column or not role_of(next(iter(shards)))):
        ((name, files),) = shards.items()
        if splits := _read_columns(files, layout)[1].splits:
            return Source(str(source), set(splits), partial(_list_parquet, source, files, name, layout))
    return Source(str(source), shards, lambda split: _list_parquet(source, shards[str(split)], str(split), layout))


def _list_parquet(
    source: object, files: Sequence[Path], name: str, layout: Layout, only: str | None = None
) -> ImageSet:
    """With `only`, keep the rows whose column of splits says so."""
    count, meanings = _read_columns(files, layout)
    if not count:
        raise InputError(f"{source} has no rows in its {name} split. Choose another with --split.")
    schema = _schema(files[0])
    reader = partial(_read_parquet, files, _image_column(files[0], schema, layout))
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


def _read_parquet(files: Sequence[Path], column: str, rows: Indices) -> Iterator[bytes]:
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


def open_hub_data(repository: str, config: str | None, layout: Layout) -> Source:
    revision = None
    if not (files := _parquet_files(repository, revision)):
        revision = _CONVERTED
        files = _parquet_files(repository, revision)
    shards = shards_by_split(repository, _of_one_config(repository, files, config))

    def list_split(split: str | None) -> ImageSet:
        if split is None:
            raise InputError(f"{repository} has no parquet files. Download it yourself and give the folder.")
        with downloading(repository):
            paths = [
                Path(huggingface_hub.hf_hub_download(repository, str(file), repo_type="dataset", revision=revision))
                for file in shards[split]
            ]
        return _list_parquet(repository, paths, split, layout)

    return Source(repository, shards, list_split)


def _parquet_files(repository: str, revision: str | None) -> list[PurePosixPath]:
    with downloading(repository):
        if not huggingface_hub.is_offline_mode():
            names = huggingface_hub.list_repo_files(repository, repo_type="dataset", revision=revision)
        else:
            names = _cached_files(repository, revision)
    return [PurePosixPath(name) for name in sorted(names) if name.endswith(".parquet")]


def _cached_files(repository: str, revision: str | None) -> list[str]:
    """With the missing shards of any split that is only partly there, so that it is refused and not cut short."""
    folder = huggingface_hub.snapshot_download(
        repository, repo_type="dataset", revision=revision, local_files_only=True
    )
    names = set(files_under(Path(folder)))
    for shard in filter(None, [re.fullmatch(r"(.*-)(\d+)(-of-(\d+)\.parquet)", name) for name in names]):
        names.update(f"{shard[1]}{number:0{len(shard[2])}}{shard[3]}" for number in range(int(shard[4])))
    return list(names)


def _of_one_config(repository: str, files: list[PurePosixPath], wanted: str | None) -> list[PurePosixPath]:
    """A config is a folder that holds the files of each split, or a folder for each."""

    def config_of(file: PurePosixPath) -> str:
        is_split = role_of(file.parent.name) or file.stem.isdecimal()
        return (file.parent.parent if is_split else file.parent).name

    configs = sorted({*map(config_of, files)})
    if wanted not in configs and (wanted or len(configs) > 1):
        raise InputError(f"{repository} has the configs {some(configs, 8)}. Name one, as in {repository}:{configs[0]}")
    return [file for file in files if not wanted or config_of(file) == wanted]


def is_shard(archive: Archive) -> bool:
    """JSON beside images in class folders is only their metadata."""
    images = {_sample_key(path) for path in archive.members if is_image_name(path)}
    sidecars = [path for path in archive.members if path.endswith((".cls", ".json")) and _sample_key(path) in images]
    return any(path.endswith(".cls") or "/" not in path for path in sidecars)


def list_shards(source: Path, shards: Sequence[Archive], split_name: str | None, layout: Layout) -> ImageSet:
    passed_over: Counter[str] = Counter()
    samples, labels = [], []
    for shard in shards:
        paths = list(shard.walk("", passed_over))
        images = {path: _sample_key(path) for path in paths if is_image_name(path)}
        keys = Counter(images.values())
        if twice := [key for key, count in keys.items() if count > 1]:
            raise InputError(f"{shard.source} has several images for the sample '{twice[0]}'. Keep one for each.")
        passed_over += Counter({"not an image file": sum(_sample_key(path) not in keys for path in paths)})
        samples += [(shard, path) for path in images]
        labels += [
            _sample_label(shard, key, layout.label_column) if layout.labeled else None for key in images.values()
        ]
    if not samples:
        raise InputError(f"{source} holds no images. Give shards whose samples have a .jpg or .png file.")

    def read(rows: Indices) -> Iterator[Encoded]:
        return (shard.file(path) for shard, path in (samples[row] for row in rows))

    ids = [f"{shard.source.name}/{path}" for shard, path in samples]
    return ImageSet.of(source, "WebDataset", split_name, ids, read, passed_over).with_labels(labels)


def _sample_key(path: str) -> str:
    folder, name = split(path)
    return join(folder, name.partition(".")[0])


def _sample_label(shard: Archive, key: str, label_key: str | None) -> str | None:
    label = None
    try:
        if f"{key}.cls" in shard.members and not label_key:
            label = shard.read(f"{key}.cls").decode("utf-8-sig").strip()
        elif f"{key}.json" in shard.members:
            fields = json.loads(shard.read(f"{key}.json"))
            label = next((fields[name] for name in ([label_key] if label_key else _LABEL_KEYS) if name in fields), None)
    except (ValueError, TypeError) as error:
        raise InputError(f"The label of {key} in {shard.source} is damaged ({reason(error)}). Mend it.") from error
    if isinstance(label, list | dict):
        (label,) = listed_labels(shard.source, f"{key}.json", [label])
    return None if label in (None, "", -1, "-1") else str(label)
