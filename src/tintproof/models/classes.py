"""The names of a model's outputs."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from timm.data import ImageNetInfo

from tintproof.errors import InputError, reason
from tintproof.runtime.files import PathLike

CIFAR10 = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")

Classes = PathLike | Sequence[str]


@cache
def imagenet_classes(count: int = 1000) -> tuple[str, ...] | None:
    """The WordNet ids of the ImageNet label set that has this many classes, if there is one."""
    subsets = {1000: "imagenet-1k", 11821: "imagenet-12k", 21841: "imagenet-22k", 21843: "imagenet-21k-goog"}
    return tuple(ImageNetInfo(subsets[count]).label_names()) if count in subsets else None


def are_everyday_objects(classes: Sequence[str] | None, all_of_them: bool = False) -> bool:
    """Whether these are CIFAR-10's classes or ImageNet's, which look the same in a mirror."""
    names, known = {name.lower() for name in classes or ()} - {"background"}, set(imagenet_classes() or ())
    return names in (set(CIFAR10), known) or (not all_of_them and bool(names) and names <= known)


def read_classes(classes: Classes) -> tuple[str, ...]:
    """Read a list, a file with one name on each line, `imagenet`, `cifar10`, or names joined by commas."""
    if isinstance(classes, Sequence) and not isinstance(classes, str):
        return tuple(map(str, classes))
    text = str(classes)
    if named := {"imagenet": imagenet_classes(), "cifar10": CIFAR10}.get(text):
        return named
    is_a_name = isinstance(classes, str) and not re.search(r"[./\\]", text) and not Path(text).exists()
    try:
        names = text.split(",") if "," in text or is_a_name else Path(text).read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"--classes {text} cannot be read ({reason(error)}). "
            "Give a UTF-8 file with one name on each line, or names joined by commas."
        ) from error
    return tuple(name.strip() for name in names if name.strip())


def spellings(name: str) -> list[str]:
    """Every name that a class goes by: the plainest first, the model's own last."""
    description = _wordnet().get(name, name)
    if description not in _wordnet_descriptions():
        return [name]
    return [*(synonym.strip() for synonym in description.split(",")), description, name]


def with_wordnet_ids(classes: Sequence[str]) -> Sequence[str]:
    """Many ImageNet models name their classes in words. If nearly all are ImageNet's, in its order, use its ids.

    Data sets are filed under those ids, and they tell the two cranes apart.
    """
    known = imagenet_classes() or ()
    if len(classes) - len(known) not in (0, 1):
        return classes
    agreeing = sum(name in spellings(own) for name, own in zip(classes[-len(known) :], known, strict=True))
    return [*classes[: -len(known)], *known] if agreeing >= 0.98 * len(known) else classes


def display_names(classes: Sequence[str]) -> list[str]:
    """Short names for people. Classes that would share one, like the two cranes, also show their own."""
    short = [spellings(name)[0] for name in classes]
    uses = Counter(short)
    return [
        plain if uses[plain] == 1 or plain == name else f"{plain} ({name})"
        for plain, name in zip(short, classes, strict=True)
    ]


@cache
def _wordnet() -> dict[str, str]:
    descriptions: dict[str, str] = ImageNetInfo()._lemmas
    return descriptions


@cache
def _wordnet_descriptions() -> frozenset[str]:
    return frozenset(_wordnet().values())
