"""torchvision's models, named as `torchvision:resnet50` or `torchvision:resnet50.IMAGENET1K_V1`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN
from torch import nn
from torchvision import models
from torchvision.models.detection.ssdlite import SSDLiteFeatureExtractorMobileNet, SSDLiteHead
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from tintproof.errors import InputError, reason, some
from tintproof.models.checkpoints import Checkpoint, load_weights
from tintproof.models.classes import imagenet_classes
from tintproof.models.classifier import Classifier
from tintproof.models.preprocessing import MAX_SIDE
from tintproof.tasks import DETECTION, SEGMENTATION

PREFIX = "torchvision:"

# Builders choose these by the weights, so a rebuilt network must be told them.
_WEIGHT_DEPENDENT = ("transform_input", "aux_logits", "image_size")
_FULL_TAIL = 960  # The channels at the end of a MobileNetV3.
_INCEPTIONS = ("googlenet", "inception_v3")
_AUXILIARY_HEADS = {"aux1", "aux2", "AuxLogits"}  # They help in training, and play no part in an answer.


def read_torchvision(spec: str, checkpoint: Checkpoint | None) -> Classifier:
    name, _, tag = spec.removeprefix(PREFIX).partition(".")
    detectors, segmenters = models.list_models(models.detection), models.list_models(models.segmentation)
    if name not in (names := [*models.list_models(models), *detectors, *segmenters]):
        raise InputError(f"torchvision has no model '{name}'. It has {some(names, 8)}.")
    tags = models.get_model_weights(name).__members__
    if (tag := tag.upper()) and tag not in tags:
        raise InputError(f"torchvision has no weights {name}.{tag}. It has {some(tags)}.")
    published = tags[tag or "DEFAULT"]
    origin = f"torchvision's {published.name}"

    if checkpoint is not None and name in detectors:
        return _detector_with_weights(name, checkpoint, published.meta["categories"])
    if checkpoint is not None and name in segmenters:
        return _segmenter_with_weights(name, checkpoint, published, is_tagged=bool(tag))
    if checkpoint is not None:
        network = _with_weights(name, checkpoint)
        if name in _INCEPTIONS:
            network.transform_input = True if tag else None  # None is unknown, until `settle_input_transform`.
        # A tag names a preprocessing. A bare architecture could have had any.
        return Classifier(network, _preprocessing(published) if tag else {}, None, "logits", origin=origin)
    try:
        network = models.get_model(name, weights=published)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"The weights of {spec} could not be downloaded ({reason(error)}). Check the network, or give --weights."
        ) from error
    if name in detectors:
        return describe_detector(network, published.meta["categories"])
    if name in segmenters:
        return _describe_segmenter(network, published, published.meta["categories"])
    network.torchvision_name = name
    return Classifier(network, _preprocessing(published), imagenet_classes(), "logits", origin=origin)


def is_detector(network: nn.Module) -> bool:
    return isinstance(getattr(network, "transform", None), GeneralizedRCNNTransform)


def describe_detector(network: Any, classes: Sequence[str] | None = None) -> Classifier:
    """It normalizes for itself, and its own resize finds nothing left to do."""
    transform = network.transform
    geometry = {"size": (transform.min_size[-1], transform.max_size), "crop_mode": "fit"}
    if transform.fixed_size:
        geometry = {"size": transform.fixed_size[::-1], "crop_mode": "squash"}
    return Classifier(
        network, geometry | {"mean": 0, "std": 1}, classes, "logits", task=DETECTION, task_source="its architecture"
    )


def _detector_with_weights(name: str, checkpoint: Checkpoint, published: Sequence[str]) -> Classifier:
    """Its heads grow in proportion to the number of classes."""

    def built(count: int) -> nn.Module:
        network: nn.Module = models.get_model(name, weights=None, weights_backbone=None, num_classes=count)
        widths = {len(each) for each in checkpoint.weights.values() if each.ndim}
        return _with_the_full_tail(network, count) if name.startswith("ssdlite") and _FULL_TAIL in widths else network

    network = built(len(published))
    sizes = ((len(each), len(checkpoint.weights.get(key, each))) for key, each in network.named_parameters())
    count = next((len(published) * theirs // ours for ours, theirs in sizes if ours != theirs), len(published))
    if count != len(published):
        network = built(count)
    load_weights(network, checkpoint.weights, checkpoint.path)
    return describe_detector(network, published if count == len(published) else None)


def _describe_segmenter(network: nn.Module, published: Any, classes: Sequence[str] | None) -> Classifier:
    """Its preset scales the short side, and crops nothing."""
    preset = published.transforms()
    side = preset.resize_size[0]
    preprocessing = {"size": (side, MAX_SIDE), "crop_mode": "fit", "mean": preset.mean, "std": preset.std}
    return Classifier(
        network, preprocessing, classes, "logits", origin=f"torchvision's {published.name}", task=SEGMENTATION
    )


def _segmenter_with_weights(name: str, checkpoint: Checkpoint, published: Any, is_tagged: bool) -> Classifier:
    weights = {key: value for key, value in checkpoint.weights.items() if "aux_classifier" not in key.split(".")}
    blank = models.get_model(name, weights=None, weights_backbone=None)
    head = [key for key, value in blank.state_dict().items() if value.ndim > 1][-1]
    count = next((len(value) for key, value in weights.items() if f".{key}".endswith(f".{head}")), None)
    network = models.get_model(name, weights=None, weights_backbone=None, num_classes=count)
    load_weights(network, weights, checkpoint.path)
    return (
        _describe_segmenter(network, published, None)
        if is_tagged
        else Classifier(network, outputs="logits", task=SEGMENTATION)
    )


def _with_the_full_tail(ssdlite: Any, class_count: int) -> nn.Module:
    """As torchvision builds it on a pretrained backbone. Without one, it halves the last layers."""
    norm = partial(nn.BatchNorm2d, eps=0.001, momentum=0.03)
    ssdlite.backbone = SSDLiteFeatureExtractorMobileNet(models.mobilenet_v3_large(norm_layer=norm).features, 13, norm)
    widths = [each.shape[1] for each in ssdlite.backbone.eval()(torch.zeros(1, 3, 320, 320)).values()]
    ssdlite.head = SSDLiteHead(widths, ssdlite.anchor_generator.num_anchors_per_location(), class_count, norm)
    network: nn.Module = ssdlite
    return network


def build_torchvision(name: str, options: dict[str, Any]) -> nn.Module:
    allowed = {key: options[key] for key in ("num_classes", *_WEIGHT_DEPENDENT) if key in options}
    quiet = {"init_weights": False} if name in _INCEPTIONS else {}
    network: Any = models.get_model(name, weights=None, **allowed, **quiet)
    network.torchvision_name = name
    built: nn.Module = network
    return built


def rebuilding_options(network: nn.Module) -> tuple[str, dict[str, Any]] | None:
    """The name and options that it was built with, if tintproof built it."""
    if not isinstance(name := getattr(network, "torchvision_name", None), str):
        return None
    options = {key: getattr(network, key) for key in _WEIGHT_DEPENDENT if hasattr(network, key)}
    options["num_classes"] = [len(each) for each in network.parameters() if each.ndim > 1][-1]
    return name, options


def restore_options(network: Any, options: dict[str, Any]) -> None:
    if "transform_input" in options:
        network.transform_input = options["transform_input"]


def settle_input_transform(model: Classifier, told: bool | None) -> None:
    """No state dict records `transform_input`. It only makes sense after ImageNet's normalization."""
    network: Any = model.network
    if getattr(network, "torchvision_name", None) not in _INCEPTIONS:
        if told is not None:
            raise InputError("transform_input is for torchvision:googlenet and torchvision:inception_v3. Leave it out.")
        return
    if told is None and network.transform_input is None and model.preprocessing.mean == IMAGENET_DEFAULT_MEAN:
        raise InputError(
            f"{model.name} may have been built with transform_input, which its weights do not record. Pass "
            "--transform-input if it was fine-tuned from torchvision's weights, and otherwise --no-transform-input."
        )
    network.transform_input = bool(network.transform_input if told is None else told)


def _with_weights(name: str, checkpoint: Checkpoint) -> Any:
    weights = {key: value for key, value in checkpoint.weights.items() if _AUXILIARY_HEADS.isdisjoint(key.split("."))}
    options: dict[str, Any] = {"aux_logits": False} if name in _INCEPTIONS else {}
    # By its name, since safetensors sorts its keys.
    blank = build_torchvision(name, options)
    head = [key for key, value in blank.state_dict().items() if value.ndim > 1][-1]
    if found := [value for key, value in weights.items() if f".{key}".endswith((f".{head}", f".{head}_orig"))]:
        options["num_classes"] = len(found[0])
    network = build_torchvision(name, options)
    load_weights(network, weights, checkpoint.path)
    return network


def _preprocessing(published: Any) -> dict[str, Any]:
    preset = published.transforms()
    return {
        "size": preset.crop_size,
        "mean": preset.mean,
        "std": preset.std,
        # A hair less, so that dividing by it and rounding down gives the resize exactly.
        "crop_fraction": preset.crop_size[0] / preset.resize_size[0] - 1e-9,
        "interpolation": preset.interpolation.value,
    }
