"""The paper's data sets, CIFAR-10, Caltech-256 and Tiny ImageNet: their original layouts, and downloading them."""

import codecs
import io
import os
import pickle
from collections.abc import Callable, Iterator
from dataclasses import replace
from http.client import HTTPException
from pathlib import Path
from posixpath import basename, join
from typing import Any, NamedTuple
from urllib.error import URLError

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray
from PIL import Image
from torchvision.datasets.utils import calculate_md5

from tintproof.data.folders import list_folder, open_folders
from tintproof.data.imageset import Encoded, ImageSet, Indices, rows_within
from tintproof.data.source import Source
from tintproof.data.trees import Tree
from tintproof.errors import InputError, reason
from tintproof.options import Layout
from tintproof.runtime.files import atomic_file
from tintproof.runtime.progress import SILENT, Progress

_CIFAR_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_CIFAR_BATCHES = {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]}
_CIFAR_SHAPE = (3, 32, 32)

_CALTECH_TEST_SHARE = 0.2
# Not the user's seed: an audit under another one would be given the images that training saw.
_CALTECH_SEED = 0

_TINY_IMAGENET_LABELS = "val_annotations.txt"


class Download(NamedTuple):
    url: str
    md5: str


DOWNLOADS = {
    "cifar10": Download("https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz", "c32a1d4ab5d03f1284b67883e8d87530"),
    "caltech256": Download(
        "https://data.caltech.edu/records/nyy15-4j048/files/256_ObjectCategories.tar",
        "67b4f42ca05d46448c6bb8ecd2220f6d",
    ),
    "tiny-imagenet": Download("http://cs231n.stanford.edu/tiny-imagenet-200.zip", "90528d7ca1a48142e341f4ef8d21d0de"),
}


def fetch(name: str, progress: Progress) -> Path:
    """A file gets its final name only once its checksum is right, so one that is there needs no second check."""
    cache = Path(os.environ.get("TINTPROOF_CACHE") or Path.home() / ".cache" / "tintproof")
    download = DOWNLOADS[name]
    path = cache / download.url.rpartition("/")[2]
    if path.exists():
        return path
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f".{name}.lock"):
        if not path.exists():
            progress.note(f"Downloading {download.url} to {path}")
            with atomic_file(path) as draft:
                _save(download, draft, shows_a_bar=progress is not SILENT)
    return path


def _save(download: Download, path: Path, shows_a_bar: bool) -> None:
    remedy = "Try again, or get the file yourself and give its path."
    try:
        torch.hub.download_url_to_file(download.url, str(path), progress=shows_a_bar)
    except (URLError, HTTPException, TimeoutError, ConnectionError) as error:
        raise InputError(f"{download.url} could not be downloaded ({reason(error)}). {remedy}") from error
    if (md5 := calculate_md5(path)) != download.md5:
        raise InputError(f"{download.url} arrived with MD5 {md5}, not {download.md5}. {remedy}")


def open_cifar(tree: Tree) -> Source | None:
    files = {name.removesuffix(".bin"): name for name in tree.entries().files}

    def list_split(split: str | None) -> ImageSet:
        if missing := [name for name in _CIFAR_BATCHES[str(split)] if name not in files]:
            raise InputError(f"{tree.source} lacks {missing[0]}. Download CIFAR-10 again.")
        batches = {files[name]: _read_batch(tree, files[name])[0] for name in _CIFAR_BATCHES[str(split)]}

        def read(rows: Indices) -> Iterator[Encoded]:
            start = 0
            for name, labels in batches.items():
                if len(wanted := rows_within(rows, start, len(labels))):
                    yield from map(Image.fromarray, _read_batch(tree, name)[1][wanted].transpose(0, 2, 3, 1))
                start += len(labels)

        names = [_CIFAR_CLASSES[label] for labels in batches.values() for label in labels]
        ids = [f"{split}/{row}" for row in range(len(names))]
        return ImageSet.of(tree.source, "CIFAR-10", split, ids, read).with_labels(names, _CIFAR_CLASSES)

    splits = [split for split, names in _CIFAR_BATCHES.items() if names[0] in files]
    return Source(str(tree.source), splits, list_split) if splits else None


