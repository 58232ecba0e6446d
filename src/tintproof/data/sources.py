"""Works out what DATA is, and lists the images of one split."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from tintproof.data.archives import ARCHIVE_SUFFIXES, TAR_SUFFIXES, open_archive
from tintproof.data.caltech import open_caltech
from tintproof.data.cifar import open_cifar
from tintproof.data.decoding import is_image_name
from tintproof.data.downloads import DOWNLOADS, fetch
from tintproof.data.folders import open_folders, open_single_image
from tintproof.data.hub import open_hub_data
from tintproof.data.imageset import ImageSet
from tintproof.data.in_memory import list_in_memory
from tintproof.data.manifests import MANIFEST_SUFFIXES, open_manifest
from tintproof.data.parquet import holds_images, list_parquet
from tintproof.data.source import EVALUATION_SPLITS, Source, shards_by_split
from tintproof.data.tiny_imagenet import open_tiny_imagenet
from tintproof.data.trees import Folder, Tree
from tintproof.data.webdataset import is_shard, list_shards
from tintproof.errors import InputError, some
from tintproof.runtime.files import PathLike
from tintproof.runtime.progress import SILENT, Progress
from tintproof.runtime.reading import hub_id

Data = PathLike | ImageSet | Source | Dataset[Any] | Tensor | NDArray[Any] | Sequence[Any]

# What the paper's data sets unpack to.
_UNPACKED = ("cifar-10-batches-bin", "cifar-10-batches-py", "256_ObjectCategories", "tiny-imagenet-200")


def load_data(
    data: Data,
    split: str | None = None,
    *,
    labeled: bool = True,
    label_column: str | None = None,
    classes: Sequence[str] | None = None,
    progress: Progress = SILENT,
) -> ImageSet:
    """List images and their labels, without decoding any. docs/data.md says what `data` can be.

    Args:
        split: The default is the only one, or else the validation split, or else the test split.
        label_column: Where the labels are in a manifest, in parquet, or in a WebDataset's JSON.
        classes: For arrays and Datasets, the name of each label number.
    """
    source = open_data(data, labeled=labeled, label_column=label_column, classes=classes, progress=progress)
    return source.images(split, EVALUATION_SPLITS)


def open_data(
    data: Data,
    *,
    labeled: bool = True,
    label_column: str | None = None,
    classes: Sequence[str] | None = None,
    progress: Progress = SILENT,
) -> Source:
    if isinstance(data, Source):
        source = data
    elif isinstance(data, str | os.PathLike):
        if classes is not None:
            raise InputError(f"{data} names its own classes. To rename them, use label_map.")
        source = _open_name(data, labeled, label_column, progress)
    else:
        images = data if isinstance(data, ImageSet) else list_in_memory(data, labeled, classes)
        source = Source(images.source, [images.split] if images.split else (), lambda split: images)
    return source if labeled else replace(source, list_split=lambda split: source.list_split(split).without_labels())


def _open_name(name: PathLike, labeled: bool, label_column: str | None, progress: Progress) -> Source:
    path = Path(name)
    if not path.exists():
        if name in DOWNLOADS:
            path = fetch(str(name), progress)
        elif isinstance(name, str) and not _is_data_file(path) and (repository := hub_id(name)):
            return open_hub_data(repository, labeled, label_column)
        else:
            raise InputError(f"{path} does not exist. Check the path, or give one of {some(DOWNLOADS)}.")

    if tables := shards_by_split(path, filter(holds_images, _files_in(path, (".parquet",)))):

        def list_split(split: str | None) -> ImageSet:
            return list_parquet(path, tables[str(split)], str(split), labeled, label_column)

        return Source(str(path), tables, list_split)
    if path.is_dir():
        return _open_folder(path, labeled, label_column)
    if path.suffix.lower() in MANIFEST_SUFFIXES:
        return open_manifest(path, labeled, label_column)
    if path.name.lower().endswith(ARCHIVE_SUFFIXES):
        archive = open_archive(path)
        if is_shard(archive):
            return Source(str(path), (), lambda split: list_shards(path, [archive], None, labeled, label_column))
        tree = _unwrapped(archive)
        return _open_known(tree) or open_folders(tree, labeled)
    if not is_image_name(path.name):
        raise InputError(
            f"{path} is not an image, a CSV manifest, an archive or parquet with images. Give one of those."
        )
    return open_single_image(path)


def _open_folder(path: Path, labeled: bool, label_column: str | None) -> Source:
    tree = Folder(path)
    if known := _open_known(tree):
        return known
    # Only where there are no images, since an archive may lie beside what was unpacked from it.
    has_images = any(map(is_image_name, tree.walk("", Counter())))
    if not has_images and (shards := shards_by_split(path, _files_in(path, TAR_SUFFIXES))):

        def list_split(split: str | None) -> ImageSet:
            return list_shards(path, list(map(open_archive, shards[str(split)])), split, labeled, label_column)

        return Source(str(path), shards, list_split)
    return open_folders(tree, labeled)


def _open_known(tree: Tree) -> Source | None:
    if len(unpacked := [name for name in tree.entries().folders if name in _UNPACKED]) > 1:
        raise InputError(f"{tree.source} holds several data sets ({some(unpacked)}). Give one of those folders.")
    tree = tree.inside(unpacked[0]) if unpacked else tree
    return open_cifar(tree) or open_caltech(tree) or open_tiny_imagenet(tree)


def _unwrapped(tree: Tree) -> Tree:
    """Archives are mostly made of a folder. One that holds images itself may be a class, and stays."""
    folders, files, _ = tree.entries()
    if len(folders) == 1 and not any(map(is_image_name, files)) and tree.entries(folders[0]).folders:
        return _unwrapped(tree.inside(folders[0]))
    return tree


def _files_in(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """The path itself, or the shallowest such files that are at most two folders down."""
    if path.is_file():
        return [path] if path.name.endswith(suffixes) else []
    for depth in range(3):
        # With the suffix in the pattern, a million images beside them cost only a look at their names.
        if files := [file for suffix in suffixes for file in path.glob("[!.]*/" * depth + f"[!.]*{suffix}")]:
            return sorted(files)
    return []


def _is_data_file(path: Path) -> bool:
    return is_image_name(path.name) or path.name.endswith((".parquet", *MANIFEST_SUFFIXES, *ARCHIVE_SUFFIXES))
