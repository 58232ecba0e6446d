"""Matches the data's class names to the model's, by name or WordNet id, and by position only when told to."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

import numpy as np

from tintproof.data.imageset import ImageSet, Indices
from tintproof.errors import InputError, some

LabelOrder = Literal["index", "text", "natural"]

_WORDNET_ID = re.compile(r"n\d{8}\b")
_ORDERS = (
    "--label-order index if each number is the output's, text for torchvision's order of folders (1, 10, 2), "
    "or natural for timm's (1, 2, 10)"
)


@dataclass(frozen=True)
class LabelRules:
    """The user's say in the matching: their own matches, or an order in place of names."""

    renames: Mapping[str, str] = field(default_factory=dict)
    order: LabelOrder | None = None

    def __post_init__(self) -> None:
        if self.order not in (None, *get_args(LabelOrder)):
            raise InputError(f"There is no label order '{self.order}'. Pass {_ORDERS}.")
        if self.order and self.renames:
            raise InputError("--label-order matches by position and --label-map by name. Pass one of them.")

    def within(self, images: ImageSet) -> "LabelRules":
        """One set of rules serves several splits, though a class may be missing from one."""
        return replace(self, renames={name: to for name, to in self.renames.items() if name in images.class_names})

    def match(self, images: ImageSet, spellings: Sequence[Sequence[str]] | None, outputs: int) -> dict[str, int]:
        """Map each class in the data to an output. `spellings` holds the names that each output goes by."""
        if images.labels is None:
            return {}
        if self.order:
            return _by_position(images, self.order, outputs)
        if spellings is None:
            raise InputError(
                "The model does not name its classes, so labels cannot be matched to it. List them in output order "
                f"with --classes. Or pass {_ORDERS}. Or pass --no-labels for flip rates only."
            )
        if strays := [name for name in self.renames if name not in images.class_names]:
            raise InputError(f"--label-map names {some(strays)}, but the data has {some(images.present_classes)}.")
        return _by_name({name: self.renames.get(name, name) for name in images.present_classes}, spellings)


def model_labels(images: ImageSet, matches: Mapping[str, int]) -> Indices | None:
    """Each image's label in the model's index space."""
    if images.labels is None:
        return None
    outputs: Indices = np.array([matches.get(name, -1) for name in images.class_names], dtype=np.int64)
    return outputs[images.labels]


def _by_name(wanted: Mapping[str, str], spellings: Sequence[Sequence[str]]) -> dict[str, int]:
    outputs = defaultdict(set)
    for output, names in enumerate(spellings):
        for name in names:
            outputs[name].add(output)
            outputs[_loose(name)].add(output)

    def candidates(name: str) -> list[int]:
        wordnet_id = _WORDNET_ID.match(_loose(name))
        unnumbered = re.sub(r"^\d+\.(?=\D)", "", _loose(name))  # As in 001.ak47.
        keys = (name, _loose(name), wordnet_id.group() if wordnet_id else unnumbered)
        return next((sorted(outputs[key]) for key in keys if key in outputs), [])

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
