"""Tiny ImageNet in its original layout, where `val` is flat and has its labels in a text file."""

from dataclasses import replace
from posixpath import basename, join

from tintproof.data.folders import list_folder, open_folders
from tintproof.data.imageset import ImageSet
from tintproof.data.layout import Layout
from tintproof.data.source import Source
from tintproof.data.trees import Tree

_ANNOTATIONS = "val_annotations.txt"


def open_tiny_imagenet(tree: Tree) -> Source | None:
    """The whole set, or its `val` folder alone."""

    def is_annotated(folder: str) -> bool:
        # Many scripts sort `val` into class folders, and leave the text file behind.
        return _ANNOTATIONS in tree.entries(folder).files and tree.entries(folder).folders == ["images"]

    def list_split(split: str | None) -> ImageSet:
        if not is_annotated(split or ""):
            return list_folder(tree, split, labeled=True)
        images = list_folder(tree, split, labeled=False)
        lines = tree.read(join(split or "", _ANNOTATIONS)).decode("utf-8-sig", "replace").splitlines()
        labels = {cells[0]: cells[1] for cells in map(str.split, lines) if len(cells) > 1}
        return replace(images, form="Tiny ImageNet").with_labels([labels.get(basename(name)) for name in images.ids])

    if is_annotated(""):
        return Source(str(tree.source), (), list_split)
    if "val" in tree.entries().folders and is_annotated("val"):
        return replace(open_folders(tree, Layout()), list_split=list_split)
    return None
