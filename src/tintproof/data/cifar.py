"""CIFAR-10 as its authors publish it, in binary records or in pickled batches."""

import codecs
import io
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tintproof.data.imageset import Encoded, ImageSet, Indices, rows_within
from tintproof.data.source import Source
from tintproof.data.trees import Tree
from tintproof.errors import InputError, reason

_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_BATCHES = {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]}
_SHAPE = (3, 32, 32)


def open_cifar(tree: Tree) -> Source | None:
    files = {name.removesuffix(".bin"): name for name in tree.entries().files}

    def list_split(split: str | None) -> ImageSet:
        if missing := [name for name in _BATCHES[str(split)] if name not in files]:
            raise InputError(f"{tree.source} lacks {missing[0]}. Download CIFAR-10 again.")
        batches = {files[name]: _read_batch(tree, files[name])[0] for name in _BATCHES[str(split)]}

        def read(rows: Indices) -> Iterator[Encoded]:
            start = 0
            for name, labels in batches.items():
                if len(wanted := rows_within(rows, start, len(labels))):
                    yield from map(Image.fromarray, _read_batch(tree, name)[1][wanted].transpose(0, 2, 3, 1))
                start += len(labels)

        names = [_CLASSES[label] for labels in batches.values() for label in labels]
        ids = [f"{split}/{row}" for row in range(len(names))]
        return ImageSet.of(tree.source, "CIFAR-10", split, ids, read).with_labels(names, _CLASSES)

    splits = [split for split, names in _BATCHES.items() if names[0] in files]
    return Source(str(tree.source), splits, list_split) if splits else None


def _read_batch(tree: Tree, name: str) -> tuple[list[int], NDArray[np.uint8]]:
    content = tree.read(name)
    try:
        if name.endswith(".bin"):
            records = np.frombuffer(content, np.uint8).reshape(-1, 1 + np.prod(_SHAPE))
            labels, pixels = records[:, 0].tolist(), records[:, 1:]
        else:
            saved = _BatchReader(io.BytesIO(content), encoding="bytes").load()
            batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in saved.items()}
            labels, pixels = list(batch["labels"]), batch["data"].pixels()
        if not labels or not set(labels) <= set(range(len(_CLASSES))):
            raise ValueError("its labels are not 0 to 9")
        return labels, pixels.reshape(len(labels), *_SHAPE)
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
            return flat.reshape(np.prod(_SHAPE), -1).T
        return flat


class _BatchReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _Saved
        if (module, name) == ("_codecs", "encode"):  # How protocol 2 spells bytes.
            return lambda text, encoding: codecs.latin_1_encode(text)[0]
        raise pickle.UnpicklingError(f"it names {module}.{name}, and code in a data file is never run")
