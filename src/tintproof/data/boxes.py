"""Boxes in pixels: COCO's JSON and Pascal VOC's XML, as the data sets themselves and labeling tools lay them out."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from posixpath import basename, dirname, join
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags
from pydantic import BaseModel, ConfigDict, PositiveFloat

from tintproof.data.decoding import is_image_name, opened
from tintproof.data.folders import list_files
from tintproof.data.imageset import Encoded, ImageSet
from tintproof.data.source import Source, are_splits, role_of
from tintproof.data.trees import Folder, Tree
from tintproof.errors import InputError, UnreadableImage, reason, some
from tintproof.tasks.detection import COLUMNS, SCORE

Size = tuple[float, float]  # Width and height.

_OVERHANG = 1.02  # A box may be drawn a little beyond the edge.
# For each EXIF orientation that swaps the sides: whether it then mirrors across, and whether down.
_TURNS = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}

_COCO_KEYS = (b'"images"', b'"annotations"', b'"categories"')
_NOT_BOXES = ("captions", "person_keypoints", "panoptic", "stuff")

_VOC_LISTS = "ImageSets/Main"


@dataclass(frozen=True)
class PixelBoxes:
    """One image's rows, as `tasks.detection` holds them but in pixels."""

    listed_size: Size | None
    rows: list[list[float]] = field(default_factory=list)

    def in_shares_of(self, size: Size) -> NDArray[np.float32]:
        return np.asarray(np.reshape(self.rows, (-1, COLUMNS)) / [*size, *size, 1, 1], np.float32)

    def fit(self, size: Size) -> bool:
        return bool((self.in_shares_of(size)[:, :SCORE] <= _OVERHANG).all())


class _Sizes(NamedTuple):
    listed: Size
    upright: Size
    orientation: int = 1  # EXIF's.

    @property
    def is_turned(self) -> bool:
        return self.orientation in _TURNS and _is_wide(self.listed) != _is_wide(self.upright)


def _with_pixel_boxes(images: ImageSet, boxes: Sequence[PixelBoxes], classes: Sequence[str]) -> ImageSet:
    """Where the two sizes differ, the boxes belong to the one that all of them fit. Resizing keeps the listed one."""
    sizes = list(map(_sizes_of, boxes, images.encoded()))
    differing = {at for at, each in enumerate(sizes) if each.upright != each.listed}
    turned = {at for at in differing if sizes[at].is_turned}
    shares = [each.in_shares_of(size.listed) for each, size in zip(boxes, sizes, strict=True)]

    for places in filter(None, (turned, differing - turned)):
        fit_listed = all(boxes[at].fit(sizes[at].listed) for at in places)
        fit_upright = all(boxes[at].fit(sizes[at].upright) for at in places)
        if not (fit_listed or fit_upright) or (places is turned and fit_listed and fit_upright):
            (listed, upright, _), name = sizes[min(places)], images.ids[min(places)]
            raise InputError(
                f"{images.source} lists {name} as {listed[0]:g}x{listed[1]:g}, but it is {upright[0]}x{upright[1]}"
                f"{' by its EXIF orientation' if places is turned else ''}, and the boxes do not show which of the "
                "two they were drawn on. Mend the listed sizes, or save the photos as they were labeled."
            )
        for at in places:
            if not fit_listed:
                shares[at] = boxes[at].in_shares_of(sizes[at].upright)
            elif places is turned:
                shares[at] = _made_upright(shares[at], sizes[at].orientation)
    return images.with_boxes(shares, classes)


def _sizes_of(boxes: PixelBoxes, encoded: Encoded) -> _Sizes:
    """A damaged file is reported when it is decoded."""
    if boxes.rows:
        with suppress(UnreadableImage), opened(encoded, "") as picture:
            # Asking a PNG for its EXIF would decode it.
            orientation = picture.getexif().get(ExifTags.Base.Orientation, 1) if "exif" in picture.info else 1
            upright = picture.size[::-1] if orientation in _TURNS else picture.size
            return _Sizes(boxes.listed_size or upright, upright, orientation)
    listed = boxes.listed_size or (1, 1)
    return _Sizes(listed, listed)


