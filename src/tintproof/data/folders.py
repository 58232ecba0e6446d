"""Image files in class folders or in one flat folder, perhaps under a folder for each split."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from posixpath import join

from tintproof.data.decoding import is_image_name
from tintproof.data.imageset import Encoded, ImageSet, Indices
from tintproof.data.source import Source, are_splits, main_splits, role_of
from tintproof.data.trees import Folder, Tree
from tintproof.errors import InputError, some
from tintproof.options import Layout

# Folders that only hold pictures, and name no class.
_CONTAINERS = {"images", "image", "imgs", "img", "data", "jpegimages"}
_ANNOTATION_SUFFIXES = (".txt", ".xml", ".json")


def split_folders(tree: Tree, layout: Layout) -> list[str]:
    """The top folders if they are splits, or else none."""
    names = tree.entries().folders
    if layout.format in ("class-folders", "split-folders"):
        return names if layout.format == "split-folders" else []
    return names if are_splits(names) else []


def open_folders(tree: Tree, layout: Layout) -> Source:
    splits = split_folders(tree, layout)
    if not splits and layout.labeled and not layout.format:
        _require_one_level_of_classes(tree)
    return Source(str(tree.source), splits, partial(list_folder, tree, labeled=layout.labeled))


def open_single_image(path: Path) -> Source:
    images = list_files(Folder(path.parent), [path.name], None, Counter(), "one image").named(path)
    return Source(str(path), (), lambda split: images)


def list_folder(tree: Tree, split: str | None, labeled: bool) -> ImageSet:
    """An image's class is the first folder below the split's."""
    paths, passed_over = find_images(tree, split)
    if split and (strays := sum(map(is_image_name, tree.entries().files))):
        passed_over["outside every split"] = strays
    top = _above_the_classes(tree, split)
    below = [path.removeprefix(f"{top}/" if top else "").partition("/") for path in paths]
    loose = [first for first, slash, _ in below if not slash]
    classes = [first for first, slash, _ in below if slash]
    if not labeled or {name.lower() for name in set(classes)} <= _CONTAINERS:
        if labeled:
            _require_no_annotations(tree, split, paths)
        return list_files(tree, paths, split, passed_over, "image files")
    if loose:
        raise InputError(
            f"{tree.source / top} has both class folders ({some(sorted(set(classes)), 3)}) and images "
            f"outside them ({some(loose, 3)}). Move those into a class folder, or pass --no-labels."
        )
    # A class that this split lacks still takes up a place in the order that the model was trained with.
    known = set(classes)
    for name in main_splits(tree.entries().folders) if split else ():
        if role_of(name) == "training":
            known.update(tree.entries(_above_the_classes(tree, name)).folders)
    return list_files(tree, paths, split, passed_over, "class folders").with_labels(classes, sorted(known))


def find_images(tree: Tree, folder: str | None) -> tuple[list[str], Counter[str]]:
    passed_over: Counter[str] = Counter()
    files = list(tree.walk(folder or "", passed_over))
    if not (paths := list(filter(is_image_name, files))):
        raise InputError(
            f"{tree.source / (folder or '')} holds no images. Give images, class folders, parquet files or tar shards."
        )
    return paths, passed_over + Counter({"not an image file": len(files) - len(paths)})


def list_files(tree: Tree, paths: Sequence[str], split: str | None, passed_over: Counter[str], form: str) -> ImageSet:
    def read(rows: Indices) -> Iterator[Encoded]:
        return (tree.file(paths[row]) for row in rows)

    return ImageSet.of(tree.source, form, split, paths, read, passed_over)


def only_wrapper(tree: Tree, folder: str = "") -> str | None:
    """The name of a lone subfolder that holds folders. One that holds images itself may be a class."""
    folders, files, _ = tree.entries(folder)
    if len(folders) != 1 or any(map(is_image_name, files)):
        return None
    return folders[0] if tree.entries(join(folder, folders[0])).folders else None


def _require_no_annotations(tree: Tree, split: str | None, images: Sequence[str]) -> None:
    """Labels in a form that no reader took must not pass for having none."""
    stems = {PurePosixPath(path).stem for path in images}
    files = [PurePosixPath(path) for path in tree.walk(split or "", Counter()) if path.endswith(_ANNOTATION_SUFFIXES)]
    sidecars = [file for file in files if file.stem in stems]
    named_so = [file for file in files if "annot" in str(file).lower()]
    if found := sidecars if 2 * len(sidecars) > len(stems) else named_so:
        raise InputError(
            f"{tree.source / found[0]} looks like labels in a form that tintproof does not read. Give boxes as COCO's "
            "JSON, as Pascal VOC's XML, or as YOLO's text files with a data.yaml or classes.txt. Or pass --no-labels."
        )


def _above_the_classes(tree: Tree, split: str | None) -> str:
    """Unpacking often doubles a folder, as in `seg_train/seg_train/forest`."""
    top = split or ""
    while (inner := only_wrapper(tree, top)) and (inner.lower() in _CONTAINERS or role_of(inner)):
        top = join(top, inner)
    return top


def _require_one_level_of_classes(tree: Tree) -> None:
    """`site_a/cat` beside `site_b/cat` has the same shape as `cat/indoor` beside `dog/indoor`."""
    names = tree.entries().folders
    if len(names) < 2 or len(shared := set(tree.entries(names[0]).folders)) < 2:
        return
    for name in names[1:]:
        shared &= set(tree.entries(name).folders)
    if len(shared) > 1:
        raise InputError(
            f"In {tree.source}, each of {some(names, 3)} holds {some(sorted(shared), 3)}, so either could be the "
            "classes. Pass --format class-folders for the first, or --format split-folders --split NAME for the second."
        )
