"""Turns whatever names a model into a Classifier."""

import copy
import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import timm
from torch import nn

from tintproof.errors import InputError, reason, some
from tintproof.models.architectures import CIFAR_ARCHITECTURES, build_for_weights, timm_config
from tintproof.models.checkpoints import load_weights, read_weights
from tintproof.models.classes import CIFAR10, Classes, imagenet_classes, read_classes
from tintproof.models.classifier import Classifier
from tintproof.models.factories import call_factory
from tintproof.models.folder import SHIELD, WEIGHTS, Manifest, read_manifest, read_shield, read_timm_folder
from tintproof.models.preprocessing import Preprocessing, carried_by_timm
from tintproof.models.shield import Shield
from tintproof.runtime.files import PathLike

Model = PathLike | nn.Module
PreprocessingChoice = Preprocessing | Mapping[str, Any]


@dataclass(frozen=True)
class _Found:
    """A network, and what its source says about it."""

    network: nn.Module
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    classes: Sequence[str] | None = None
    shield: Shield | None = None


def load_model(
    model: Model,
    weights: PathLike | None = None,
    *,
    preprocessing: PreprocessingChoice | None = None,
    classes: Classes | None = None,
) -> Classifier:
    """Load a classifier that takes RGB images in 0..1.

    Args:
        model: A timm name, a model folder, an architecture, `package.module:factory`, or an nn.Module.
        weights: A checkpoint or a model folder, for an architecture, a factory or a module.
        preprocessing: Fields of `Preprocessing`. They override what the model carries.
        classes: The names of the outputs, in order. They override what the model carries.

    Returns:
        The model in evaluation mode. A module passed without `weights` is wrapped as it is, mode and all.
    """
    if isinstance(model, Classifier) and weights is None and not preprocessing and classes is None:
        return model
    path = None if weights is None else Path(weights)
    if isinstance(model, nn.Module):
        name = model.name if isinstance(model, Classifier) else type(model).__name__
        sources = list(model.sources) if isinstance(model, Classifier) else []
        found = _from_module(model, path)
    else:
        name = f"{model} ({path.name})" if path else str(model)
        sources = [Path(model).resolve()]
        found = _from_name(str(model), path)
    classifier = Classifier(
        found.network,
        Preprocessing.resolve(name, found.preprocessing, preprocessing),
        found.classes if classes is None else read_classes(classes),
        shield=found.shield,
        name=name,
        sources=[*sources, path.resolve()] if path else sources,
    )
    return classifier if isinstance(model, nn.Module) and path is None else classifier.eval()


def _from_name(name: str, weights: Path | None) -> _Found:
    is_architecture = ":" not in name and timm.is_model(name)
    if Path(name).is_dir() and not (is_architecture and weights):
        if weights:
            raise InputError(f"{name} is a model folder and has its own weights. Leave out --weights.")
        return _from_folder(Path(name))
    if is_architecture:
        return _from_architecture(name, weights) if weights else _from_module(_download(name), None)
    if ":" in name and not Path(name).drive:
        return _from_module(call_factory(name), weights)
    if Path(name).is_file():
        raise InputError(f"{name} is a file. Name its architecture as the model, and pass it as --weights.")
    close = difflib.get_close_matches(name, [*timm.list_pretrained(), *CIFAR_ARCHITECTURES], n=3)
    remedy = f"Did you mean {some(close)}?" if close else "Give a name such as resnet18.a1_in1k, or a folder."
    raise InputError(f"'{name}' is neither a model folder nor a timm name. {remedy}")


def _from_folder(folder: Path) -> _Found:
    manifest = read_manifest(folder)
    if manifest and manifest.base == "weights":
        raise InputError(
            f"{folder} holds the weights of a network that your own code builds. "
            f"Name that code as the model: package.module:factory --weights {folder}"
        )
    network, config = read_timm_folder(folder)
    if manifest:
        return _from_manifest(network, manifest, folder)
    return _Found(network, carried_by_timm(config), _timm_classes(config))


def _from_architecture(name: str, path: Path) -> _Found:
    weights = read_weights(path / WEIGHTS if path.is_dir() else path)
    network = build_for_weights(name, weights)
    load_weights(network, weights, path)
    if path.is_dir() and (manifest := read_manifest(path)):
        return _from_manifest(network, manifest, path)
    carried = carried_by_timm(timm_config(network))
    if name in CIFAR_ARCHITECTURES:
        return _Found(network, carried, CIFAR10 if network.num_classes == len(CIFAR10) else None)
    # A tag, as in resnet18.a1_in1k, names a preprocessing. A bare architecture could have had any.
    return _Found(network, carried if "." in name else {})


def _from_module(module: nn.Module, path: Path | None) -> _Found:
    module = copy.deepcopy(module) if path else module
    if isinstance(module, Classifier):
        found = _Found(module.network, dict(module.preprocessing), module.classes, module.shield)
    else:
        config = {**timm_config(module), "num_classes": getattr(module, "num_classes", None)}
        found = _Found(module, carried_by_timm(config), _timm_classes(config))
    if path is None:
        return found
    load_weights(found.network, read_weights(path / WEIGHTS if path.is_dir() else path), path)
    manifest = read_manifest(path) if path.is_dir() else None
    return _from_manifest(found.network, manifest, path) if manifest else found


def _from_manifest(network: nn.Module, manifest: Manifest, folder: Path) -> _Found:
    shield = read_shield(folder / SHIELD) if manifest.shield else None
    return _Found(network, dict(manifest.preprocessing), manifest.classes, shield)


def _timm_classes(config: Mapping[str, Any]) -> Sequence[str] | None:
    if names := config.get("label_names"):
        return [names[key] for key in sorted(names, key=int)] if isinstance(names, Mapping) else list(names)
    # timm's own weights leave ImageNet's names implied by their number.
    return imagenet_classes(config.get("num_classes") or 0) if config.get("tag") else None


def _download(name: str) -> nn.Module:
    architecture = name.partition(".")[0]
    tagged = timm.list_pretrained(f"{architecture}.*")
    if not tagged:
        raise InputError(f"{name} has no published weights to download. Pass a checkpoint with --weights.")
    if name != architecture and name not in tagged:
        raise InputError(f"timm has no weights named {name}. For {architecture} it has {some(tagged)}.")
    try:
        return timm.create_model(name, pretrained=True)
    except Exception as error:  # The hub client and its HTTP library share no base class.
        raise InputError(
            f"The weights of {name} could not be downloaded from huggingface.co ({reason(error)}). "
            "Check the network, or give a model folder or --weights."
        ) from error
