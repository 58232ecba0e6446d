"""Boxes in YOLO's text files, as Ultralytics, Darknet, CVAT, Label Studio, labelImg and Roboflow lay them out."""

import os
import re
from collections import Counter
from pathlib import Path
from posixpath import dirname, isabs, join, normpath, splitext
from typing import Any

import yaml

from tintproof.data.decoding import is_image_name
from tintproof.data.folders import find_images, list_files
from tintproof.data.imageset import ImageSet
from tintproof.data.source import Source, role_of
from tintproof.data.trees import Folder, Tree
from tintproof.errors import InputError, reason
from tintproof.tasks.detection import LARGEST_SHARE

_SUFFIXES = (".yaml", ".yml")
_SPLIT_NAMES = {"training": "train", "validation": "val", "test": "test"}
_OWN_NAMES = ("data", "dataset")  # A file that is called so describes the folder that it lies in.
_LISTS_OF_CLASSES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")


def open_yolo_file(path: Path) -> Source | None:
    return _open_yaml(Folder(path.parent), path.name) if path.suffix.lower() in _SUFFIXES else None


def open_yolo(tree: Tree) -> Source | None:
    folders, files, _ = tree.entries()
    described = [name for name in files if name.lower().endswith(_SUFFIXES)]
    described = [name for name in described if re.search(rb"(?<![^\r\n])names *:", tree.read(name))]
    # Classifiers' data has such files too, beside class folders.
    if described and _has_labels(tree):
        own = [name for name in described if Path(name).stem in _OWN_NAMES] or described
        if len(own) > 1:
            raise InputError(f"{tree.source} has several YOLO files, such as {own[0]}. Give the one to use as DATA.")
        return _open_yaml(tree, own[0])
    splits = [name for name in folders if role_of(name)]
    lists = (join(folder, name) for folder in ("", "labels", *splits) for name in _LISTS_OF_CLASSES)
    if not (names := next(filter(tree.has_file, lists), None)) or not _has_a_text_for_an_image(tree):
        return None
    classes = [name.strip() for name in tree.read(names).decode("utf-8-sig").strip().splitlines()]
    inner = tree.entries("images").folders if "images" in folders else []
    places = {name: name for name in splits} or {name: f"images/{name}" for name in inner if role_of(name)}
    whole = "images" if "images" in folders else ""
    return Source(str(tree.source), places, lambda split: _list(tree, [places.get(str(split), whole)], split, classes))


def _has_labels(tree: Tree, depth: int = 2) -> bool:
    folders = tree.entries().folders
    return "labels" in folders or bool(depth and any(_has_labels(tree.inside(each), depth - 1) for each in folders))


def _has_a_text_for_an_image(tree: Tree) -> bool:
    return any(tree.has_file(_labels_of(path)) for path in tree.walk("", Counter()) if is_image_name(path))


def _open_yaml(tree: Tree, name: str) -> Source:
    file = tree.source / name
    try:
        stored = yaml.safe_load(tree.read(name))
        names = stored["names"]
        classes = [str(names[number]) for number in range(len(names))]
    except (yaml.YAMLError, LookupError, TypeError) as error:
        raise InputError(f"{file} cannot be read ({reason(error)}). It needs `names`, from 0 up.") from error
    given = {_SPLIT_NAMES[role]: stored[key] for key in stored if (role := role_of(str(key))) and stored[key]}
    given = {split: each if isinstance(each, list) else [each] for split, each in given.items()}
    if not given:
        raise InputError(f"{file} has no train, val or test. Add the folder of each.")
    root = _root(tree, name, stored.get("path"))
    # Roboflow names a test split even where it made none.
    splits = [split for split in given if split != "test" or any(_found(root, each) for each in given[split])]

    def list_split(split: str | None) -> ImageSet:
        places = [_found(root, each) for each in given[str(split)]]
        if None in places:
            missing = given[str(split)][places.index(None)]
            raise InputError(f"{file} has {missing} under {split}, which is not in {root.source}. Mend that path.")
        images = _list(root, list(filter(None, places)), split, classes, has_keypoints="kpt_shape" in stored)
        return images.named(tree.source)

    return Source(str(tree.source), splits or given, list_split)


def _root(tree: Tree, name: str, given: Any) -> Tree:
    """The folder that `path` names. Where that is another machine's, the file's own if it can stand for it."""
    path = normpath(str(given or ".").replace("\\", "/"))
    if path == ".":
        return tree
    if isinstance(tree, Folder):
        # Ultralytics looks in the working folder, and then in its folder of data sets.
        for folder in (Path(path), tree.source / path, Path("datasets", path), tree.source.parent / "datasets" / path):
            if folder.is_dir():
                return Folder(folder)
    last = path.rpartition("/")[2]
    if last in tree.entries().folders and last not in ("images", "labels"):
        return tree.inside(last)
    if not isinstance(tree, Folder) or Path(name).stem in _OWN_NAMES or last == tree.source.resolve().name:
        return tree
    raise InputError(f"{tree.source / name} has the path {given}, which does not exist here. Mend that path.")