def _read_batch(tree: Tree, name: str) -> tuple[list[int], NDArray[np.uint8]]:
    content = tree.read(name)
    try:
        if name.endswith(".bin"):
            records = np.frombuffer(content, np.uint8).reshape(-1, 1 + np.prod(_CIFAR_SHAPE))
            labels, pixels = records[:, 0].tolist(), records[:, 1:]
        else:
            saved = _BatchReader(io.BytesIO(content), encoding="bytes").load()
            batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in saved.items()}
            labels, pixels = list(batch["labels"]), batch["data"].pixels()
        if not labels or not set(labels) <= set(range(len(_CIFAR_CLASSES))):
            raise ValueError("its labels are not 0 to 9")
        return labels, pixels.reshape(len(labels), *_CIFAR_SHAPE)
    except Exception as error:  # A damaged pickle raises whatever it trips into.
        raise InputError(f"{name} in {tree.source} is no CIFAR-10 batch ({reason(error)}). Copy it again.") from error


class _Saved:
    """Stands in for NumPy's array and dtype, so that a pickle gets to call nothing but this."""

    def __init__(self, *state: Any) -> None:
        self.state = state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state

    def pixels(self) -> NDArray[np.uint8]:
        flat = np.frombuffer(
            max((part for part in self.state if isinstance(part, bytes | bytearray)), key=len), np.uint8
        )
        if any(part is True or part == "F" for part in self.state):
            return flat.reshape(np.prod(_CIFAR_SHAPE), -1).T
        return flat


class _BatchReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _Saved
        if (module, name) == ("_codecs", "encode"):  # How protocol 2 spells bytes.
            return lambda text, encoding: codecs.latin_1_encode(text)[0]
        raise pickle.UnpicklingError(f"it names {module}.{name}, and code in a data file is never run")


def open_caltech(tree: Tree) -> Source | None:
    def list_all() -> ImageSet:
        found = list_folder(tree, None, labeled=True)
        return found.keeping([name.count("/") == 1 for name in found.ids], "in a stray folder")

    is_caltech = {"001.ak47", "257.clutter"} <= set(tree.entries().folders)
    return with_caltechs_splits(str(tree.source), list_all) if is_caltech else None


def with_caltechs_splits(name: str, list_all: Callable[[], ImageSet]) -> Source:
    """A seeded fifth of each class is for testing."""

    def list_split(split: str | None) -> ImageSet:
        images = list_all()
        if images.labels is None:
            return images
        order, in_test = images.sample_order(_CALTECH_SEED), np.zeros(len(images), bool)
        for label in np.unique(images.labels):
            members = order[images.labels[order] == label]
            in_test[members[: round(len(members) * _CALTECH_TEST_SHARE)]] = True
        chosen = images if split == "all" else images.take(np.flatnonzero(in_test == (split == "test")))
        return replace(chosen, split=split, form="Caltech-256")

    return Source(name, ("train", "test", "all"), list_split)


def open_tiny_imagenet(tree: Tree) -> Source | None:
    """The whole set, or its `val` folder alone."""

    def is_annotated(folder: str) -> bool:
        # Many scripts sort `val` into class folders, and leave the text file behind.
        return _TINY_IMAGENET_LABELS in tree.entries(folder).files and tree.entries(folder).folders == ["images"]

    def list_split(split: str | None) -> ImageSet:
        if not is_annotated(split or ""):
            return list_folder(tree, split, labeled=True)
        images = list_folder(tree, split, labeled=False)
        lines = tree.read(join(split or "", _TINY_IMAGENET_LABELS)).decode("utf-8-sig", "replace").splitlines()
        labels = {cells[0]: cells[1] for cells in map(str.split, lines) if len(cells) > 1}
        return replace(images, form="Tiny ImageNet").with_labels([labels.get(basename(name)) for name in images.ids])

    if is_annotated(""):
        return Source(str(tree.source), (), list_split)
    if "val" in tree.entries().folders and is_annotated("val"):
        return replace(open_folders(tree, Layout()), list_split=list_split)
    return None
