"""Boxes in the YOLO layout: data.yaml, `images/`, and a text file for each image under `labels/`."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from posixpath import join, splitext
from typing import Any

import yaml

from tintproof.data.folders import find_images, list_files
from tintproof.data.imageset import ImageSet
from tintproof.data.source import Source
from tintproof.data.trees import Folder, Tree
from tintproof.errors import InputError, reason
from tintproof.tasks.boxes import LARGEST_SHARE

_SUFFIXES, _SPLITS = (".yaml", ".yml"), ("train", "val", "test")


def open_yolo_file(path: Path) -> Source | None:
    return _open(Folder(path.parent), path.name) if path.suffix.lower() in _SUFFIXES else None


def open_yolo(tree: Tree) -> Source | None:
    folders, files, _ = tree.entries()
    for name in files:
        if name.lower().endswith(_SUFFIXES) and re.search(rb"(?<![^\r\n])names *:", tree.read(name)):
            # Classifiers' data has such files too, beside class folders.
            return _open(tree, name) if _has_labels(tree) else None
    if {"images", "labels"} <= set(folders) and "classes.txt" in files:  # As Label Studio and labelImg write it.
        classes = tree.read("classes.txt").decode("utf-8-sig").strip().splitlines()
        return Source(str(tree.source), (), lambda split: _list(tree, ["images"], None, classes))
    return None


def _has_labels(tree: Tree, depth: int = 2) -> bool:
    folders = tree.entries().folders
    return "labels" in folders or bool(depth and any(_has_labels(tree.inside(each), depth - 1) for each in folders))


def _open(tree: Tree, name: str) -> Source:
    try:
        stored = yaml.safe_load(tree.read(name))
        names = stored["names"]
        classes = [str(names[number]) for number in range(len(names))]
    except (yaml.YAMLError, LookupError, TypeError) as error:
        raise InputError(
            f"{tree.source / name} cannot be read ({reason(error)}). It needs `names`, from 0 up."
        ) from error
    places = {split: list(_places(tree, stored.get(split), stored.get("path"))) for split in _SPLITS}
    if not (splits := {split: found for split, found in places.items() if found}):
        raise InputError(f"{tree.source / name} has no train, val or test that is beside it. Mend those paths.")
    return Source(str(tree.source), splits, lambda split: _list(tree, splits[str(split)], split, classes))


def _places(tree: Tree, given: Any, root: Any) -> Iterator[str]:
    """These files keep the paths of the machine that wrote them, so the longest ending that exists here is taken."""
    for each in given if isinstance(given, list) else filter(None, [given]):
        parts = [part for part in re.split(r"[/\\]", f"{root or ''}/{each}") if part not in ("", ".", "..")]
        endings = ("/".join(parts[start:]) for start in range(len(parts)))
        if found := next((path for path in endings if tree.has_file(path) or _has_folder(tree, path)), None):
            yield found


def _has_folder(tree: Tree, path: str) -> bool:
    parts = path.split("/")
    return all(part in tree.entries("/".join(parts[:at])).folders for at, part in enumerate(parts))


def _list(tree: Tree, places: list[str], split: str | None, classes: list[str]) -> ImageSet:
    paths, passed_over = [], Counter[str]()
    for place in places:
        if tree.has_file(place):
            paths += _listed_in(tree, place)
        else:
            found, skipped = find_images(tree, place)
            paths, passed_over = paths + found, passed_over + skipped
    images = list_files(tree, paths, split, passed_over, "YOLO")
    files = [re.sub(r"^(.*/)?images/", r"\1labels/", splitext(path)[0]) + ".txt" for path in paths]
    if not any(map(tree.has_file, files)):
        return images
    # An image without a file has no objects.
    return images.with_boxes(
        [_boxes(tree, file, len(classes)) if tree.has_file(file) else [] for file in files], classes
    )


def _listed_in(tree: Tree, name: str) -> list[str]:
    lines = list(filter(None, map(str.strip, tree.read(name).decode("utf-8-sig").splitlines())))
    if len(found := list(_places(tree, lines, None))) < len(lines) or not lines:
        raise InputError(f"{tree.source / name} lists {len(lines):,} images, of which {len(found):,} exist. Mend it.")
    return found


def _boxes(tree: Tree, file: str, class_count: int) -> list[list[float]]:
    boxes = []
    for number, line in enumerate(tree.read(file).splitlines(), 1):
        try:
            boxes += [_box(line.decode("utf-8-sig"), class_count)] if line.strip() else []
        except ValueError as error:
            raise InputError(
                f"{join(str(tree.source), file)}, line {number} is no box. Write a class below {class_count}, and "
                "then the center, width and height as shares of the image."
            ) from error
    return boxes


def _box(line: str, class_count: int) -> list[float]:
    """A polygon counts as the box around it."""
    label, *values = map(float, line.split())
    if label not in range(class_count) or not all(abs(value) <= LARGEST_SHARE for value in values):
        raise ValueError(line)
    if len(values) > 5:
        return [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]), 1, label]
    across, down, width, height = values[:4]
    return [across - width / 2, down - height / 2, across + width / 2, down + height / 2, 1, label]
