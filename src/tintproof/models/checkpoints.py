"""Reads weights as people save them, strictly and without running any code in them."""

import argparse
import pickle
from collections.abc import Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from tintproof.errors import InputError, reason, some

Weights = dict[str, Tensor]

_NESTS = ("state_dict", "model_state_dict", "model", "net")
_WRAPPERS = ("module", "_orig_mod")
# Plain data that training scripts save beside their weights. None of it runs code when it is loaded.
_HARMLESS: list[Any] = [
    argparse.Namespace,
    *((PurePosixPath, f"{module}.PosixPath") for module in ("pathlib", "pathlib._local")),
    *((PureWindowsPath, f"{module}.WindowsPath") for module in ("pathlib", "pathlib._local")),
    *((np.float64().__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8")),
]


def read_weights(path: Path) -> Weights:
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist. Check the path.")
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals(_HARMLESS):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is not a file of plain weights, and anything else could run code when loaded. "
            "Save them with torch.save(model.state_dict(), path)."
        ) from error
    except Exception as error:  # Both readers raise whatever a damaged file trips them into.
        raise InputError(f"{path} is damaged or not a checkpoint ({reason(error)}). Copy it again.") from error

    while isinstance(saved, Mapping) and (nest := next((key for key in _NESTS if key in saved), None)):
        saved = saved[nest]
    if not isinstance(saved, Mapping) or not saved or not all(isinstance(v, Tensor) for v in saved.values()):
        raise InputError(f"{path} holds no state dict. Save it with torch.save(model.state_dict(), path).")
    return dict(saved)


def load_weights(network: nn.Module, weights: Weights, source: object) -> None:
    """Fill every parameter and buffer, or refuse: a partly loaded model would look like a weak one."""
    wanted = network.state_dict()
    weights = _unwrapped(weights, wanted, source)
    problems = {
        "it lacks": [key for key in wanted if key not in weights and not key.endswith("num_batches_tracked")],
        "the model has no": [key for key in weights if key not in wanted],
        "the shapes differ for": [k for k in wanted if k in weights and weights[k].shape != wanted[k].shape],
    }
    if found := [f"{problem} {some(keys, 2)}" for problem, keys in problems.items() if keys]:
        raise InputError(
            f"{source} does not fit the model: {'; '.join(found)}. Name the architecture that it was saved from."
        )
    network.load_state_dict({**wanted, **weights})


def write_weights(network: nn.Module, path: Path) -> None:
    # Cloned, because safetensors refuses tied and channels-last tensors.
    weights = network.state_dict().items()
    path.write_bytes(save({key: value.cpu().clone(memory_format=torch.contiguous_format) for key, value in weights}))


def same_layout(one: nn.Module, other: nn.Module) -> bool:
    def layout(network: nn.Module) -> object:
        shapes = {key: value.shape for key, value in network.state_dict().items()}
        return [type(module) for module in network.modules()], shapes

    return layout(one) == layout(other)


def _unwrapped(weights: Weights, wanted: Mapping[str, Tensor], source: object) -> Weights:
    """Undo what DataParallel, torch.compile and Lightning put in front of the model's own keys.

    Under Lightning the network is one attribute among others, such as a loss with class weights.
    """
    known = {_bare(key): key for key in wanted}
    bare = {_bare(key): value for key, value in weights.items()}
    if known and (first := next(iter(known))) not in bare:
        prefixes = [key.removesuffix(first) for key in bare if key.endswith(f".{first}")]
        needed = [key for key in known if not key.endswith("num_batches_tracked")]
        prefixes = [prefix for prefix in prefixes if all(prefix + key in bare for key in needed)]
        if len(prefixes) > 1:
            raise InputError(f"{source} holds several such networks ({some(prefixes)}). Save the one to test alone.")
        if prefixes:
            bare = {key.removeprefix(prefixes[0]): value for key, value in bare.items() if key.startswith(prefixes[0])}
    return {known.get(key, key): value for key, value in bare.items()}


def _bare(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)
