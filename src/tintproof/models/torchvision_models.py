"""torchvision's classifiers, named as `torchvision:resnet50` or `torchvision:resnet50.IMAGENET1K_V1`."""

from pathlib import Path
from typing import Any

from torch import nn
from torchvision import models

from tintproof.errors import InputError, reason, some
from tintproof.models.checkpoints import Weights, load_weights, same_layout
from tintproof.models.classes import imagenet_classes
from tintproof.models.found import Found

PREFIX = "torchvision:"

# Builders choose these by the weights, so a rebuilt network must be told them.
_WEIGHT_DEPENDENT = ("transform_input", "aux_logits", "image_size")


def read_torchvision(spec: str, weights: Weights | None, source: Path | None) -> Found:
    name, _, tag = spec.removeprefix(PREFIX).partition(".")
    if name not in (names := models.list_models(models)):
        raise InputError(f"torchvision has no classifier '{name}'. It has {some(names, 8)}.")
    tags = models.get_model_weights(name).__members__
    if (tag := tag.upper()) and tag not in tags:
        raise InputError(f"torchvision has no weights {name}.{tag}. It has {some(tags)}.")
    published = tags[tag or "DEFAULT"]

    if weights is not None:
        head = [tensor for tensor in weights.values() if tensor.ndim > 1][-1:]
        network = build_torchvision(name, {"num_classes": len(head[0])} if head else {})
        load_weights(network, weights, source)
        # A tag names a preprocessing. A bare architecture could have had any.
        return Found(network, _preprocessing(published) if tag else {}, None, "logits")
    try:
        network = models.get_model(name, weights=published)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"The weights of {spec} could not be downloaded ({reason(error)}). Check the network, or give --weights."
        ) from error
    network.torchvision_name = name
    return Found(network, _preprocessing(published), imagenet_classes(), "logits")


def build_torchvision(name: str, options: dict[str, Any]) -> nn.Module:
    allowed = {key: options[key] for key in ("num_classes", *_WEIGHT_DEPENDENT) if key in options}
    quiet = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    network: Any = models.get_model(name, weights=None, **allowed, **quiet)
    network.torchvision_name = name
    built: nn.Module = network
    return built


def rebuilding_options(network: nn.Module) -> tuple[str, dict[str, Any]] | None:
    """The name and options that rebuild this very network, if there are any."""
    if not isinstance(name := getattr(network, "torchvision_name", None), str):
        return None
    options = {key: getattr(network, key) for key in _WEIGHT_DEPENDENT if hasattr(network, key)}
    options["num_classes"] = [len(each) for each in network.parameters() if each.ndim > 1][-1]
    return (name, options) if same_layout(build_torchvision(name, options), network) else None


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
