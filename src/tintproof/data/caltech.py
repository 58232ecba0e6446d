"""Caltech-256 in its original layout, which has no split of its own."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tintproof.data.folders import list_folder
from tintproof.data.imageset import ImageSet
from tintproof.data.source import Source
from tintproof.data.trees import Tree

_TEST_SHARE = 0.2
# Not the user's seed: an audit under another one would be given the images that training saw.
_SPLIT_SEED = 0


def open_caltech(tree: Tree) -> Source | None:
    def list_all() -> ImageSet:
        found = list_folder(tree, None, labeled=True)
        return found.keeping([name.count("/") == 1 for name in found.ids], "in a stray folder")

    is_caltech = {"001.ak47", "257.clutter"} <= set(tree.entries().folders)
    return with_caltechs_splits(str(tree.source), list_all) if is_caltech else None


def with_caltechs_splits(name: str, list_all: Callable[[], ImageSet]) -> Source:
    """A seeded fifth of each class is for testing."""

    def list_split(split: str | None) -> ImageSet:
        images = list_all()
        if images.labels is None:
            return images
        order, in_test = images.sample_order(_SPLIT_SEED), np.zeros(len(images), bool)
        for label in np.unique(images.labels):
            members = order[images.labels[order] == label]
            in_test[members[: round(len(members) * _TEST_SHARE)]] = True
        chosen = images if split == "all" else images.take(np.flatnonzero(in_test == (split == "test")))
        return replace(chosen, split=split, form="Caltech-256")

    return Source(name, ("train", "test", "all"), list_split)
