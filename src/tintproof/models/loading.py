"""Turns whatever names a model into a Classifier."""

import difflib
import hashlib
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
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
from tintproof.models.classes import read_classes
from tintproof.models.classifier import CallableNetwork, Classifier, copied, shallow_copy, unwrapped
from tintproof.models.detections import are_candidates
from tintproof.models.front_ends import build_front_end
from tintproof.models.onnx_models import read_onnx
from tintproof.models.preprocessing import Preprocessing
from tintproof.models.store import WEIGHTS, as_stored, folder_around, read_folder, read_hub_model, read_manifest
from tintproof.models.task_choice import kind_of, require_possible, task_hinted_by, task_named, task_shown_by
from tintproof.models.tflite_models import read_tflite
from tintproof.models.timm_models import describe_timm, download_timm, timm_with_weights, without_head
from tintproof.models.transformers_models import ZeroShot, describe_transformers, is_transformers_model
from tintproof.options import ModelOptions, as_arguments, keywords_for, require_known_keywords
from tintproof.runtime.files import PathLike, read_toml
from tintproof.runtime.hub import hub_id
from tintproof.tasks import DETECTION, EMBEDDING, MULTI_LABEL, SEGMENTATION
from tintproof.tasks.base import Outputs

Model = PathLike | nn.Module | Callable[[Tensor], Any]
PreprocessingChoice = Preprocessing | Mapping[str, Any]

_IMAGENET_CLASSES = 1000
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
class _Settings(ModelOptions):
    """What the user says about a model, in keywords and in a TOML file."""

    weights: Path | None = None
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    conditions: Conditions | None = None

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        config = given.get("config")
        stored = read_toml(Path(config)) if config else {}
        if config and isinstance(names := stored.get("classes"), str) and (Path(config).parent / names).is_file():
            stored["classes"] = Path(config).parent / names
        if not given.keys().isdisjoint(("resize", "crop_fraction")):  # Two ways to say one thing.
            stored = {key: value for key, value in stored.items() if key not in ("resize", "crop_fraction")}

        everything = stored | dict(given)
        settings = {key: everything.pop(key) for key in keywords_for(ModelOptions, everything)}
        if "weights" in settings:
            settings["weights"] = folder_around(Path(settings["weights"]))
        if "conditions" in everything:
            settings["conditions"] = read_conditions(everything.pop("conditions"), f"In {config}, conditions")
        if settings.get("outputs") not in (None, *get_args(Outputs)):
            raise InputError(f"--outputs is logits or probabilities, not '{settings['outputs']}'.")
        return cls(preprocessing=everything, **settings)

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        if self.weights is None:
            return None
        if self.weights.is_dir():
            read_manifest(self.weights)
        return read_checkpoint(self.weights / WEIGHTS if self.weights.is_dir() else self.weights, self.weights_key)


def load_model(
    model: Model, weights: PathLike | None = None, *, preprocessing: PreprocessingChoice | None = None, **options: Any
) -> Classifier:
    """Load a model that takes RGB images in 0..1. The keywords override what the model carries.

    Args:
        model: A timm name, a hub id, `torchvision:NAME`, a model folder, an ONNX or TFLite file, an nn.Module,
            `package.module:factory`, or a function from normalized images `(N, 3, H, W)` to scores.
        weights: A checkpoint or a model folder, for an architecture, a factory or a module.
        preprocessing: Fields of `Preprocessing`, or `resize` in pixels in place of `crop_fraction`.
        options: Such as `classes`, `task` or `config`. docs/models.md explains them.

    Returns:
        The model in evaluation mode. A module passed without `weights` is wrapped as it is, mode and all.
    """
    require_known_keywords("load_model", options, ModelOptions)
    given = keywords_for(ModelOptions, options | {"weights": weights}) | dict(preprocessing or {})
    if isinstance(model, Classifier) and not given:
        return model
    settings = _Settings.read(given)

    if callable(model):
        loaded = _from_module(model if isinstance(model, nn.Module) else CallableNetwork(model), settings)
        name = model.name if isinstance(model, Classifier) else getattr(model, "__name__", type(model).__name__)
        paths, arguments = [], []
    else:
        loaded = _from_name(str(model), settings)
        name = f"{model} ({settings.weights.name})" if settings.weights else str(model)
        paths, arguments = [folder_around(Path(str(model)))], [str(model), *as_arguments(given)]
    paths += [Path(each) for each in (settings.weights, settings.config) if each]
    sources = (*loaded.sources, *(path.resolve() for path in paths))

    loaded = _with_what_the_weights_carry(loaded, settings)
    loaded.name, loaded.sources, loaded.arguments = name, sources, arguments
    _override(loaded, settings)
    return loaded if isinstance(model, nn.Module) and weights is None else loaded.eval()


