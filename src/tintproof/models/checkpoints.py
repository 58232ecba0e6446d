"""Finds the weights in a checkpoint as people save it, with the class names and the shield if it has those."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tintproof.errors import InputError, reason, some
from tintproof.models.unpickling import Ignored, load_plain_data
from tintproof.models.weights import SHIELD_PREFIX, Weights, bare_key

_NESTS = ("state_dict", "model_state_dict", "model", "net")
_AVERAGED = re.compile(r"(^|[^a-z])(ema|swa|averaged?|shadow)([^a-z]|$)", re.IGNORECASE)
_CLASS_KEYS = ("class_to_idx", "idx_to_class", "label2id", "id2label", "classes", "class_names")
_DEEPEST_NEST = 4

PEFT_ADVICE = "holds a PEFT adapter and not a whole model. Call merge_and_unload() on the model, and save that."


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    weights: Weights
    shield: Weights
    classes: list[str] | None


def read_checkpoint(path: Path, key: str | None = None) -> Checkpoint:
    """`key` chooses among several sets of weights: an entry, as in `ema.module`, or a prefix of their names."""
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist. Check the path.")
    try:
        saved = load_file(path) if path.suffix == ".safetensors" else load_plain_data(path)
    except SafetensorError as error:
        raise InputError(f"{path} is damaged or not a checkpoint ({reason(error)}). Copy it again.") from error
    if not isinstance(saved, Mapping):
        raise _no_state_dict(path)
    weights = {} if not saved and path.suffix == ".safetensors" else _chosen(path, saved, key)
    if any(".lora_A." in name for name in weights) and all("lora_" in n or "classifier" in n for n in weights):
        raise InputError(f"{path} {PEFT_ADVICE}")
    shield = {name.removeprefix(SHIELD_PREFIX): weights.pop(name) for name in [*weights] if SHIELD_PREFIX in name}
    return Checkpoint(path, weights, shield, _class_names(path, saved))


def _chosen(path: Path, saved: Mapping[Any, Any], key: str | None) -> Weights:
    found = dict(_state_dicts(saved))
    if key:
        everything = {f"{nest}.{name}".lstrip("."): value for nest in found for name, value in found[nest].items()}
        inside = {name.partition(f"{key}.")[2]: value for name, value in everything.items() if _is_under(name, key)}
        if not inside:
            raise InputError(f"{path} has no weights under '{key}'. It has {some(filter(None, found)) or 'one set'}.")
        return inside
    usual = [nest for nest in found if all(part in _NESTS for part in nest.split(".") if part)]
    main = max(usual or found, key=lambda nest: sum(value.numel() for value in found[nest].values()), default=None)
    if main is None:
        raise _no_state_dict(path)
    rivals = [nest for nest in found if nest != main and _is_another_version(found[nest], found[main])]
    if rivals:
        raise InputError(
            f"{path} holds several versions of the weights ({some([main, *rivals])}), such as raw and EMA weights. "
            f"Name the one that you deploy, as in --weights-key {rivals[0]}."
        )
    if averaged := [name for name, value in saved.items() if _is_averaged_list(name, value, len(found[main]))]:
        raise InputError(
            f"{path} holds EMA weights under '{averaged[0]}', without their names. To test those, copy them into the "
            f"model and save its state_dict(). To test the raw ones, pass --weights-key {main}."
        )
    return found[main]


def _is_under(name: str, key: str) -> bool:
    return f".{name}".startswith(tuple(f".{nest}{key}." for nest in ("", *(f"{each}." for each in _NESTS))))


def _state_dicts(saved: Mapping[Any, Any], nest: str = "") -> Iterator[tuple[str, Weights]]:
    tensors = {name: value for name, value in saved.items() if isinstance(name, str) and isinstance(value, Tensor)}
    nested = {name: value for name, value in saved.items() if isinstance(name, str) and isinstance(value, Mapping)}
    # Extras may lie right among the weights, whose own names have dots.
    is_pure = len(tensors) == len(saved)
    if weights := {name: value for name, value in tensors.items() if is_pure or "." in name}:
        yield nest, weights
    if nest.count(".") < _DEEPEST_NEST:
        for name, value in nested.items():
            yield from _state_dicts(value, f"{nest}.{name}".lstrip("."))


def _is_another_version(one: Weights, other: Weights) -> bool:
    theirs = {bare_key(name): value for name, value in other.items()}
    shared = [(value, theirs[bare_key(name)]) for name, value in one.items() if bare_key(name) in theirs]
    if len(shared) < len(theirs) / 3:  # An average may leave out the buffers, and may have a prefix of its own.
        same_shapes = [value.shape for value in one.values()] == [value.shape for value in other.values()]
        shared = list(zip(one.values(), other.values(), strict=True)) if same_shapes else []
    return any(mine.shape == its.shape and not torch.equal(mine, its.to(mine)) for mine, its in shared)


def _is_averaged_list(name: object, value: object, tensors: int) -> bool:
    lists = value.values() if isinstance(value, Mapping) else [value]
    return bool(_AVERAGED.search(str(name))) and any(
        isinstance(value, Ignored)
        or (isinstance(each, list) and len(each) >= tensors / 3 and all(isinstance(item, Tensor) for item in each))
        for each in lists
    )


def _class_names(path: Path, saved: Mapping[Any, Any]) -> list[str] | None:
    holders = [saved, *(saved[name] for name in ("meta", "hyper_parameters") if isinstance(saved.get(name), Mapping))]
    for key, names in ((key, holder.get(key)) for key in _CLASS_KEYS for holder in holders):
        if isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names):
            return list(names)
        if isinstance(names, Mapping) and names:
            pairs = [pair[::-1] for pair in names.items()] if key in ("class_to_idx", "label2id") else names.items()
            by_output = {str(output): str(name) for output, name in pairs}
            if by_output.keys() != set(map(str, range(len(names)))):
                raise InputError(f"{key} in {path} does not number its classes from 0. Save it without, or mend it.")
            return [by_output[str(output)] for output in range(len(names))]
    return None


def _no_state_dict(path: Path) -> InputError:
    return InputError(
        f"{path} holds no state dict, and a whole model would run code when loaded. "
        "Save it with torch.save(model.state_dict(), path)."
    )
