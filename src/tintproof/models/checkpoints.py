"""Weights as people save them: finding them in a file without running its code, and loading them strictly."""

import pickle
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from tintproof.errors import InputError, reason, some

Weights = dict[str, Tensor]

# A shield is stored among its network's weights, so that no loader can take the one without the other.
SHIELD_PREFIX = "tintproof_shield."

_WRAPPERS = ("module", "_orig_mod")
_OLD_DENSENET_KEY = re.compile(r"(denselayer\d+\.(?:norm|relu|conv))\.([12])(?=\.)")
_COUNTERS = ("num_batches_tracked", "n_averaged")  # Predictions do not depend on them.

_MOST_CLASSES = 300

_NESTS = ("state_dict", "model_state_dict", "model", "net")
_AVERAGED = re.compile(r"(^|[^a-z])(ema|swa|averaged?|shadow)([^a-z]|$)", re.IGNORECASE)
_CLASS_KEYS = ("class_to_idx", "idx_to_class", "label2id", "id2label", "classes", "class_names")
_DEEPEST_NEST = 4

PEFT_ADVICE = "holds a PEFT adapter and not a whole model. Call merge_and_unload() on the model, and save that."

CONFIG, PROCESSOR_CONFIG, PEFT_CONFIG = "config.json", "preprocessor_config.json", "adapter_config.json"


def load_weights(network: nn.Module, weights: Weights, source: object) -> None:
    """Fill every parameter and buffer, or refuse: a partly loaded model would look like a weak one."""
    # Layers such as LoRA's fold their weights on eval(), and checkpoints hold them unfolded.
    was_training = network.training
    wanted = network.train().state_dict()
    weights = {_OLD_DENSENET_KEY.sub(r"\1\2", key): value for key, value in weights.items()}
    weights = _unwrapped(_with_masks_applied(weights, wanted), wanted, source)
    weights = {key: value for key, value in weights.items() if key in wanted or not _is_beside_the_network(key)}
    problems = {
        "it lacks": [key for key in wanted if key not in weights and not key.endswith(_COUNTERS)],
        "the model has no": [key for key in weights if key not in wanted],
        "the shapes differ for": [k for k in wanted if k in weights and weights[k].shape != wanted[k].shape],
    }
    if found := [f"{problem} {some(keys, 2)}" for problem, keys in problems.items() if keys]:
        remedy = "Name the architecture that it was saved from."
        if any("lora_" in key for key in problems["the model has no"]):
            remedy = "It is from a PEFT model: call merge_and_unload() on that, and save the result."
        raise InputError(f"{source} does not fit the model: {'; '.join(found)}. {remedy}")
    wanted.update(weights)  # In place, since it carries the modules' versions.
    network.load_state_dict(wanted)
    network.train(was_training)


def _is_beside_the_network(key: str) -> bool:
    """A LightningModule that is the network itself also stores its loss's and its metrics' buffers."""
    return key.endswith(_COUNTERS) or bool(re.match(r"\w*(loss|criterion|metric)\w*\.", key))


def write_weights(weights: Mapping[str, Tensor], path: Path) -> None:
    # Cloned, because safetensors refuses tied and channels-last tensors.
    plain = {key: value.cpu().clone(memory_format=torch.contiguous_format) for key, value in weights.items()}
    path.write_bytes(save(plain))


def _bare_key(key: str) -> str:
    """Without what DataParallel and torch.compile add."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _with_masks_applied(weights: Weights, wanted: Mapping[str, Tensor]) -> Weights:
    """torch.nn.utils.prune stores `weight_orig` and `weight_mask`. A network that is not pruned takes their product."""
    if any(key.endswith("_orig") for key in wanted):
        return weights
    plain = dict(weights)
    for key in weights:
        if key.endswith("_orig") and (name := key.removesuffix("_orig")) + "_mask" in weights:
            plain[name] = plain.pop(key) * plain.pop(f"{name}_mask")
    return plain


def _unwrapped(weights: Weights, wanted: Mapping[str, Tensor], source: object) -> Weights:
    """Undo what wrappers put in front of the model's own keys.

    Under Lightning the network is one attribute among others, such as a loss with class weights or an average.
    """
    known = {_bare_key(key): key for key in wanted}
    bare = {_bare_key(key): value for key, value in weights.items()}
    needed = [key for key in known if not key.endswith(_COUNTERS)]
    prefixes = [key.removesuffix(needed[0]) for key in bare if needed and f".{key}".endswith(f".{needed[0]}")]
    prefixes = [prefix for prefix in prefixes if all(prefix + key in bare for key in needed)]
    if len(prefixes) > 1:
        names = [prefix.rstrip(".") for prefix in prefixes if prefix]
        raise InputError(
            f"{source} holds several such networks ({some(names)}), such as raw and EMA weights. "
            f"Name the one that you deploy, as in --weights-key {names[-1]}."
        )
    if prefixes:
        bare = {key.removeprefix(prefixes[0]): value for key, value in bare.items() if key.startswith(prefixes[0])}
    return {known.get(key, key): value for key, value in bare.items()}


class Ignored(list[Any]):
    """Takes the place of an object that the file names. The real class is never imported or called."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass

    def __setitem__(self, key: Any, value: Any) -> None:
        """Newer releases of torch raise this themselves."""
        raise pickle.UnpicklingError(f"SETITEM on {type(self)}")


class _AsList:
    """Takes the place of a kind of list, since older releases of torch append only to plain ones."""

    def __new__(cls, *arguments: Any) -> Any:
        return []


class _AsMapping:
    """Takes the place of a kind of dict, which may hold the weights or the class names."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict(*[given for given in arguments if isinstance(given, dict)][:1])


def _load_plain_data(path: Path) -> Any:
    """Each class that torch's safe loader stops at gets a stand-in, and the file is read again."""
    stand_ins: dict[str, type] = {}
    for _ in range(_MOST_CLASSES):
        try:
            with torch.serialization.safe_globals([(kind, name) for name, kind in stand_ins.items()]):
                return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            named = re.search(r"GLOBAL (\S+)", str(error))
            if named and named[1].startswith(("ultralytics.", "models.yolo.")):
                raise InputError(
                    f"{path} is an Ultralytics checkpoint, which runs code when loaded. "
                    f"Run `yolo export model={path} format=onnx`, and give that file."
                ) from error
            if named and named[1] not in stand_ins:
                # torch leaves out the module of a built-in class.
                for name in (named[1], f"builtins.{named[1]}"):
                    stand_ins[name] = type(name, (Ignored,), {"__module__": "stand-in"})
            elif filled := re.search(r"(SETITEM|lists, but).*'stand-in\.(\S+)'", str(error)):
                stand_ins[filled[2]] = _AsMapping if filled[1] == "SETITEM" else _AsList
            else:
                raise _not_plain(path, named and named[1]) from error
        except Exception as error:  # A damaged file raises whatever it trips into.
            raise InputError(f"{path} is damaged or not a checkpoint ({reason(error)}). Copy it again.") from error
    raise _not_plain(path, None)


def _not_plain(path: Path, named: str | None) -> InputError:
    return InputError(
        f"{path} is not a file of plain weights{f' (it names {named})' if named else ''}, and anything else "
        "could run code when loaded. Save them with torch.save(model.state_dict(), path)."
    )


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
        saved = load_file(path) if path.suffix == ".safetensors" else _load_plain_data(path)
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
    theirs = {_bare_key(name): value for name, value in other.items()}
    shared = [(value, theirs[_bare_key(name)]) for name, value in one.items() if _bare_key(name) in theirs]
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
