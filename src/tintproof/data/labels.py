"""Matches the data's class names to the model's, by name or WordNet id, and by position only when told to."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from tintproof.data.imageset import ImageSet, Indices, parts_of
from tintproof.errors import InputError, some
from tintproof.options import LabelOptions, LabelOrder

_WORDNET_ID = re.compile(r"n\d{8}\b")
_NEARLY_ALL = 0.98
_ORDERS = (
    "--label-order index if each number is the output's, text for torchvision's order of folders (1, 10, 2), "
    "or natural for timm's (1, 2, 10)"
)


@dataclass(frozen=True)
class LabelRules(LabelOptions):
    """The user's say in the matching."""

    @property
    def renames(self) -> Mapping[str, str]:
        return self.label_map or {}

    def __post_init__(self) -> None:
        if self.label_order not in (None, *get_args(LabelOrder)):
            raise InputError(f"There is no label order '{self.label_order}'. Pass {_ORDERS}.")
        if self.label_order and self.renames:
            raise InputError("--label-order matches by position and --label-map by name. Pass one of them.")

    def within(self, images: ImageSet) -> "LabelRules":
        """One set of rules serves several splits, though a class may be missing from one."""
        return replace(self, label_map={name: to for name, to in self.renames.items() if name in images.class_names})

    def match(self, images: ImageSet, spellings: Sequence[Sequence[str]] | None, outputs: int) -> dict[str, int]:
        """Map each class in the data to an output. `spellings` holds the names that each output goes by."""
        if images.label_kind is None:
            return {}
        if self.label_order:
            return _by_position(images, self.label_order, outputs)
        if spellings is None:
            raise InputError(
                "The model does not name its classes, so labels cannot be matched to it. List them in output order "
                f"with --classes. Or pass {_ORDERS}. Or pass --no-labels for flip rates only, "
                "or --task embedding for a model without a head."
            )
        if strays := [name for name in self.renames if name not in images.class_names]:
            raise InputError(f"--label-map names {some(strays)}, but the data has {some(images.present_classes)}.")
        found = _in_the_models_order(images.class_names, spellings)
        matches = {name: found[name] for name in images.present_classes if name in found and name not in self.renames}
        sought = {name: self.renames.get(name, name) for name in images.present_classes if name not in matches}
        matches |= match_names(sought, spellings)
        for first, second in _variants(images.present_classes):
            if len(first) == 1 and matches[first] == matches[second] and not self._settles(first, second):
                raise _unclear_variants(images, first, second)
        return {name: matches[name] for name in images.present_classes}

    def own_classes(self, images: ImageSet) -> dict[str, str]:
        """For training, where no model says which names are classes: what each of the data's names stands for."""
        if strays := [name for name in self.renames if name not in images.class_names]:
            raise InputError(f"--label-map names {some(strays)}, but the data has {some(images.present_classes)}.")
        for first, second in _variants(images.present_classes):
            if len(first) > 1 and not self._settles(first, second):
                raise _unclear_variants(images, first, second)
        return {name: self.renames.get(name, name) for name in images.present_classes}

    def _settles(self, first: str, second: str) -> bool:
        return first in self.renames or second in self.renames


def model_labels(images: ImageSet, matches: Mapping[str, int]) -> Indices | None:
    """Each image's label in the model's index space."""
    if images.labels is None:
        return None
    outputs: Indices = np.array([matches.get(name, -1) for name in images.class_names], dtype=np.int64)
    return outputs[images.labels]


def model_annotations(images: ImageSet, matches: Mapping[str, int], outputs: int) -> list[NDArray[np.float32]]:
    """Boxes, or sets as rows of 1 and 0, with -1 for the outputs that the data says nothing of."""
    numbers = np.array([matches.get(name, -1) for name in images.class_names])
    unmarked = np.where(np.isin(np.arange(outputs), list(matches.values())), 0, -1).astype(np.float32)

    def of_one_image(rows: NDArray[np.float32]) -> NDArray[np.float32]:
        classes = numbers[rows[:, -1].astype(int)]
        if images.label_kind == "boxes":
            return np.column_stack([rows[:, :-1], classes]).astype(np.float32)
        marks = unmarked.copy()
        marks[classes] = 1
        return marks

    return list(map(of_one_image, images.annotations or ()))


