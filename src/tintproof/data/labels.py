"""Matches the data's class names to the model's, by name or WordNet id and never by position."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from tintproof.data.imageset import ImageSet, Indices
from tintproof.errors import InputError, some

_WORDNET_ID = re.compile(r"n\d{8}\b")


def match_classes(
    images: ImageSet, spellings: Sequence[Sequence[str]] | None, renames: Mapping[str, str] | None = None
) -> dict[str, int]:
    """Map each class in the data to an output of the model.

    `spellings` holds, for each output, the names that it goes by. `renames` are the user's own matches.
    """
    present, renames = images.present_classes, renames or {}
    if not present:
        return {}
    if spellings is None:
        raise InputError(
            "The model does not name its classes, so labels cannot be matched to it. "
            "List them in output order with --classes, or pass --no-labels for flip rates only."
        )
    if strays := [name for name in renames if name not in images.class_names]:
        raise InputError(f"--label-map names {some(strays)}, but the data's classes are {some(present)}.")

    outputs = defaultdict(set)
    for output, names in enumerate(spellings):
        for name in names:
            outputs[name].add(output)
            outputs[_loose(name)].add(output)

    def candidates(name: str) -> list[int]:
        wordnet_id = _WORDNET_ID.match(_loose(name))
        keys = (name, _loose(name), wordnet_id.group() if wordnet_id else name)
        return next((sorted(outputs[key]) for key in keys if key in outputs), [])

    found = {name: candidates(renames.get(name, name)) for name in present}
    if missing := [renames.get(name, name) for name in present if not found[name]]:
        raise InputError(
            f"The model has no class {some(missing)}; its classes are {some(names[0] for names in spellings)}. "
            "Match them with --label-map 'DATA_NAME=MODEL_NAME', or pass --no-labels for flip rates only."
        )
    for name, matches in found.items():
        if len(matches) > 1:
            choices = [spellings[output][-1] for output in matches]
            raise InputError(
                f"The class '{name}' could be any of the model's {some(choices)}. "
                f"Choose one, as in --label-map '{name}={choices[0]}'."
            )
    return {name: matches[0] for name, matches in found.items()}


def model_labels(images: ImageSet, matches: Mapping[str, int]) -> Indices | None:
    """Each image's label in the model's index space."""
    if images.labels is None:
        return None
    outputs: Indices = np.array([matches.get(name, -1) for name in images.class_names], dtype=np.int64)
    return outputs[images.labels]


def _loose(name: str) -> str:
    """Ignore letter case, separators, and how the file system composes accents."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()
