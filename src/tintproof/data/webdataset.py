"""WebDataset shards: tar files in which `key.jpg` has its label in `key.cls` or `key.json`."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from posixpath import join, split

from tintproof.data.archives import Archive
from tintproof.data.decoding import is_image_name
from tintproof.data.imageset import Encoded, ImageSet, Indices
from tintproof.data.layout import Layout
from tintproof.data.tables import listed_labels
from tintproof.errors import InputError, reason

_LABEL_KEYS = ("label", "cls", "class", "category", "target")


def is_shard(archive: Archive) -> bool:
    """JSON beside images in class folders is only their metadata."""
    images = {_key(path) for path in archive.members if is_image_name(path)}
    sidecars = [path for path in archive.members if path.endswith((".cls", ".json")) and _key(path) in images]
    return any(path.endswith(".cls") or "/" not in path for path in sidecars)


def list_shards(source: Path, shards: Sequence[Archive], split_name: str | None, layout: Layout) -> ImageSet:
    passed_over: Counter[str] = Counter()
    samples, labels = [], []
    for shard in shards:
        paths = list(shard.walk("", passed_over))
        images = {path: _key(path) for path in paths if is_image_name(path)}
        keys = Counter(images.values())
        if twice := [key for key, count in keys.items() if count > 1]:
            raise InputError(f"{shard.source} has several images for the sample '{twice[0]}'. Keep one for each.")
        passed_over += Counter({"not an image file": sum(_key(path) not in keys for path in paths)})
        samples += [(shard, path) for path in images]
        labels += [_label(shard, key, layout.label_column) if layout.labeled else None for key in images.values()]
    if not samples:
        raise InputError(f"{source} holds no images. Give shards whose samples have a .jpg or .png file.")

    def read(rows: Indices) -> Iterator[Encoded]:
        return (shard.file(path) for shard, path in (samples[row] for row in rows))

    ids = [f"{shard.source.name}/{path}" for shard, path in samples]
    return ImageSet.of(source, "WebDataset", split_name, ids, read, passed_over).with_labels(labels)


def _key(path: str) -> str:
    folder, name = split(path)
    return join(folder, name.partition(".")[0])


def _label(shard: Archive, key: str, label_key: str | None) -> str | None:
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