def _override(model: Classifier, settings: _Settings) -> None:
    """Lay the user's settings over what the model carries, and find out what neither says."""
    _override_task(model, settings)
    if settings.classes is not None:
        model.set_classes(read_classes(settings.classes))
    if isinstance(model.network, ZeroShot) and (settings.classes or settings.prompt):
        model.network = model.network.asked_about(model.classes, settings.prompt)
    elif settings.prompt:
        raise InputError(f"--prompt is for models like CLIP, and {model.name} is none. Leave it out.")
    model.outputs = settings.outputs or model.outputs
    model.output_name = settings.output_name or model.output_name
    model.conditions = settings.conditions or model.conditions

    known, given = model.known_preprocessing, settings.preprocessing
    if given:
        model.origin = f"{model.origin} and your settings" if known else "your settings"
    model.set_preprocessing(Preprocessing.resolve(model.name, known, given))
    torchvision_models.settle_input_transform(model, settings.transform_input)

    names_imagenet = settings.classes is not None and len(model.classes or ()) == _IMAGENET_CLASSES
    if model.task is not DETECTION and (not model.outputs or names_imagenet):
        _settle_outputs(model)
    if model.task is DETECTION:
        model.set_preprocessing(_without_a_crop(model, {**known, **given}))
    model.outputs = model.outputs or "logits"


def _from_name(name: str, settings: _Settings) -> Classifier:
    _require_a_known_kind(name)
    if name.endswith(".tflite"):
        return _with_the_given_weights(read_tflite(Path(name)), settings)
    is_architecture = ":" not in name and timm.is_model(name) and not name.endswith(".onnx")
    if is_architecture and settings.checkpoint:
        return timm_with_weights(name, settings.checkpoint, settings.preprocessing.get("size"))
    if name.startswith(torchvision_models.PREFIX):
        return torchvision_models.read_torchvision(name, settings.checkpoint)
    path = Path(name.removeprefix("local-dir:"))
    if ":" in name and not path.drive and not path.exists() and not hub_id(name):
        network, code = _call_factory(name)
        built = _from_module(network, settings)
        built.sources = tuple(code)
        return built
    if path.is_dir() or name.endswith(".onnx"):
        model = read_folder(whole) if (whole := folder_around(path)).is_dir() else read_onnx(path)
        if settings.weights and not isinstance(model.network, ZeroShot):
            raise InputError(f"{name} has its own weights. Leave out --weights.")
        return _with_the_given_weights(model, settings)
    if is_architecture:
        return download_timm(name)
    if path.is_file():
        read_checkpoint(path, settings.weights_key)  # It may have better advice, as for a file of Ultralytics'.
        raise InputError(f"{name} is a file. Name its architecture as the model, and pass it as --weights.")
    if repository := hub_id(name):
        return _with_the_given_weights(read_hub_model(repository), settings)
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


def _from_module(module: nn.Module, settings: _Settings) -> Classifier:
    module = copied(unwrapped(module)) if settings.weights else unwrapped(module)
    if isinstance(module, Classifier):
        model = shallow_copy(module)
    elif is_transformers_model(module):
        model = describe_transformers(module)
    elif torchvision_models.is_detector(module):
        model = torchvision_models.describe_detector(module)
    elif timm_config(module):
        model = describe_timm(module)
        if settings.weights:  # timm's settings are those of its own weights. Others may have been trained with any.
            model.known_preprocessing, model.classes = {}, None
    else:
        model = Classifier(module)
    return _with_the_given_weights(model, settings)


def _with_the_given_weights(model: Classifier, settings: _Settings) -> Classifier:
    if settings.checkpoint:
        if isinstance(model.network, ZeroShot):  # A hardened one comes with its own classes.
            model.network.texts = settings.checkpoint.weights.get("texts", model.network.texts).clone()
        load_weights(model.network, settings.checkpoint.weights, settings.weights)
    return model


def _with_what_the_weights_carry(model: Classifier, settings: _Settings) -> Classifier:
    if not (checkpoint := settings.checkpoint):
        return model
    if settings.weights and settings.weights.is_dir() and (manifest := read_manifest(settings.weights)):
        if manifest.torchvision:
            torchvision_models.restore_options(model.network, manifest.torchvision[1])
        return as_stored(model.network, settings.weights, manifest)
    if checkpoint.shield:
        model.front_end, model.is_hardened = build_front_end(checkpoint.shield, checkpoint.path), True
    model.set_classes(checkpoint.classes or model.classes)
    return model


def _override_task(model: Classifier, settings: _Settings) -> None:
    if settings.task is None and settings.thresholds is None:
        return
    wanted, own = settings.task or MULTI_LABEL.name, model.task.name if model.task_source else None
    if wanted != own or settings.thresholds is not None:
        model.task = task_named(wanted, settings.thresholds)
    model.task_source = "your settings"
    require_possible(model.name, own, wanted)
    if wanted == EMBEDDING.name != own:
        model.network, model.classes = without_head(model.network), None
    # Probabilities that do not add up to one pass for a classifier's logits.
    if wanted == MULTI_LABEL.name != own and model.outputs == "logits":
        model.outputs = None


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


def _settle_outputs(classifier: Classifier) -> None:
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
    classifier.outputs = classifier.outputs or kind_of(scores, classifier.task)
    classifier.task_hint = task_hinted_by(classifier, scores) if scores.ndim == 2 else None
    # TensorFlow's ImageNet models put a background class before the thousand.
    if classifier.classes and len(classifier.classes) == _IMAGENET_CLASSES == scores.shape[1] - 1:
        classifier.classes = ("background", *classifier.classes)


def _call_factory(spec: str) -> tuple[nn.Module, list[Path]]:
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
