"""Boxes in Pascal VOC's XML, as the data set itself, labelImg, CVAT and Roboflow lay it out."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from xml.etree import ElementTree

from tintproof.data.decoding import is_image_name
from tintproof.data.folders import list_files
from tintproof.data.imageset import ImageSet
from tintproof.data.pixel_boxes import PixelBoxes, with_pixel_boxes
from tintproof.data.source import Source
from tintproof.data.splits import are_splits, role_of
from tintproof.data.trees import Tree
from tintproof.errors import InputError, reason, some

_LISTS = "ImageSets/Main"


def open_voc(tree: Tree) -> Source | None:
    folders = tree.entries().folders
    places = [
        "",
        *(name for name in folders if "annot" in name.lower() or name.lower() in ("labels", "xml") or role_of(name)),
    ]
    inner = [
        f"{top}/{name}"
        for top in places[1:]
        for name in tree.entries(top).folders
        if "annot" in name.lower() or role_of(name)
    ]
    found = (f"{place}/{name}".lstrip("/") for place in places + inner for name in tree.entries(place).files)
    files = [path for path in found if path.lower().endswith(".xml")]
    if not files or b"<annotation>" not in tree.read(files[0]).replace(b' verified="yes"', b""):
        return None

    pictures = defaultdict(list)
    for path in filter(is_image_name, tree.walk("", Counter())):
        if not path.startswith("Segmentation"):
            pictures[PurePosixPath(path).stem].append(path)
    splits = _splits(tree, files)
    return Source(str(tree.source), splits, lambda split: _list(tree, splits.get(str(split), files), pictures, split))


def _splits(tree: Tree, files: list[str]) -> dict[str, list[str]]:
    by_stem = {PurePosixPath(file).stem: file for file in files}
    splits: dict[str, list[str]] = {}
    for name in ("train", "val", "test"):
        if tree.has_file(listing := f"{_LISTS}/{name}.txt"):
            stems = [PurePosixPath(line).name for line in tree.read(listing).decode("utf-8-sig").split()]
            splits[name] = [by_stem[stem] for stem in stems if stem in by_stem]
    if not splits and are_splits({folder for file in files for folder in file.split("/")[:-1] if role_of(folder)}):
        for file in files:
            splits.setdefault(next(filter(role_of, file.split("/")[:-1]), ""), []).append(file)
    return {name: members for name, members in splits.items() if name and members}


def _list(tree: Tree, files: Sequence[str], pictures: Mapping[str, list[str]], split: str | None) -> ImageSet:
    classes: dict[str, int] = {}
    pairs = sorted((_picture_of(tree, file, pictures), file) for file in files)
    boxes = [_boxes(tree, file, classes) for _, file in pairs]
    images = list_files(tree, [path for path, _ in pairs], split, Counter(), "Pascal VOC")
    return with_pixel_boxes(images, boxes, list(classes))


def _picture_of(tree: Tree, file: str, pictures: Mapping[str, list[str]]) -> str:
    """By its name, since the one inside the file is often out of date."""
    found = pictures.get(PurePosixPath(file).stem, [])
    folders = set(file.split("/")[:-1])
    nearest = [path for path in found if len(found) == 1 or not folders.isdisjoint(path.split("/")[:-1])]
    if len(nearest) != 1:
        fault = f"could belong to any of {some(found, 3)}" if found else "has no image of the same name"
        raise InputError(f"{tree.source / file} {fault}. Give each XML file one image.")
    return nearest[0]


def _boxes(tree: Tree, file: str, classes: dict[str, int]) -> PixelBoxes:
    """Corners count from 1. A `difficult` object is neither expected nor a mistake to find, as a crowd in COCO."""
    try:
        root, rows = ElementTree.fromstring(tree.read(file)), []
        for each in root.findall("object"):
            left, top, right, bottom = (
                float(each.findtext(f"bndbox/{side}", "")) for side in ("xmin", "ymin", "xmax", "ymax")
            )
            is_expected = each.findtext("difficult", "").strip().lower() not in ("1", "true")
            number = classes.setdefault(each.findtext("name", "").strip(), len(classes))
            rows.append([max(0, left - 1), max(0, top - 1), right, bottom, is_expected, number])
        width, height = (float(root.findtext(f"size/{side}") or 0) for side in ("width", "height"))
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError(
            f"{tree.source / file} is not Pascal VOC XML ({reason(error)}). Each object needs a name and a bndbox."
        ) from error
    return PixelBoxes((width, height) if width and height else None, rows)
