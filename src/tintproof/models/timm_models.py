"""timm's networks: published weights, checkpoints, and its folder format."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import timm
from timm.models._hub import save_config_for_hf
from torch import nn

from tintproof.errors import InputError, reason, some
from tintproof.models.architectures import CIFAR_ARCHITECTURES, build_for_weights, build_network, timm_config
from tintproof.models.checkpoints import Weights, load_weights, read_weights, same_layout
from tintproof.models.classes import CIFAR10, imagenet_classes
from tintproof.models.classifier import Classifier
from tintproof.models.found import Found
from tintproof.runtime.reading import read_json

_SETTINGS = {
    "input_size": "size",
    "mean": "mean",
    "std": "std",
    "crop_pct": "crop_fraction",
    "crop_mode": "crop_mode",
    "interpolation": "interpolation",
}


def describe_timm(network: nn.Module, config: Mapping[str, Any] | None = None) -> Found:
    """Read a `pretrained_cfg`, without the ImageNet defaults that timm would fill its gaps with."""
    config = config or {**timm_config(network), "num_classes": getattr(network, "num_classes", None)}
    carried = {ours: config[theirs] for theirs, ours in _SETTINGS.items() if config.get(theirs)}
    if "size" in carried:
        carried["size"] = carried["size"][-2:]
    return Found(network, carried, _classes(config), "logits")


def download_timm(name: str) -> Found:
    architecture = name.partition(".")[0]
    tagged = timm.list_pretrained(f"{architecture}.*")
    if not tagged:
        raise InputError(f"{name} has no published weights to download. Pass a checkpoint with --weights.")
    if name != architecture and name not in tagged:
        raise InputError(f"timm has no weights named {name}. For {architecture} it has {some(tagged)}.")
    try:
        return describe_timm(timm.create_model(name, pretrained=True))
    except Exception as error:  # The hub client and its HTTP library share no base class.
        raise InputError(
            f"The weights of {name} could not be downloaded from huggingface.co ({reason(error)}). "
            "Check the network, or give a model folder or --weights."
        ) from error


def timm_with_weights(name: str, weights: Weights, source: Path) -> Found:
    network = build_for_weights(name, weights)
    load_weights(network, weights, source)
    carried = describe_timm(network).preprocessing
    if name in CIFAR_ARCHITECTURES:
        return Found(network, carried, CIFAR10 if network.num_classes == len(CIFAR10) else None, "logits")
    # A tag, as in resnet18.a1_in1k, names a preprocessing. A bare architecture could have had any.
    return Found(network, carried if "." in name else {}, None, "logits")


def read_timm(config_path: Path, weights_path: Path) -> Found:
    stored = read_json(config_path)
    config = {**stored.get("pretrained_cfg", {}), **stored}
    network = _build(config)
    load_weights(network, read_weights(weights_path), weights_path)
    return describe_timm(network, config)


def write_timm_config(model: Classifier, path: Path) -> bool:
    """Write the config if it rebuilds this very network. One that was edited after timm built it may differ."""
    if "architecture" not in timm_config(model.network):
        return False
    data_config = {theirs: getattr(model.preprocessing, ours) for theirs, ours in _SETTINGS.items()}
    data_config["input_size"] = (3, *model.preprocessing.size)
    try:
        save_config_for_hf(model.network, str(path), {"label_names": model.classes}, data_config=data_config)
        if same_layout(_build(read_json(path)), model.network):
            return True
    except ValueError:  # It was built with arguments that JSON cannot hold.
        pass
    path.unlink(missing_ok=True)
    return False


def _build(config: Mapping[str, Any]) -> nn.Module:
    shape = {key: config[key] for key in ("num_classes", "global_pool") if key in config}
    options = {**shape, **(config.get("model_args") or {})}
    # These would make timm read other files, in ways that we do not control.
    safe = {key: value for key, value in options.items() if not key.startswith(("pretrained", "checkpoint"))}
    return build_network(config["architecture"], **safe)


def _classes(config: Mapping[str, Any]) -> Sequence[str] | None:
    if names := config.get("label_names"):
        return [names[key] for key in sorted(names, key=int)] if isinstance(names, Mapping) else list(names)
    # timm's own weights leave ImageNet's names implied by their number.
    return imagenet_classes(config.get("num_classes") or 0) if config.get("tag") else None
