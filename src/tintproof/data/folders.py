"""Image files in class folders, or in one flat folder."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tintproof.data.decoding import IMAGE_SUFFIXES
from tintproof.data.imageset import ImageSet, Indices
from tintproof.errors import InputError, some


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def list_folder(root: Path, split: str | None = None, labeled: bool = True) -> ImageSet:
    """List `root`, or its subfolder `split`. An image's class is the first folder below that."""
    folder = root / split if split else root
    passed_over: Counter[str] = Counter()
    paths = list(_walk(folder, (), frozenset(), passed_over))
    if not paths:
        raise InputError(
            f"{folder} holds no images. Give a folder of images, a folder of class folders, or parquet files."
        )
    loose = [parts[0] for parts in paths if len(parts) == 1]
    class_names = sorted({parts[0] for parts in paths if len(parts) > 1}) if labeled else []
    if loose and class_names:
        raise InputError(
            f"{folder} has both class folders ({some(class_names, 3)}) and images outside them "
            f"({some(loose, 3)}). Move those into a class folder, or pass --no-labels."
        )
    numbers = {name: number for number, name in enumerate(class_names)}
    labels = np.array([numbers[parts[0]] for parts in paths]) if class_names else None
    names = ["/".join((split, *parts) if split else parts) for parts in paths]
    return _files(root, names, split, labels, class_names, passed_over)


def list_single_image(path: Path) -> ImageSet:
    return _files(path.parent, [path.name], None, None, [], Counter(), source=path)


def _files(
    root: Path,
    names: list[str],
    split: str | None,
    labels: Indices | None,
    class_names: list[str],
    passed_over: Counter[str],
    source: Path | None = None,
) -> ImageSet:
    def read(rows: Indices) -> Iterator[Path]:
        return (root / names[row] for row in rows)

    # Ids go into JSON and parquet, which hold only valid text; a file's name need not be.
    ids = [os.fsencode(name).decode(errors="backslashreplace") for name in names]
    rows = np.arange(len(names))
    return ImageSet(str(source or root), split, ids, labels, class_names, rows, read, dict(passed_over))


def _walk(
    folder: Path, parts: tuple[str, ...], ancestors: frozenset[Path], passed_over: Counter[str]
) -> Iterator[tuple[str, ...]]:
    if (real := folder.resolve()) in ancestors:
        passed_over["circular link"] += 1
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if is_hidden(entry.name):
            passed_over["hidden"] += 1
        elif entry.is_dir():
            yield from _walk(Path(entry), (*parts, entry.name), ancestors | {real}, passed_over)
        elif Path(entry.name).suffix.lower() in IMAGE_SUFFIXES:
            yield (*parts, entry.name)
        else:
            passed_over["not an image file"] += 1
