"""What an ONNX file from Ultralytics or YOLOv5 says of itself."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
import yaml
from torch import Tensor, nn
from torchvision.ops import box_convert

from tintproof.errors import InputError, reason
from tintproof.models.found import Found
from tintproof.models.task_choice import not_yet
from tintproof.tasks import CLASSIFICATION, DETECTION
from tintproof.tasks.boxes import COLUMNS, SCORE

_TASKS = {"classify": CLASSIFICATION, "detect": DETECTION}
_OTHER_KINDS = {"segment": "instance segmentation", "obb": "rotated-box"}


@dataclass(frozen=True)
class UltralyticsExport:
    source: object
    kind: str | None  # YOLOv5 does not say.
    classes: list[str]
    size: list[int] | None
    is_rtdetr: bool
    filled_batch: int | None  # Suppression inside a file fills only so many images, even where its batch is free.

    @classmethod
    def read(cls, metadata: Mapping[str, str], source: object) -> Self | None:
        if "names" not in metadata or not (metadata.get("author") == "Ultralytics" or "stride" in metadata):
            return None
        try:
            names, size, options = (yaml.safe_load(metadata.get(key, "{}")) for key in ("names", "imgsz", "args"))
            classes = [str(names[number]) for number in range(len(names))]
            filled_batch = int(metadata.get("batch", 1)) if options.get("nms") else None
        except (yaml.YAMLError, LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"The metadata of {source} is damaged ({reason(error)}). Export it again.") from error
        told = f"{metadata.get('head')} {metadata.get('description')}".lower().replace("-", "")
        return cls(source, metadata.get("task"), classes, size or None, "rtdetr" in told, filled_batch)

    def describe(self, network: nn.Module, size: Any) -> Found:
        """They take RGB in 0..1, and normalize nothing."""
        if self.kind is not None and self.kind not in _TASKS:
            raise not_yet(self.source, _OTHER_KINDS.get(self.kind, self.kind))
        preprocessing = {"size": self.size or size, "mean": 0, "std": 1} if self.size or size else {"mean": 0, "std": 1}
        if self.kind == "detect":
            preprocessing["crop_mode"] = "squash" if self.is_rtdetr else "yolo"
        return Found(network, preprocessing, self.classes, origin="its metadata", task=_TASKS.get(str(self.kind)))

    def rows_of(self, queries: Tensor) -> Tensor:
        """RT-DETR's boxes are centers and sizes. It gives a score and a class for each, or else every class's score."""
        boxes, rest = box_convert(queries[..., :SCORE], "cxcywh", "xyxy"), queries[..., SCORE:]
        if queries.shape[2] != COLUMNS or rest[..., 1].frac().any():
            scores, labels = rest.max(2)
            rest = torch.stack([scores, labels.to(scores)], 2)
        return torch.cat([boxes, rest], 2)
