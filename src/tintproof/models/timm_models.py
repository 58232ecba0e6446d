"""timm's networks: published weights, checkpoints, and its folder format."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import timm
from timm.models._hub import save_config_for_hf
from torch import nn

from tintproof.errors import InputError, some
from tintproof.models.architectures import CIFAR_ARCHITECTURES, build_for_weights, build_network, timm_config
from tintproof.models.checkpoints import Checkpoint, load_weights, read_checkpoint
from tintproof.models.classes import CIFAR10, imagenet_classes
from tintproof.models.classifier import Classifier, copied
from tintproof.models.front_ends import build_front_end
from tintproof.models.preprocessing import read_size
from tintproof.runtime.files import read_json
from tintproof.runtime.hub import downloading
from tintproof.tasks import EMBEDDING

_SETTINGS = {
    "input_size": "size",
    "mean": "mean",
    "std": "std",
    "crop_pct": "crop_fraction",
    "crop_mode": "crop_mode",
    "interpolation": "interpolation",
}


def describe_timm(network: nn.Module, config: Mapping[str, Any] | None = None) -> Classifier:
    """Read a `pretrained_cfg`, without the ImageNet defaults that timm would fill its gaps with."""
    config = config or {**timm_config(network), "num_classes": getattr(network, "num_classes", None)}
    carried = {ours: config[theirs] for theirs, ours in _SETTINGS.items() if config.get(theirs)}
    if "size" in carried:
        carried["size"] = carried["size"][-2:]
    origin = f"timm's settings for {tag}" if (tag := config.get("tag")) else "the model"
    if getattr(network, "num_classes", None) == 0:
        return Classifier(
            network, carried, None, "logits", origin=origin, task=EMBEDDING, task_source="its lack of a head"
        )
    return Classifier(network, carried, _classes(config), "logits", origin=origin)


def without_head(network: Any) -> nn.Module:
    """A timm classifier's pooled features. Any other network's outputs are taken as they are."""
    if timm_config(network) and hasattr(network, "reset_classifier"):
        network = copied(network)
        network.reset_classifier(0)
    return cast(nn.Module, network)


def download_timm(name: str) -> Classifier:
    architecture = name.partition(".")[0]
    tagged = timm.list_pretrained(f"{architecture}.*")
    if not tagged:
        raise InputError(f"{name} has no published weights to download. Pass a checkpoint with --weights.")
    if name != architecture and name not in tagged:
        raise InputError(f"timm has no weights named {name}. For {architecture} it has {some(tagged)}.")
    with downloading(f"timm/{name}"):
        return describe_timm(timm.create_model(name, pretrained=True))


def timm_with_weights(name: str, checkpoint: Checkpoint, size: object) -> Classifier:
    network = build_for_weights(name, checkpoint.weights, read_size(size) if size else None)
    load_weights(network, checkpoint.weights, checkpoint.path)
    model = describe_timm(network)
    model.classes = None
    if name in CIFAR_ARCHITECTURES:
        model.classes = CIFAR10 if network.num_classes == len(CIFAR10) else None
        model.origin = "the published CIFAR-10 checkpoints"
    elif "." not in name:  # A tag, as in resnet18.a1_in1k, names a preprocessing. A bare architecture could have any.
        model.known_preprocessing = {}
    return model


def read_timm(config_path: Path, weights_path: Path) -> Classifier:
    stored, checkpoint = read_json(config_path), read_checkpoint(weights_path)
    network = build_timm(stored)
    load_weights(network, checkpoint.weights, weights_path)
    model = describe_timm(network, {**stored.get("pretrained_cfg", {}), **stored})
    if checkpoint.shield:
        model.front_end, model.is_hardened = build_front_end(checkpoint.shield, weights_path), True
    return model


def write_timm_config(model: Classifier, path: Path) -> None:
    data_config = {theirs: getattr(model.preprocessing, ours) for theirs, ours in _SETTINGS.items()}
    data_config["input_size"] = (3, *model.preprocessing.size)
    save_config_for_hf(model.network, str(path), {"label_names": model.classes}, data_config=data_config)
    stored = read_json(path)
    stored["model_args"] = _without_files(stored.get("model_args") or {})
    stored["pretrained_cfg"].pop("file", None)
    path.write_text(json.dumps(stored, indent=2), "utf-8")


def build_timm(stored: Mapping[str, Any]) -> nn.Module:
    """A network with fresh weights, from the contents of a config.json."""
    config = {**stored.get("pretrained_cfg", {}), **stored}
    shape = {key: config[key] for key in ("num_classes", "global_pool") if key in config}
    return build_network(str(config.get("architecture")), **_without_files(shape | (config.get("model_args") or {})))


def _without_files(options: Mapping[str, Any]) -> dict[str, Any]:
    """These would make timm read other files, in ways that we do not control."""
    return {key: value for key, value in options.items() if not key.startswith(("pretrained", "checkpoint", "cache"))}


def _classes(config: Mapping[str, Any]) -> Sequence[str] | None:
    if names := config.get("label_names"):
        return [names[key] for key in sorted(names, key=int)] if isinstance(names, Mapping) else list(names)
    # timm's own weights leave ImageNet's names implied by their number.
    return imagenet_classes(config.get("num_classes") or 0) if config.get("tag") else None
