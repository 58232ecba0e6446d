"""Turns whatever names a model into a Classifier."""

import difflib
import hashlib
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, Self, get_args

import timm
import torch
from torch import Tensor, nn

from tintproof.conditions import Conditions, read_conditions
from tintproof.errors import InputError, reason, some
from tintproof.models import torchvision_models
from tintproof.models.architectures import CIFAR_ARCHITECTURES, timm_config
from tintproof.models.checkpoints import Checkpoint, load_weights, read_checkpoint
from tintproof.models.classes import Classes, read_classes
from tintproof.models.classifier import CallableNetwork, Classifier, copied, unwrapped
from tintproof.models.detections import are_candidates
from tintproof.models.found import Found
from tintproof.models.front_ends import build_front_end
from tintproof.models.onnx_models import read_onnx
from tintproof.models.outputs import Outputs, kind_of
from tintproof.models.preprocessing import Preprocessing
from tintproof.models.store import WEIGHTS, as_stored, folder_around, read_folder, read_hub_model, read_manifest
from tintproof.models.task_choice import Thresholds, require_possible, task_hinted_by, task_named, task_shown_by
from tintproof.models.tflite_models import read_tflite
from tintproof.models.timm_models import describe_timm, download_timm, timm_with_weights, without_head
from tintproof.models.transformers_models import ZeroShot, describe_transformers, is_transformers_model
from tintproof.runtime.files import PathLike, read_toml
from tintproof.runtime.hub import hub_id
from tintproof.tasks import DETECTION, EMBEDDING, MULTI_LABEL, SEGMENTATION

Model = PathLike | nn.Module | Callable[[Tensor], Any]
PreprocessingChoice = Preprocessing | Mapping[str, Any]

_IMAGENET_CLASSES = 1000
_SETTINGS = ("classes", "outputs", "output_name", "weights_key", "transform_input", "task", "thresholds", "prompt")
_AS_A_FUNCTION = "wrap it in a function, as docs/models.md shows"
_OTHER_KINDS = {
    (".keras", ".h5", ".hdf5"): (
        "a Keras model",
        f"Save it with model.export('model.onnx', format='onnx'), or {_AS_A_FUNCTION}",
    ),
    (".pb",): ("a TensorFlow model", "Convert it to .tflite, or to .onnx with tf2onnx"),
    (".mlmodel", ".mlpackage"): ("a Core ML model", f"Give the model that it was converted from, or {_AS_A_FUNCTION}"),
    (".engine", ".plan", ".trt"): (
        "a TensorRT engine",
        f"Give the ONNX file that it was built from, or {_AS_A_FUNCTION}",
    ),
    (".xml",): ("an OpenVINO model", f"Give the model that it was converted from, or {_AS_A_FUNCTION}"),
    (".pt2", ".pte", ".torchscript"): ("an exported program", f"Load it yourself, and {_AS_A_FUNCTION}"),
    (".pkl", ".joblib"): ("a pickle", f"Load it yourself, and {_AS_A_FUNCTION}"),
}


@dataclass(frozen=True)
class _Told:
    """What the user says about a model, in keywords and in a TOML file."""

    weights: Path | None
    preprocessing: dict[str, Any]
    classes: Classes | None = None
    outputs: Outputs | None = None
    output_name: str | None = None
    weights_key: str | None = None
    transform_input: bool | None = None
    task: str | None = None
    thresholds: Thresholds | None = None
    prompt: str | None = None
    conditions: Conditions | None = None

    @classmethod
    def read(cls, weights: PathLike | None, config: PathLike | None, given: dict[str, Any]) -> Self:
        stored = read_toml(Path(config)) if config else {}
        if config and isinstance(names := stored.get("classes"), str) and (Path(config).parent / names).is_file():
            stored["classes"] = Path(config).parent / names
        if not given.keys().isdisjoint(("resize", "crop_fraction")):  # Two ways to say one thing.
            stored = {key: value for key, value in stored.items() if key not in ("resize", "crop_fraction")}
        told = stored | given
        settings = {key: told.pop(key) for key in _SETTINGS if key in told}
        if "conditions" in told:
            settings["conditions"] = read_conditions(told.pop("conditions"), f"In {config}, conditions")
        if settings.get("outputs") not in (None, *get_args(Outputs)):
            raise InputError(f"--outputs is logits or probabilities, not '{settings['outputs']}'.")
        return cls(None if weights is None else folder_around(Path(weights)), told, **settings)

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        if self.weights is None:
            return None
        if self.weights.is_dir():
            read_manifest(self.weights)
        return read_checkpoint(self.weights / WEIGHTS if self.weights.is_dir() else self.weights, self.weights_key)


