"""Images with a mask each: in a folder of masks with the same names, or as Pascal VOC and Cityscapes lay them out."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import PurePosixPath

import numpy as np
from numpy.typing import NDArray
from PIL import ImageOps

from tintproof.data.decoding import is_image_name, opened
from tintproof.data.folders import list_files
from tintproof.data.imageset import ImageSet, Indices, Mask
from tintproof.data.source import Source, role_of
from tintproof.data.trees import Tree
from tintproof.errors import InputError

_MASK_FOLDER = re.compile(r"(.*[_-])?(masks?|labels|annotations|annot|ann_dir|gt|gtfine|segmentationclass)|\w+annot")
# What a file's name may have after the part that it shares with its image.
_ENDING = re.compile(r"[_-](mask|label|seg|gt|leftimg8bit|gtfine_label(train)?ids)$")
_VOC_LISTS, _MASKS_TO_SAMPLE = "ImageSets/Segmentation", 64
# Cityscapes' ids of the 19 classes that models are trained on, in their order.
_CITYSCAPES_IDS = [7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33]
_IGNORED = 255


def open_masks(tree: Tree) -> Source | None:
    tops = tree.entries().folders
    inner = [name for top in tops if role_of(top) for name in tree.entries(top).folders]
    if not any(_is_for_masks(name) for name in (*tops, *inner)):
        return None
    paths = list(filter(is_image_name, tree.walk("", Counter())))
    of_masks = dict.fromkeys(path for path in paths if any(map(_is_for_masks, path.split("/")[:-1])))
    of_pictures = [path for path in paths if path not in of_masks and not path.startswith("Segmentation")]
    pictures, masks = ({_key_of(path): path for path in each} for each in (of_pictures, of_masks))
    if not (shared := [key for key in pictures if key in masks]) or not _looks_like_a_mask(tree, masks[shared[0]]):
        return None
    if len(pictures) < len(of_pictures):  # The frames of each video often count from 0 again.
        pictures, masks = ({_key_within_folder(path): path for path in each} for each in (of_pictures, of_masks))
    pairs = {key: (path, masks[key]) for key, path in pictures.items() if key in masks}

    splits: dict[str, list[tuple[str, str]]] = {}
    for split, stem in pictures:
        splits.setdefault(split, []).append((split, stem))
    for name in ("train", "val", "test"):
        if tree.has_file(listing := f"{_VOC_LISTS}/{name}.txt"):
            splits[name] = [("", stem) for stem in tree.read(listing).decode("utf-8-sig").split()]

    def list_split(split: str | None) -> ImageSet:
        if len(pictures) < len(of_pictures) or not pairs:
            raise InputError(
                f"Several images in {tree.source} have the same name, so their masks cannot be told apart. Put each "
                "mask in a subfolder that is named like its image's, and move other pictures, such as depth maps, out."
            )
        return _list(tree, splits[split or ""], pictures, pairs, split)

    return Source(str(tree.source), list(filter(None, splits)), list_split)


def _is_for_masks(folder: str) -> bool:
    return bool(_MASK_FOLDER.fullmatch(folder.lower()))


def _key_of(path: str) -> tuple[str, str]:
    """The split, and the name that an image shares with its mask."""
    folders = [re.sub(r"(?i)[_-]?(annot|masks?|labels|images)$", "", each) for each in path.split("/")[:-1]]
    stem = PurePosixPath(path).stem
    ending = _ENDING.search(stem.lower())
    return next(filter(role_of, folders), ""), stem[: ending.start()] if ending else stem


def _key_within_folder(path: str) -> tuple[str, str]:
    split, name = _key_of(path)
    return split, f"{PurePosixPath(path).parent.name}/{name}"


def _looks_like_a_mask(tree: Tree, path: str) -> bool:
    """Classes that are called `mask` and `no_mask` hold photos, whose names may well repeat."""
    with opened(tree.file(path), path) as picture:
        return picture.mode not in ("RGB", "RGBA") or picture.getcolors(_IGNORED + 1) is not None


def _list(
    tree: Tree,
    keys: Sequence[tuple[str, str]],
    pictures: Mapping[tuple[str, str], str],
    pairs: Mapping[tuple[str, str], tuple[str, str]],
    split: str | None,
) -> ImageSet:
    if not (found := sorted(pairs[key] for key in keys if key in pairs)):  # As in a test split whose labels are secret.
        return list_files(tree, [pictures[key] for key in keys if key in pictures], split, Counter(), "image files")
    paths, masks = zip(*found, strict=True)

    @cache
    def is_black_and_white() -> bool:
        looked_at = masks[:: max(1, len(masks) // _MASKS_TO_SAMPLE)]
        return all(np.isin(_values(tree, path), (0, _IGNORED)).all() for path in looked_at)

    def read(rows: Indices) -> Iterator[Mask]:
        for values in (_values(tree, masks[row]) for row in rows):
            yield (values > 0).astype(values.dtype) if is_black_and_white() else values

    images = list_files(tree, paths, split, +Counter({"no label": len(keys) - len(found)}), "masks")
    return replace(images, masks=read)


def _values(tree: Tree, path: str) -> NDArray[np.uint16]:
    """A palette's numbers are the classes, whatever their colors."""
    with opened(tree.file(path), str(tree.source / path)) as picture:
        is_lossy, values = picture.format == "JPEG", np.array(ImageOps.exif_transpose(picture))
    if values.ndim == 3:
        if values.shape[2] > 2 and (values[..., 1:3] != values[..., :1]).any():
            raise InputError(
                f"{tree.source / path} is a mask in colors. Save each pixel's class number, in a gray or palette PNG."
            )
        values = values[..., 0]
    if is_lossy or values.dtype == bool:  # Only black and white survive JPEG.
        values = (values > (_IGNORED // 2 if is_lossy else 0)) * _IGNORED
    if path.lower().endswith("_labelids.png"):
        numbers = np.full(_IGNORED + 1, _IGNORED)
        numbers[_CITYSCAPES_IDS] = range(len(_CITYSCAPES_IDS))
        values = numbers[values]
    return values.astype(np.uint16)
