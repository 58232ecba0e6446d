"""Boxes in COCO's JSON, as the data set itself, Roboflow, CVAT and FiftyOne lay it out."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from posixpath import basename, dirname, join

from pydantic import BaseModel, ConfigDict, PositiveFloat

from tintproof.data.folders import list_files
from tintproof.data.imageset import ImageSet
from tintproof.data.pixel_boxes import PixelBoxes, with_pixel_boxes
from tintproof.data.source import Source
from tintproof.data.splits import role_of
from tintproof.data.trees import Folder, Tree
from tintproof.errors import InputError, reason

_KEYS = (b'"images"', b'"annotations"', b'"categories"')
_NOT_BOXES = ("captions", "person_keypoints", "panoptic", "stuff")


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
    return Source(str(path), (), lambda split: _list(tree, name, None).named(path))


def open_coco(tree: Tree) -> Source | None:
    if not (files := [name for name in _json_files(tree) if _is_coco(tree, name)]):
        return None
    splits = {_split_of(name): name for name in files}
    if len(splits) < len(files):
        raise InputError(f"{tree.source} has several COCO files, such as {files[0]}. Give the one to use as DATA.")
    if len(files) == 1 and not role_of(_split_of(files[0])):
        return Source(str(tree.source), (), lambda split: _list(tree, files[0], None))
    return Source(str(tree.source), splits, lambda split: _list(tree, splits[str(split)], split))


def _json_files(tree: Tree) -> Iterator[str]:
    folders = [name for name in tree.entries().folders if name.lower() == "annotations" or role_of(name)]
    for folder in ("", *folders):
        names = [name for name in tree.entries(folder).files if name.lower().endswith(".json")]
        # More than a few are sidecars, one for each image.
        yield from (join(folder, name) for name in names if len(names) < 20 and not name.startswith(_NOT_BOXES))


def _is_coco(tree: Tree, name: str) -> bool:
    content = tree.read(name)
    return all(key in content for key in _KEYS)


def _split_of(name: str) -> str:
    return dirname(name) if role_of(dirname(name)) else re.sub("^instances_", "", Path(name).stem)


def _list(tree: Tree, name: str, split: str | None) -> ImageSet:
    try:
        stored = _Coco.model_validate(json.loads(tree.read(name)))
        _require_distinct_ids(tree.source / name, stored)
        stored = _without_unused_namesakes(stored)
        files = [image.file_name.replace("\\", "/") for image in stored.images]
        boxes, classes = _boxes(stored), [category.name for category in stored.categories]
    except InputError:
        raise
    except (ValueError, KeyError) as error:
        raise InputError(
            f"{tree.source / name} is not valid COCO JSON ({_fault(error)}). Each image needs "
            "an id, file_name, width and height, and each annotation a bbox and a listed image_id and category_id."
        ) from error
    if not files:
        raise InputError(f"{tree.source / name} lists no images. Give a file that does.")
    return with_pixel_boxes(list_files(tree, _found(tree, name, files), split, Counter(), "COCO"), boxes, classes)


def _fault(error: Exception) -> str:
    return f"nothing has the id {error}" if isinstance(error, KeyError) else reason(error)


def _boxes(stored: _Coco) -> list[PixelBoxes]:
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


def _found(tree: Tree, name: str, files: list[str]) -> list[str]:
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