def load_model(
    model: Model,
    weights: PathLike | None = None,
    *,
    preprocessing: PreprocessingChoice | None = None,
    classes: Classes | None = None,
    outputs: Outputs | None = None,
    output_name: str | None = None,
    weights_key: str | None = None,
    transform_input: bool | None = None,
    task: str | None = None,
    thresholds: Thresholds | None = None,
    prompt: str | None = None,
    config: PathLike | None = None,
) -> Classifier:
    """Load a model that takes RGB images in 0..1. The keywords override what the model carries.

    Args:
        model: A timm name, a hub id, `torchvision:NAME`, a model folder, an ONNX or TFLite file, an nn.Module,
            `package.module:factory`, or a function from normalized images `(N, 3, H, W)` to scores.
        weights: A checkpoint or a model folder, for an architecture, a factory or a module.
        preprocessing: Fields of `Preprocessing`, or `resize` in pixels in place of `crop_fraction`.
        classes: The names of the outputs, in order.
        outputs: Whether the scores are logits or probabilities. The default is to tell from a few images.
        output_name: Which of several outputs holds the scores: its name, or its place from 0.
        weights_key: Which of a checkpoint's sets of weights to take, such as `"state_dict_ema"`.
        transform_input: What torchvision's GoogLeNet or Inception was built with.
        task: `"classification"`, `"multi-label"`, `"embedding"`, `"detection"` or `"segmentation"`, if in doubt.
        thresholds: The probability from which a multi-label model's label counts: one for all, or one for each.
        prompt: For a model like CLIP, the text that stands for a class, with `{}` for its name.
        config: A TOML file that holds any of these keywords, with those of `preprocessing` beside them.
            It may also state the `conditions` that `audit` and `harden` then take as their default.

    Returns:
        The model in evaluation mode. A module passed without `weights` is wrapped as it is, mode and all.
    """
    values = (classes, outputs, output_name, weights_key, transform_input, task, thresholds, prompt)
    keywords = dict(zip(_SETTINGS, values, strict=True))
    given = dict(preprocessing or {}) | {key: value for key, value in keywords.items() if value is not None}
    if isinstance(model, Classifier) and not (weights or config or given):
        return model
    told = _Told.read(weights, config, given)

    if callable(model):
        name = model.name if isinstance(model, Classifier) else getattr(model, "__name__", type(model).__name__)
        sources = list(model.sources) if isinstance(model, Classifier) else []
        found = _from_module(model if isinstance(model, nn.Module) else CallableNetwork(model), told)
    else:
        name = f"{model} ({told.weights.name})" if told.weights else str(model)
        sources = [folder_around(Path(str(model))).resolve()]
        found = _from_name(str(model), told)
    found = _with_the_told_task(_with_what_the_weights_carry(found, told), told, name)

    names = found.classes if told.classes is None else read_classes(told.classes)
    if isinstance(found.network, ZeroShot) and (told.classes or told.prompt):
        found = replace(found, network=found.network.asked_about(names, told.prompt))
    elif told.prompt:
        raise InputError(f"--prompt is for models like CLIP, and {name} is none. Leave it out.")

    classifier = replace(
        found,
        classes=names,
        outputs=told.outputs or found.outputs,
        output_name=told.output_name or found.output_name,
        origin=_origin(found, told),
        conditions=told.conditions or found.conditions,
    ).as_classifier(Preprocessing.resolve(name, found.preprocessing, told.preprocessing), name)
    classifier.sources = (*sources, *found.code, *(Path(each).resolve() for each in (told.weights, config) if each))
    if not callable(model):
        classifier.arguments = [str(model), *_as_arguments({"weights": weights, "config": config} | given)]
    torchvision_models.settle_input_transform(classifier, told.transform_input)
    names_imagenet = told.classes is not None and len(classifier.classes or ()) == _IMAGENET_CLASSES
    if classifier.task is not DETECTION and (not (told.outputs or found.outputs) or names_imagenet):
        _settle_outputs(classifier, told.outputs or found.outputs)
    if classifier.task is DETECTION:
        classifier.preprocessing = _without_a_crop(classifier, {**found.preprocessing, **told.preprocessing})
    return classifier if isinstance(model, nn.Module) and weights is None else classifier.eval()


