"""Turns whatever names a model into a Classifier."""

import copy
import difflib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, get_args

import timm
import torch
from torch import Tensor, nn

from tintproof.errors import InputError, some
from tintproof.models import torchvision_models
from tintproof.models.architectures import CIFAR_ARCHITECTURES, timm_config
from tintproof.models.callables import CallableNetwork
from tintproof.models.checkpoints import Weights, load_weights, read_weights
from tintproof.models.classes import Classes, read_classes
from tintproof.models.classifier import Classifier
from tintproof.models.factories import call_factory
from tintproof.models.folder import WEIGHTS, read_folder, read_manifest
from tintproof.models.found import Found
from tintproof.models.hub import read_hub_model
from tintproof.models.onnx_models import read_onnx
from tintproof.models.outputs import Outputs, kind_of
from tintproof.models.preprocessing import Preprocessing
from tintproof.models.timm_models import describe_timm, download_timm, timm_with_weights
from tintproof.models.transformers_models import describe_transformers, is_transformers_model
from tintproof.runtime.files import PathLike
from tintproof.runtime.reading import hub_id, read_toml

Model = PathLike | nn.Module | Callable[[Tensor], Any]
PreprocessingChoice = Preprocessing | Mapping[str, Any]

_IMAGENET_CLASSES = 1000


def load_model(
    model: Model,
    weights: PathLike | None = None,
    *,
    preprocessing: PreprocessingChoice | None = None,
    classes: Classes | None = None,
    outputs: Outputs | None = None,
    config: PathLike | None = None,
) -> Classifier:
    """Load a classifier that takes RGB images in 0..1. The keywords override what the model carries.

    Args:
        model: A timm name, a hub id, `torchvision:NAME`, a model folder, an ONNX file, `package.module:factory`,
            an nn.Module, or a function from normalized images `(N, 3, H, W)` to scores.
        weights: A checkpoint or a model folder, for an architecture, a factory or a module.
        preprocessing: Fields of `Preprocessing`.
        classes: The names of the outputs, in order.
        outputs: Whether the scores are logits or probabilities. The default is to tell from a few images.
        config: A TOML file that holds `classes`, `outputs` and the fields of `Preprocessing`.

    Returns:
        The model in evaluation mode. A module passed without `weights` is wrapped as it is, mode and all.
    """
    given = (read_toml(Path(config)) if config else {}) | dict(preprocessing or {})
    told_classes, told_outputs = given.pop("classes", None), given.pop("outputs", None)
    classes, outputs = told_classes if classes is None else classes, outputs or told_outputs
    if outputs not in (None, *get_args(Outputs)):
        raise InputError(f"--outputs is logits or probabilities, not '{outputs}'.")
    if isinstance(model, Classifier) and not (weights or given or outputs or classes is not None):
        return model

    path = None if weights is None else Path(weights)
    if callable(model):
        name = model.name if isinstance(model, Classifier) else getattr(model, "__name__", type(model).__name__)
        sources = list(model.sources) if isinstance(model, Classifier) else []
        found = _from_module(model if isinstance(model, nn.Module) else CallableNetwork(model), path)
    else:
        name, sources = f"{model} ({path.name})" if path else str(model), [Path(str(model)).resolve()]
        found = _from_name(str(model), path)
    if path and path.is_dir() and (manifest := read_manifest(path)):
        found = manifest.around(found.network, path)

    classifier = Classifier(
        found.network,
        Preprocessing.resolve(name, found.preprocessing, given),
        found.classes if classes is None else read_classes(classes),
        outputs=outputs or found.outputs or "logits",
        shield=found.shield,
        name=name,
        sources=[*sources, path.resolve()] if path else sources,
    )
    if not (outputs or found.outputs) or (classes is not None and len(classifier.classes or ()) == _IMAGENET_CLASSES):
        _settle_outputs(classifier, outputs or found.outputs)
    return classifier if isinstance(model, nn.Module) and path is None else classifier.eval()


def _from_name(name: str, weights: Path | None) -> Found:
    is_architecture = ":" not in name and timm.is_model(name) and not name.endswith(".onnx")
    if is_architecture and weights:
        return timm_with_weights(name, _weights_at(weights), weights)
    if name.startswith(torchvision_models.PREFIX):
        return torchvision_models.read_torchvision(name, _weights_at(weights) if weights else None, weights)
    if ":" in name and not Path(name).drive and not Path(name).exists() and not hub_id(name):
        return _from_module(call_factory(name), weights)
    if Path(name).is_dir() or name.endswith(".onnx"):
        if weights:
            raise InputError(f"{name} has its own weights. Leave out --weights.")
        return read_folder(Path(name)) if Path(name).is_dir() else read_onnx(Path(name))
    if is_architecture:
        return download_timm(name)
    if Path(name).is_file():
        raise InputError(f"{name} is a file. Name its architecture as the model, and pass it as --weights.")
    if repository := hub_id(name):
        found = read_hub_model(repository)
        if weights:
            load_weights(found.network, _weights_at(weights), weights)
        return found
    close = difflib.get_close_matches(name, [*timm.list_pretrained(), *CIFAR_ARCHITECTURES], n=3)
    remedy = f"Did you mean {some(close)}?" if close else "Give a name such as resnet18.a1_in1k, or a folder."
    raise InputError(f"'{name}' is neither a model folder nor a timm name. {remedy}")


def _from_module(module: nn.Module, weights: Path | None) -> Found:
    module = copy.deepcopy(module) if weights else module
    if isinstance(module, Classifier):
        found = Found(module.network, dict(module.preprocessing), module.classes, module.outputs, module.shield)
    elif is_transformers_model(module):
        found = describe_transformers(module)
    else:
        found = describe_timm(module) if timm_config(module) else Found(module)
    if weights:
        load_weights(found.network, _weights_at(weights), weights)
    return found


def _weights_at(path: Path) -> Weights:
    return read_weights(path / WEIGHTS if path.is_dir() else path)


def _settle_outputs(classifier: Classifier, known: Outputs | None) -> None:
    scores = classifier.working_copy(torch.device("cpu")).probe()
    classifier.outputs = known or kind_of(scores)
    # TensorFlow's ImageNet models put a background class before the thousand.
    if classifier.classes and len(classifier.classes) == _IMAGENET_CLASSES == scores.shape[1] - 1:
        classifier.classes = ("background", *classifier.classes)
