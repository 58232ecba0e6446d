"""Weights into a network, strictly, and out of it again."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor, nn

from tintproof.errors import InputError, some

Weights = dict[str, Tensor]

# A shield is stored among its network's weights, so that no loader can take the one without the other.
SHIELD_PREFIX = "tintproof_shield."

_WRAPPERS = ("module", "_orig_mod")
_OLD_DENSENET_KEY = re.compile(r"(denselayer\d+\.(?:norm|relu|conv))\.([12])(?=\.)")
_COUNTERS = ("num_batches_tracked", "n_averaged")  # Predictions do not depend on them.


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


def bare_key(key: str) -> str:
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
    known = {bare_key(key): key for key in wanted}
    bare = {bare_key(key): value for key, value in weights.items()}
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