def _is_wide(size: Size) -> bool:
    return size[0] > size[1]


def _made_upright(rows: NDArray[np.float32], orientation: int) -> NDArray[np.float32]:
    rows = rows[:, [1, 0, 3, 2, 4, 5]]
    for axis, is_mirrored in enumerate(_TURNS[orientation]):
        if is_mirrored:
            rows[:, [axis, axis + 2]] = 1 - rows[:, [axis + 2, axis]]
    return rows


class _Entry(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)


class _Image(_Entry):
    id: int | str
    file_name: str
    width: PositiveFloat
    height: PositiveFloat


class _Category(_Entry):
    id: int | str
    name: str


class _Annotation(_Entry):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, float, float, float]
    iscrowd: bool | None = None


class _Coco(_Entry):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation]


def open_coco_file(path: Path) -> Source | None:
    """Its images may lie beside it, or beside the folder that it is in."""
    root = path.resolve().parent.parent
    tree, name = Folder(root), path.resolve().relative_to(root).as_posix()
    if path.suffix.lower() != ".json" or not _is_coco(tree, name):
        return None
    return Source(str(path), (), lambda split: _list_coco(tree, name, None).named(path))


def open_coco(tree: Tree) -> Source | None:
    if not (files := [name for name in _json_files(tree) if _is_coco(tree, name)]):
        return None
    splits = {_split_of(name): name for name in files}
    if len(splits) < len(files):
        raise InputError(f"{tree.source} has several COCO files, such as {files[0]}. Give the one to use as DATA.")
    if len(files) == 1 and not role_of(_split_of(files[0])):
        return Source(str(tree.source), (), lambda split: _list_coco(tree, files[0], None))
    return Source(str(tree.source), splits, lambda split: _list_coco(tree, splits[str(split)], split))


def _json_files(tree: Tree) -> Iterator[str]:
    folders = [name for name in tree.entries().folders if name.lower() == "annotations" or role_of(name)]
    for folder in ("", *folders):
        names = [name for name in tree.entries(folder).files if name.lower().endswith(".json")]
        # More than a few are sidecars, one for each image.
        yield from (join(folder, name) for name in names if len(names) < 20 and not name.startswith(_NOT_BOXES))


def _is_coco(tree: Tree, name: str) -> bool:
    content = tree.read(name)
    return all(key in content for key in _COCO_KEYS)


def _split_of(name: str) -> str:
    return dirname(name) if role_of(dirname(name)) else re.sub("^instances_", "", Path(name).stem)


def _list_coco(tree: Tree, name: str, split: str | None) -> ImageSet:
    try:
        stored = _Coco.model_validate(json.loads(tree.read(name)))
        _require_distinct_ids(tree.source / name, stored)
        stored = _without_unused_namesakes(stored)
        files = [image.file_name.replace("\\", "/") for image in stored.images]
        boxes, classes = _coco_boxes(stored), [category.name for category in stored.categories]
    except InputError:
        raise
    except (ValueError, KeyError) as error:
        raise InputError(
            f"{tree.source / name} is not valid COCO JSON ({_fault(error)}). Each image needs "
            "an id, file_name, width and height, and each annotation a bbox and a listed image_id and category_id."
        ) from error
    if not files:
        raise InputError(f"{tree.source / name} lists no images. Give a file that does.")
    return _with_pixel_boxes(list_files(tree, _coco_paths(tree, name, files), split, Counter(), "COCO"), boxes, classes)


def _fault(error: Exception) -> str:
    return f"nothing has the id {error}" if isinstance(error, KeyError) else reason(error)


def _coco_boxes(stored: _Coco) -> list[PixelBoxes]:
    boxes = {image.id: PixelBoxes((image.width, image.height)) for image in stored.images}
    numbers = {category.id: number for number, category in enumerate(stored.categories)}
    for each in stored.annotations:
        left, top, width, height = each.bbox
        corners = left, top, left + width, top + height
        boxes[each.image_id].rows.append([*corners, not each.iscrowd, numbers[each.category_id]])
    return list(boxes.values())