def _found(tree: Tree, given: Any) -> str | None:
    """A folder, a list or an image. Roboflow writes `../` before what lies beside its file."""
    path = normpath(str(given).replace("\\", "/"))
    candidates = [path, path.removeprefix("../")]
    if isabs(path) or ":" in path:  # Of the machine that wrote it. `images` alone could be any split's.
        candidates += [ending for ending in _endings(path) if ending != "images"]
    return next((each for each in candidates if _exists(tree, each)), None)


def _endings(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(1, len(parts))]


def _exists(tree: Tree, path: str) -> bool:
    if isinstance(tree, Folder):
        return os.path.exists(tree.source / path)  # noqa: PTH110  # Unlike Path's, it takes any text.
    parts = path.split("/")
    return tree.has_file(path) or all(
        part in tree.entries("/".join(parts[:at])).folders for at, part in enumerate(parts)
    )


def _list(
    tree: Tree, places: list[str], split: str | None, classes: list[str], has_keypoints: bool = False
) -> ImageSet:
    paths, passed_over = [], Counter[str]()
    for place in places:
        if tree.has_file(place):
            paths += _listed_in(tree, place)
        else:
            found, skipped = find_images(tree, place)
            paths, passed_over = paths + found, passed_over + skipped
    tree, paths = _under_one_root(tree, paths)
    images, files = list_files(tree, paths, split, passed_over, "YOLO"), list(map(_labels_of, paths))
    if not any(map(tree.has_file, files)):
        return images
    # An image without a file has no objects.
    boxes = [_boxes(tree, file, len(classes), has_keypoints) if tree.has_file(file) else [] for file in files]
    return images.with_boxes(boxes, classes)


def _under_one_root(tree: Tree, paths: list[str]) -> tuple[Tree, list[str]]:
    """Ids are relative to a folder that holds every image and its labels, so none can lead out of another folder."""
    if not any(isabs(path) or path.startswith("../") or ":" in path[:2] for path in paths):
        return tree, paths
    files = [Path(os.path.abspath(tree.source / path)) for path in paths]  # noqa: PTH100  # It keeps links' names.
    root = Path(os.path.commonpath([file.as_posix().rpartition("/images/")[0] or file.parent for file in files]))
    return Folder(root), [file.relative_to(root).as_posix() for file in files]


def _labels_of(image: str) -> str:
    return re.sub(r"^(.*/)?images/", r"\1labels/", splitext(image)[0]) + ".txt"


def _listed_in(tree: Tree, name: str) -> list[str]:
    """`./` is the list's own folder. CVAT and Darknet put `data/` before each line."""

    def found(line: str) -> str | None:
        line = line.replace("\\", "/")
        own = normpath(join(dirname(name), line))
        return next(
            filter(tree.has_file, [own] if line.startswith("./") else [normpath(line), own, *_endings(line)]), None
        )

    lines = list(filter(None, map(str.strip, tree.read(name).decode("utf-8-sig").splitlines())))
    if len(paths := list(filter(None, map(found, lines)))) < len(lines) or not lines:
        raise InputError(f"{tree.source / name} lists {len(lines):,} images, of which {len(paths):,} exist. Mend it.")
    return paths


def _boxes(tree: Tree, file: str, class_count: int, has_keypoints: bool) -> list[list[float]]:
    boxes = []
    for number, line in enumerate(tree.read(file).splitlines(), 1):
        try:
            values = list(map(float, line.decode("utf-8-sig").split()))
            boxes += [_box(values[:5] if has_keypoints else values, class_count)] if values else []
        except ValueError as error:
            raise InputError(
                f"{join(str(tree.source), file)}, line {number} is no box. Write a class below {class_count}, and "
                "then the center, width and height as shares of the image. Keypoints need kpt_shape in data.yaml."
            ) from error
    return boxes


def _box(numbers: list[float], class_count: int) -> list[float]:
    """A polygon counts as the box around it."""
    label, *values = numbers
    if label not in range(class_count) or not all(abs(value) <= LARGEST_SHARE for value in values):
        raise ValueError(numbers)
    if len(values) > 5:
        return [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]), 1, label]
    across, down, width, height = values[:4]
    return [across - width / 2, down - height / 2, across + width / 2, down + height / 2, 1, label]
