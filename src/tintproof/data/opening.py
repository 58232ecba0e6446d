"""Works out what DATA is, and lists the images of one split."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from tintproof.data.boxes import open_coco, open_coco_file, open_voc
from tintproof.data.decoding import is_image_name
from tintproof.data.folders import only_wrapper, open_folders, open_single_image
from tintproof.data.imageset import ImageSet
from tintproof.data.in_memory import list_in_memory
from tintproof.data.known_sets import DOWNLOADS, fetch, open_caltech, open_cifar, open_tiny_imagenet
from tintproof.data.manifests import open_labeled_folder, open_manifest
from tintproof.data.masks import open_masks
from tintproof.data.shards import holds_images, is_shard, list_shards, open_hub_data, open_parquet
from tintproof.data.source import FOR_EVALUATION, Source, are_splits, shards_by_split
from tintproof.data.tables import TABLE_SUFFIXES
from tintproof.data.trees import ARCHIVE_SUFFIXES, TAR_SUFFIXES, Folder, Tree, is_hidden, open_archive
from tintproof.data.yolo import open_yolo, open_yolo_file
from tintproof.errors import InputError, some
from tintproof.options import Format, Layout, as_arguments, given_in
from tintproof.runtime.files import PathLike
from tintproof.runtime.hub import hub_id
from tintproof.runtime.progress import SILENT, Progress

Data = PathLike | ImageSet | Source | Dataset[Any] | Tensor | NDArray[Any] | Sequence[Any]

# What the paper's data sets unpack to.
_UNPACKED = ("cifar-10-batches-bin", "cifar-10-batches-py", "256_ObjectCategories", "tiny-imagenet-200")
_AS_FOUND = Layout()


def load_data(
    data: Data,
    split: str | None = None,
    *,
    labeled: bool = True,
    format: Format | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    group_column: str | None = None,
    bit_depth: int | None = None,
    classes: Sequence[str] | None = None,
    progress: Progress = SILENT,
) -> ImageSet:
    """List images and their labels, without decoding any. docs/data.md says what `data` can be.

    Args:
        split: The default is the only one, or else the validation split, or else the test split.
        format: How the data is laid out, where that could be read in several ways. Likewise the columns.
        group_column: What ties images together, such as a patient or a scene. A group counts once.
        bit_depth: How many bits of a 16-bit file the camera fills.
        classes: For arrays and Datasets, the name of each label number.
    """
    layout = Layout(labeled, format, image_column, label_column, split_column, group_column, bit_depth)
    return open_data(data, layout, classes, progress).images(split, FOR_EVALUATION)


def open_data(
    data: Data, layout: Layout = _AS_FOUND, classes: Sequence[str] | None = None, progress: Progress = SILENT
) -> Source:
    if isinstance(data, Source):
        source = data
    elif isinstance(data, str | os.PathLike):
        if classes is not None:
            raise InputError(f"{data} names its own classes. To rename them, use label_map.")
        arguments = [os.fspath(data), *as_arguments(given_in(layout))]
        source = _open_name(data, layout, progress).changed(lambda images: replace(images, arguments=arguments))
    else:
        images = data if isinstance(data, ImageSet) else list_in_memory(data, layout, classes)
        source = Source(images.source, [images.split] if images.split else (), lambda split: images)
    if layout.bit_depth:
        source = source.changed(lambda images: images.with_bit_depth(layout.bit_depth))
    return source if layout.labeled else source.changed(ImageSet.without_labels)


def _open_name(name: PathLike, layout: Layout, progress: Progress) -> Source:
    path = Path(name)
    if name in DOWNLOADS and not path.exists():
        path = fetch(str(name), progress)
    if not path.exists():
        repository, config = re.split(r"(?:(?<=\w):(?=[\w.-]+$)|$)", str(name), maxsplit=1)
        if isinstance(name, str) and not _is_data_file(path) and (found := hub_id(repository)):
            return open_hub_data(found, config or None, layout)
        raise InputError(f"{path} does not exist. Check the path, or give one of {some(DOWNLOADS)}.")
    if source := _open_parquet(path, layout) or (_open_folder if path.is_dir() else _open_file)(path, layout):
        return source
    if layout.format:
        raise InputError(f"{path} holds nothing that --format {layout.format} reads. Check the path and the format.")
    raise InputError(f"{path} is not an image, a table, an archive or parquet with images. Give one of those.")


def _open_parquet(path: Path, layout: Layout) -> Source | None:
    files = _files_in(path, (".parquet",)) if layout.allows("parquet") else []
    shards = shards_by_split(path, filter(holds_images, files))
    return open_parquet(path, shards, layout) if shards else None


def _open_file(path: Path, layout: Layout) -> Source | None:
    if path.name.lower().endswith(ARCHIVE_SUFFIXES):
        archive = open_archive(path)
        if layout.format == "webdataset" or (not layout.format and is_shard(archive)):
            return Source(str(path), (), lambda split: list_shards(path, [archive], None, layout))
        return _open_tree(archive, layout)
    if not layout.format and (detection := open_coco_file(path) or open_yolo_file(path)):
        return detection
    if layout.format == "table" or (not layout.format and path.suffix.lower() in TABLE_SUFFIXES):
        return open_manifest(path, layout)
    return open_single_image(path) if is_image_name(path.name) else None


def _open_folder(path: Path, layout: Layout) -> Source | None:
    tree = Folder(path)
    # Only where there are no images, since an archive may lie beside what was unpacked from it.
    if layout.format == "webdataset" or not (layout.format or any(map(is_image_name, tree.walk("", Counter())))):
        if not layout.format and (known := _open_known(tree)):
            return known
        if shards := shards_by_split(path, _files_in(path, TAR_SUFFIXES)):

            def list_split(split: str | None) -> ImageSet:
                return list_shards(path, list(map(open_archive, shards[str(split)])), split, layout)

            return Source(str(path), shards, list_split)
    return _open_tree(tree, layout)


def _open_tree(tree: Tree, layout: Layout) -> Source | None:
    if not layout.format and (annotated := _open_annotated(tree)):
        return annotated
    if inner := _wrapped_in(tree):
        return _open_tree(tree.inside(inner), layout)
    if not layout.format and (known := _open_known(tree)):
        return known
    if layout.allows("table") and (labeled := open_labeled_folder(tree, layout)):
        return labeled
    if options := layout.named_columns:
        raise InputError(f"{tree.source} has no table of its images, which {options[0]} is for. Leave it out.")
    return open_folders(tree, layout) if layout.allows("class-folders", "split-folders") else None


def _open_annotated(tree: Tree) -> Source | None:
    """Pascal VOC has both boxes and masks. The model's task then chooses."""
    with_boxes, with_masks = open_yolo(tree) or open_coco(tree) or open_voc(tree), open_masks(tree)
    return replace(with_boxes, with_masks=with_masks) if with_boxes else with_masks