def _require_distinct_ids(file: Path, stored: _Coco) -> None:
    for kind, entries in (("images", stored.images), ("categories", stored.categories)):
        if repeated := [key for key, count in Counter(each.id for each in entries).items() if count > 1]:
            raise InputError(
                f"{file} has several {kind} with the id {repeated[0]}, as when files are joined, so their boxes cannot "
                "be told apart. Give each its own id."
            )


def _without_unused_namesakes(stored: _Coco) -> _Coco:
    """Roboflow adds a parent of all categories, which has no boxes and may have one's name."""
    used = {each.category_id for each in stored.annotations}
    names = {each.name for each in stored.categories if each.id in used}
    categories = [each for each in stored.categories if each.id in used or each.name not in names]
    return stored.model_copy(update={"categories": categories})


def _coco_paths(tree: Tree, name: str, files: list[str]) -> list[str]:
    split = _split_of(name)
    tops, below = (dirname(name), dirname(dirname(name))), ("", "images", "data", split, f"images/{split}")
    for paths in (files, list(map(basename, files))):
        for folder in (join(top, each) for top in tops for each in below):
            if not paths[0].startswith("/") and tree.has_file(join(folder, paths[0])):
                found = [join(folder, path) for path in paths]
                if outside := [path for path in found if ".." in path.split("/") or path.startswith("/")]:
                    raise InputError(f"{tree.source / name} lists {outside[0]}, outside its folder. Mend that path.")
                return found
    raise InputError(f"{tree.source / name} lists {files[0]}, which is neither beside it nor in images/. Put it there.")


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
    splits = _voc_splits(tree, files)
    return Source(
        str(tree.source), splits, lambda split: _list_voc(tree, splits.get(str(split), files), pictures, split)
    )


def _voc_splits(tree: Tree, files: list[str]) -> dict[str, list[str]]:
    by_stem = {PurePosixPath(file).stem: file for file in files}
    splits: dict[str, list[str]] = {}
    for name in ("train", "val", "test"):
        if tree.has_file(listing := f"{_VOC_LISTS}/{name}.txt"):
            stems = [PurePosixPath(line).name for line in tree.read(listing).decode("utf-8-sig").split()]
            splits[name] = [by_stem[stem] for stem in stems if stem in by_stem]
    if not splits and are_splits({folder for file in files for folder in file.split("/")[:-1] if role_of(folder)}):
        for file in files:
            splits.setdefault(next(filter(role_of, file.split("/")[:-1]), ""), []).append(file)
    return {name: members for name, members in splits.items() if name and members}


def _list_voc(tree: Tree, files: Sequence[str], pictures: Mapping[str, list[str]], split: str | None) -> ImageSet:
    classes: dict[str, int] = {}
    pairs = sorted((_picture_of(tree, file, pictures), file) for file in files)
    boxes = [_voc_boxes(tree, file, classes) for _, file in pairs]
    images = list_files(tree, [path for path, _ in pairs], split, Counter(), "Pascal VOC")
    return _with_pixel_boxes(images, boxes, list(classes))


def _picture_of(tree: Tree, file: str, pictures: Mapping[str, list[str]]) -> str:
    """By its name, since the one inside the file is often out of date."""
    found = pictures.get(PurePosixPath(file).stem, [])
    folders = set(file.split("/")[:-1])
    nearest = [path for path in found if len(found) == 1 or not folders.isdisjoint(path.split("/")[:-1])]
    if len(nearest) != 1:
        fault = f"could belong to any of {some(found, 3)}" if found else "has no image of the same name"
        raise InputError(f"{tree.source / file} {fault}. Give each XML file one image.")
    return nearest[0]


def _voc_boxes(tree: Tree, file: str, classes: dict[str, int]) -> PixelBoxes:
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
