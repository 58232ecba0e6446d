"""What an ONNX file from Ultralytics says of itself."""

from collections.abc import Mapping
from pathlib import Path

import yaml
from torch import nn

from tintproof.errors import InputError, reason
from tintproof.models.found import Found
from tintproof.models.task_choice import not_yet
from tintproof.tasks import CLASSIFICATION, DETECTION

_TASKS = {"classify": CLASSIFICATION, "detect": DETECTION}
_OTHER_KINDS = {"segment": "segmentation", "obb": "rotated-box"}


def is_from_ultralytics(metadata: Mapping[str, str]) -> bool:
    return metadata.get("author") == "Ultralytics" and metadata.keys() >= {"task", "names", "imgsz"}


def describe_ultralytics(network: nn.Module, metadata: Mapping[str, str], path: Path) -> Found:
    """They take RGB in 0..1, and normalize nothing."""
    if (kind := metadata["task"]) not in _TASKS:
        raise not_yet(path, _OTHER_KINDS.get(kind, kind))
    try:
        names, size = yaml.safe_load(metadata["names"]), yaml.safe_load(metadata["imgsz"])
        classes = [str(names[number]) for number in range(len(names))]
    except (yaml.YAMLError, LookupError, TypeError) as error:
        raise InputError(f"The metadata of {path} is damaged ({reason(error)}). Export it again.") from error
    preprocessing = {"size": size, "mean": 0, "std": 1}
    return Found(network, preprocessing, classes, origin="its metadata", task=_TASKS[kind])