def _from_name(name: str, told: _Told) -> Found:
    _require_a_known_kind(name)
    if name.endswith(".tflite"):
        return _with_the_told_weights(read_tflite(Path(name)), told)
    is_architecture = ":" not in name and timm.is_model(name) and not name.endswith(".onnx")
    if is_architecture and told.checkpoint:
        return timm_with_weights(name, told.checkpoint, told.preprocessing.get("size"))
    if name.startswith(torchvision_models.PREFIX):
        return torchvision_models.read_torchvision(name, told.checkpoint)
    path = Path(name.removeprefix("local-dir:"))
    if ":" in name and not path.drive and not path.exists() and not hub_id(name):
        network, code = call_factory(name)
        return replace(_from_module(network, told), code=code)
    if path.is_dir() or name.endswith(".onnx"):
        found = read_folder(whole) if (whole := folder_around(path)).is_dir() else read_onnx(path)
        if told.weights and not isinstance(found.network, ZeroShot):
            raise InputError(f"{name} has its own weights. Leave out --weights.")
        return _with_the_told_weights(found, told)
    if is_architecture:
        return download_timm(name)
    if path.is_file():
        read_checkpoint(path, told.weights_key)  # It may have better advice, as for a file of Ultralytics'.
        raise InputError(f"{name} is a file. Name its architecture as the model, and pass it as --weights.")
    if repository := hub_id(name):
        return _with_the_told_weights(read_hub_model(repository), told)
    close = difflib.get_close_matches(name, [*timm.list_pretrained(), *CIFAR_ARCHITECTURES], n=3)
    remedy = f"Did you mean {some(close)}?" if close else "Give a name such as resnet18.a1_in1k, or a folder."
    raise InputError(f"'{name}' is neither a model folder nor a timm name. {remedy}")


def _require_a_known_kind(name: str) -> None:
    if re.match(r"[a-z]+://", name):
        raise InputError(
            f"{name} is an address. Download the file or, for a model on the hub, give its id as owner/name. "
            "For a served model, write a function that calls it, as docs/models.md shows."
        )
    is_saved_model = os.path.isfile(os.path.join(name, "saved_model.pb"))  # noqa: PTH113, PTH118  # They take any text.
    for suffixes, (kind, remedy) in _OTHER_KINDS.items():
        if ":" not in name[2:] and (name.lower().endswith(suffixes) or (is_saved_model and ".pb" in suffixes)):
            raise InputError(f"{name} is {kind}, which tintproof does not read. {remedy}.")


def _from_module(module: nn.Module, told: _Told) -> Found:
    module = copied(unwrapped(module)) if told.weights else unwrapped(module)
    if isinstance(module, Classifier):
        found = Found.in_classifier(module)
    elif is_transformers_model(module):
        found = describe_transformers(module)
    elif torchvision_models.is_detector(module):
        found = torchvision_models.describe_detector(module)
    elif timm_config(module):
        # timm's settings are those of its own weights. Others may have been trained with any.
        found = (
            replace(describe_timm(module), preprocessing={}, classes=None) if told.weights else describe_timm(module)
        )
    else:
        found = Found(module)
    return _with_the_told_weights(found, told)


def _with_the_told_weights(found: Found, told: _Told) -> Found:
    if told.checkpoint:
        if isinstance(found.network, ZeroShot):  # A hardened one comes with its own classes.
            found.network.texts = told.checkpoint.weights.get("texts", found.network.texts).clone()
        load_weights(found.network, told.checkpoint.weights, told.weights)
    return found


def _with_what_the_weights_carry(found: Found, told: _Told) -> Found:
    if not (checkpoint := told.checkpoint):
        return found
    if told.weights and told.weights.is_dir() and (manifest := read_manifest(told.weights)):
        if manifest.torchvision:
            torchvision_models.restore_options(found.network, manifest.torchvision[1])
        return replace(as_stored(found.network, told.weights, manifest), code=found.code)
    shield = build_front_end(checkpoint.shield, checkpoint.path) if checkpoint.shield else found.shield
    return replace(found, shield=shield, classes=checkpoint.classes or found.classes)


def _with_the_told_task(found: Found, told: _Told, name: str) -> Found:
    if told.task is None and told.thresholds is None:
        return found
    wanted, own = told.task or MULTI_LABEL.name, found.task.name if found.task else None
    task = found.task if wanted == own and told.thresholds is None else task_named(wanted, told.thresholds)
    require_possible(name, own, wanted)
    if wanted == EMBEDDING.name != own:
        found = replace(found, network=without_head(found.network), classes=None)
    # Probabilities that do not add up to one pass for a classifier's logits.
    is_unsure = wanted == MULTI_LABEL.name != own and found.outputs == "logits"
    return replace(found, task=task, task_source="your settings", outputs=None if is_unsure else found.outputs)