def with_delimited_labels(images: ImageSet, spellings: Sequence[Sequence[str]] | None) -> ImageSet:
    """`cat, dog` is two labels if the model has no such class, and has both of those."""
    if images.label_kind != "one class" or not spellings:
        return images
    known = {_loose(name) for names in spellings for name in names}
    if strays := [name for name in images.present_classes if _loose(name) not in known]:
        for delimiter in ",;| ":
            parts = [parts_of(name, delimiter) for name in images.present_classes]
            # Synonyms of one class, as in ImageNet's names, would never come apart.
            do_mix = len({part for each in parts for part in each}) < sum(map(len, parts))
            if do_mix and delimiter in strays[0] and all(_loose(part) in known for each in parts for part in each):
                return images.with_label_sets(delimiter)
    return images


def _variants(names: Sequence[str]) -> list[tuple[str, str]]:
    """Pairs such as `Red` and `red`, which may be one class, and `A` and `a`, which are usually two."""
    first: dict[str, str] = {}
    return [(first[_loose(name)], name) for name in names if first.setdefault(_loose(name), name) != name]


def _unclear_variants(images: ImageSet, first: str, second: str) -> InputError:
    return InputError(
        f"{images.source} has the classes '{first}' and '{second}', which differ only in letter case or spacing. "
        f"If they are one, pass --label-map '{first}={second}'. If they are two, pass --label-map '{first}={first}'."
    )


def _in_the_models_order(names: Sequence[str], spellings: Sequence[Sequence[str]]) -> dict[str, int]:
    """Lists of ImageNet's names differ in a few words. If nearly all agree in place, the rest are settled by place."""
    offset = len(spellings) - len(names)  # A background class may come first.
    if offset not in (0, 1) or not all(_WORDNET_ID.match(own[-1]) for own in spellings[offset:]):
        return {}
    agreeing = sum(_loose(name) in map(_loose, own) for name, own in zip(names, spellings[offset:], strict=True))
    return {name: offset + place for place, name in enumerate(names)} if agreeing >= _NEARLY_ALL * len(names) else {}


def match_names(wanted: Mapping[str, str], spellings: Sequence[Sequence[str]]) -> dict[str, int]:
    """A class's whole name beats a synonym, and the very same letters beat others."""
    whole, synonym, loose = (defaultdict[str, set[int]](set) for _ in range(3))
    for output, names in enumerate(spellings):
        for name in names[-2:]:
            whole[name].add(output)
        for name in names:
            synonym[name].add(output)
            loose[_loose(name)].add(output)

    def candidates(name: str) -> list[int]:
        wordnet_id = _WORDNET_ID.match(_loose(name))
        unnumbered = re.sub(r"^\d+\.(?=\D)", "", _loose(name))  # As in 001.ak47.
        shortened = wordnet_id.group() if wordnet_id else unnumbered
        found = sorted(whole[name] or synonym[name] or loose[_loose(name)] or loose[shortened])
        # The hub tells two classes of one name apart as `crane` and `crane2`.
        if not found and name.endswith("2") and len(both := whole[name[:-1]]) == 2:
            return [max(both)]
        return found[:1] if len(found) == 2 and f"{name}2" in wanted else found

    found = {name: candidates(sought) for name, sought in wanted.items()}
    if missing := [wanted[name] for name in wanted if not found[name]]:
        numbered = all(name.isdecimal() for name in missing)
        remedy = (
            f"Numbers can mean three things. Pass {_ORDERS}"
            if numbered
            else "Match them with --label-map 'DATA_NAME=MODEL_NAME'"
        )
        raise InputError(
            f"The model has no class {some(missing)}; its classes are {some(names[0] for names in spellings)}. "
            f"{remedy}. Or pass --no-labels for flip rates only."
        )
    for name, matches in found.items():
        if len(matches) > 1:
            choices = [spellings[output][-1] for output in matches]
            raise InputError(
                f"The class '{name}' could be any of the model's {some(choices)}. "
                f"Choose one, as in --label-map '{name}={choices[0]}'."
            )
    return {name: matches[0] for name, matches in found.items()}


def _by_position(images: ImageSet, order: LabelOrder, outputs: int) -> dict[str, int]:
    present = images.present_classes
    if order == "index":
        if strays := [name for name in present if not name.isdecimal() or int(name) >= outputs]:
            raise InputError(f"--label-order index needs labels from 0 to {outputs - 1}, not {some(strays)}.")
        return {name: int(name) for name in present}
    if len(images.class_names) != outputs:
        raise InputError(
            f"--label-order {order} needs all of the model's {outputs} classes, and {images.source} has "
            f"{len(images.class_names)}: each missing one would shift the rest. Name the outputs with --classes."
        )
    ordered = sorted(images.class_names, key=_natural if order == "natural" else None)
    positions = {name: output for output, name in enumerate(ordered)}
    return {name: positions[name] for name in present}


def _natural(name: str) -> list[int | str]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name.lower()))]


def _loose(name: str) -> str:
    """Ignore letter case, separators, and how the file system composes accents."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()