def _open_known(tree: Tree) -> Source | None:
    if len(unpacked := [name for name in tree.entries().folders if name in _UNPACKED]) > 1:
        raise InputError(f"{tree.source} holds several data sets ({some(unpacked)}). Give one of those folders.")
    tree = tree.inside(unpacked[0]) if unpacked else tree
    return open_cifar(tree) or open_caltech(tree) or open_tiny_imagenet(tree)


def _wrapped_in(tree: Tree) -> str | None:
    """Data is often packed or unpacked inside one more folder. A split's folder stays, and so does one with a table."""
    inner = only_wrapper(tree)
    has_table = any(name.lower().endswith((".csv", ".tsv", ".jsonl")) for name in tree.entries().files)
    if inner is None or has_table or (isinstance(tree, Folder) and are_splits([inner])):
        return None
    return inner


def _files_in(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """The path itself, or the shallowest such files that are at most two folders down."""
    if path.is_file():
        return [path] if path.name.endswith(suffixes) else []
    for depth in range(3):
        # With the suffix in the pattern, a million images beside them cost only a look at their names.
        found = (file for suffix in suffixes for file in path.glob("*/" * depth + f"*{suffix}"))
        if files := [file for file in found if not any(map(is_hidden, file.relative_to(path).parts))]:
            return sorted(files)
    return []


def _is_data_file(path: Path) -> bool:
    return is_image_name(path.name) or path.name.endswith((".parquet", *TABLE_SUFFIXES, *ARCHIVE_SUFFIXES))