def _without_a_crop(detector: Classifier, settings: Mapping[str, Any]) -> Preprocessing:
    """A crop would cut off objects that the labels hold."""
    preprocessing = detector.preprocessing
    if "crop_mode" not in settings and not preprocessing.processor:
        working = detector.working_copy(torch.device("cpu"))
        is_a_yolo = are_candidates(working.probe(working.raw_result))
        preprocessing = preprocessing.model_copy(update={"crop_mode": "yolo" if is_a_yolo else "letterbox"})
    is_whole = preprocessing.crop_mode == "squash" or preprocessing.processor
    if preprocessing.crop_fraction != 1 or not (preprocessing.keeps_shape or is_whole):
        raise InputError(
            f"{detector.name} is a detector, and must see all of an image. "
            "Use --crop-mode letterbox, yolo, fit or squash."
        )
    return preprocessing


def _as_arguments(options: Mapping[str, Any]) -> list[str]:
    """As they are typed on the command line."""
    arguments = []
    for key, value in options.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{name}" if value else f"--no-{name}")
        elif value is not None:
            arguments += [f"--{name}", ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)]
    return arguments


def _origin(found: Found, told: _Told) -> str:
    if not found.preprocessing:
        return "your settings"
    return f"{found.origin} and your settings" if told.preprocessing else found.origin


def _settle_outputs(classifier: Classifier, known: Outputs | None) -> None:
    working = classifier.working_copy(torch.device("cpu"))
    if shown := task_shown_by(working, working.probe(working.raw_result)):
        if classifier.task_source is None:
            classifier.task, classifier.task_source = task_named(shown), "its outputs"
        elif shown in (DETECTION.name, SEGMENTATION.name) and classifier.task is not EMBEDDING:
            require_possible(classifier.name, shown, classifier.task.name)
    if classifier.task is DETECTION or classifier.task.needs_gallery:
        return
    working.task = classifier.task
    scores = working.probe()
    classifier.outputs = known or kind_of(scores, classifier.task)
    classifier.task_hint = task_hinted_by(classifier, scores) if scores.ndim == 2 else None
    # TensorFlow's ImageNet models put a background class before the thousand.
    if classifier.classes and len(classifier.classes) == _IMAGENET_CLASSES == scores.shape[1] - 1:
        classifier.classes = ("background", *classifier.classes)


def call_factory(spec: str) -> tuple[nn.Module, list[Path]]:
    """The network, and the user's source files that were read to build it."""
    place, _, name = spec.rpartition(":")
    file = Path(place).resolve() if place.endswith(".py") else None
    try:
        with _importing_from(file.parent if file else Path.cwd(), forget=bool(file)) as neighbors:
            module = _run_file(file) if file else importlib.import_module(place)
            network = getattr(module, name)()
    except Exception as error:  # The user's code may raise anything.
        raise InputError(
            f"The factory {spec} failed ({type(error).__name__}: {reason(error)}). "
            "Name a function or class that builds the network without arguments."
        ) from error
    if not isinstance(network, nn.Module):
        raise InputError(f"The factory {spec} returned a {type(network).__name__}. It must return an nn.Module.")
    own = [Path(module.__file__)] if module.__file__ else []
    return network, sorted({*own, *neighbors}) if file else own


def _run_file(file: Path) -> ModuleType:
    """From its source as it is now, under a name that no other file has."""
    module = ModuleType(f"{file.stem}_{hashlib.sha256(bytes(file)).hexdigest()[:8]}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module


@contextmanager
def _importing_from(folder: Path, forget: bool) -> Iterator[list[Path]]:
    """Find modules as `python file.py` would, and list those that came from the folder.

    With `forget`, Python does not keep them, since another folder's `layers.py` is another module.
    """
    before, files = set(sys.modules), list[Path]()
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield files
    finally:
        sys.path.remove(str(folder))
        for name in set(sys.modules) - before:
            file, top = getattr(sys.modules[name], "__file__", None), folder / name.partition(".")[0]
            places = [file] if isinstance(file, str) else list(vars(sys.modules[name]).get("__path__", ()))
            if any(Path(place).is_relative_to(top) or Path(place) == top.with_suffix(".py") for place in places):
                files += [Path(file)] if file else []
                if forget:
                    del sys.modules[name]
