"""Image files in class folders or in one flat folder, perhaps under a folder for each split."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from tintproof.data.decoding import is_image_name
from tintproof.data.imageset import Encoded, ImageSet, Indices
from tintproof.data.source import SPLITS, TRAINING_SPLITS, Source
from tintproof.data.trees import Folder, Tree
from tintproof.errors import InputError, some


def open_folders(tree: Tree, labeled: bool) -> Source:
    names = tree.entries().folders
    splits = [name for name in names if name.lower() in SPLITS]
    # "train" is also a class: a vehicle. Alone among other folders, a split's name proves nothing.
    has_splits = len(splits) > 1 or splits == names
    return Source(str(tree.source), names if has_splits else (), partial(list_folder, tree, labeled=labeled))


def open_single_image(path: Path) -> Source:
    images = list_files(Folder(path.parent), [path.name], None, Counter()).named(path)
    return Source(str(path), (), lambda split: images)


def list_folder(tree: Tree, split: str | None, labeled: bool) -> ImageSet:
    """An image's class is the first folder below the split's."""
    paths, passed_over = find_images(tree, split)
    images = list_files(tree, paths, split, passed_over)
    below = [path.removeprefix(f"{split}/" if split else "").partition("/") for path in paths]
    loose, classes = ([first for first, slash, _ in below if bool(slash) == nested] for nested in (False, True))
    if not labeled or set(classes) <= {"images"}:
        return images
    if loose:
        raise InputError(
            f"{tree.source / (split or '')} has both class folders ({some(sorted(set(classes)), 3)}) and images "
            f"outside them ({some(loose, 3)}). Move those into a class folder, or pass --no-labels."
        )
    # A class that this split lacks still takes up a place in the order that the model was trained with.
    training = [name for name in tree.entries().folders if split and name.lower() in TRAINING_SPLITS]
    return images.with_labels(classes, sorted({*classes}.union(*(tree.entries(name).folders for name in training))))


def find_images(tree: Tree, folder: str | None) -> tuple[list[str], Counter[str]]:
    passed_over: Counter[str] = Counter()
    files = list(tree.walk(folder or "", passed_over))
    if not (paths := list(filter(is_image_name, files))):
        raise InputError(
            f"{tree.source / (folder or '')} holds no images. Give images, class folders, parquet files or tar shards."
        )
    return paths, passed_over + Counter({"not an image file": len(files) - len(paths)})


def list_files(tree: Tree, paths: Sequence[str], split: str | None, passed_over: Counter[str]) -> ImageSet:
    def read(rows: Indices) -> Iterator[Encoded]:
        return (tree.file(paths[row]) for row in rows)

    return ImageSet.of(tree.source, split, paths, read, passed_over)
