"""ONNX files, run by ONNX Runtime, and what those from tintproof, Ultralytics and optimum say of themselves."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import yaml
from numpy.typing import NDArray
from torch import Tensor, nn
from torchvision.ops import box_convert

from tintproof.errors import InputError, reason, require_extra, some
from tintproof.models.checkpoints import PROCESSOR_CONFIG
from tintproof.models.classifier import Classifier
from tintproof.models.task_choice import not_yet, task_named
from tintproof.models.transformers_models import describe_export
from tintproof.runtime.files import require_known_format
from tintproof.tasks import CLASSIFICATION, DETECTION
from tintproof.tasks.detection import COLUMNS, SCORE

# The key under which an exported file says how to use it.
METADATA_KEY, FORMAT_VERSION = "tintproof", 1
FRONT_END_ALONE = "front_end_alone"

_INPUT_TYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(double)": torch.float64,
    "tensor(uint8)": torch.uint8,
}

_ULTRALYTICS_TASKS = {"classify": CLASSIFICATION, "detect": DETECTION}
_OTHER_KINDS = {"segment": "instance segmentation", "obb": "rotated-box"}


class OnnxNetwork(nn.Module):
    """Takes normalized `(N, 3, H, W)`, whatever layout, type and batch size the file wants. It has no gradients."""

    digest: Tensor

    def __init__(self, model: bytes, name: object) -> None:
        onnxruntime = _onnxruntime()

        super().__init__()
        options = onnxruntime.SessionOptions()
        # Its idle threads would otherwise spin, and take the cores from torch's between calls.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.model = model
        self.session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        # In the state dict, so that the model's fingerprint follows the file.
        self.register_buffer("digest", torch.tensor(list(hashlib.sha256(model).digest())))

        inputs = self.session.get_inputs()
        sides = [side if isinstance(side, int) and side > 0 else None for side in inputs[0].shape] if inputs else []
        if len(sides) == 4 and not any(sides[1::2]):  # optimum leaves even the number of channels open.
            sides[1] = 3
        if len(inputs) != 1 or len(sides) != 4 or 3 not in sides[1::2] or inputs[0].type not in _INPUT_TYPES:
            found = some(f"{each.name}: {each.type} {each.shape}" for each in inputs)
            raise InputError(f"{name} must take one float or uint8 input, (N, 3, H, W) or (N, H, W, 3), not {found}.")
        self.input_name, self.input_type = inputs[0].name, _INPUT_TYPES[inputs[0].type]
        self.batch_size, self.channels_last = sides[0], sides[1] != 3
        self.ultralytics = UltralyticsExport.read(self.session.get_modelmeta().custom_metadata_map, name)
        self.batch_size = self.batch_size or (self.ultralytics.filled_batch if self.ultralytics else None)
        # Dynamic quantization takes its range from the whole batch, so an answer would depend on the other images.
        self._one_at_a_time = b"DynamicQuantize" in model
        self._detects = any("box" in each.name and each.name != "pred_boxes" for each in self.session.get_outputs())
        self.size = sides[1:3] if self.channels_last else sides[2:]

    def as_input(self, images: Tensor) -> Tensor:
        images = images.permute(0, 2, 3, 1) if self.channels_last else images
        return (images.round().clamp(0, 255) if self.input_type == torch.uint8 else images).to(self.input_type)

    def forward(self, images: Tensor) -> Any:
        inputs = self.as_input(images.detach()).cpu().numpy()
        if self._detects:
            return [self._detections(image) for image in inputs]
        step, parts = self.batch_size or (1 if self._one_at_a_time else len(inputs)), []
        for start in range(0, len(inputs), step):
            # A fixed batch is filled up with repeats, whose answers are dropped below.
            part = np.resize(inputs[start : start + step], (step, *inputs.shape[1:]))
            parts.append(self._run(part))
        named = zip(self.session.get_outputs(), zip(*parts, strict=True), strict=True)
        results = {
            output.name: torch.from_numpy(np.concatenate(values)[: len(images)]).float().to(images)
            for output, values in named
            if output.type in _INPUT_TYPES and values[0].ndim
        }
        if self.ultralytics and self.ultralytics.is_rtdetr:
            return self.ultralytics.rows_of(next(iter(results.values())))
        return results

    def _detections(self, image: NDArray[Any]) -> dict[str, Tensor]:
        """One image at a time, since many exports have no batch axis for their boxes."""
        values = self._run(np.resize(image, (self.batch_size or 1, *image.shape)))
        named = dict(zip((output.name for output in self.session.get_outputs()), values, strict=True))
        has_batch_axis = any("box" in name and each.ndim == 3 for name, each in named.items())
        return {
            name: torch.from_numpy(each[0] if has_batch_axis else each).float()
            for name, each in named.items()
            if each.ndim > has_batch_axis
        }

    def _run(self, inputs: NDArray[Any]) -> list[NDArray[Any]]:
        try:
            return list(self.session.run(None, {self.input_name: inputs}))
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise RuntimeError(" ".join(str(error).split())) from error

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A session cannot be copied, and has no state to protect."""
        return self


def _onnxruntime() -> Any:
    """It reports its use over the network, unless it finds this variable when it starts."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def read_onnx(path: Path) -> Classifier:
    require_extra("onnx", f"Reading {path}", "onnx", "onnxruntime")
    import onnx

    if not path.is_file():
        raise InputError(f"{path} does not exist. Check the path.")
    try:
        # By way of onnx, which gathers any weights that are stored beside the file.
        network = OnnxNetwork(onnx.load(path, format="protobuf").SerializeToString(), path)
    except InputError:
        raise
    except Exception as error:  # Neither library has a base class for its errors.
        raise InputError(f"{path} is not a usable ONNX model ({reason(error)}). Export it again.") from error

    metadata = network.session.get_modelmeta().custom_metadata_map
    if METADATA_KEY in metadata:
        return _as_exported(network, path, metadata[METADATA_KEY])
    if network.ultralytics:
        return network.ultralytics.describe(network, network.size if all(network.size) else None)
    for folder in (path.parent, *[path.parent.parent] * (path.parent.name == "onnx")):
        if network.input_name == "pixel_values" and (folder / PROCESSOR_CONFIG).exists():
            return describe_export(network, folder)
    carried: dict[str, Any] = {"size": network.size} if all(network.size) else {}
    if network.input_type == torch.uint8:
        carried |= {"mean": 0, "std": 1, "input_range": 255}
    return Classifier(network, carried)


def is_our_export(path: Path) -> bool:
    import onnx

    with suppress(Exception):  # Any other file raises whatever it trips the parser into.
        stored = onnx.load(path, format="protobuf", load_external_data=False)
        return any(entry.key == METADATA_KEY for entry in stored.metadata_props)
    return False


def without_source_paths(model: bytes) -> bytes:
    """Exporters note each node's source line, which would publish the paths of the user's machine."""
    import onnx

    def clear(holder: Any) -> None:
        for node in holder.node:
            node.ClearField("doc_string")
            node.ClearField("metadata_props")
            for attribute in node.attribute:
                for graph in (attribute.g, *attribute.graphs):
                    clear(graph)

    proto = onnx.load_from_string(model)
    proto.graph.ClearField("metadata_props")
    for holder in (proto.graph, *proto.functions):
        clear(holder)
    return bytes(proto.SerializeToString())


def _as_exported(network: OnnxNetwork, path: Path, metadata: str) -> Classifier:
    try:
        stored = json.loads(metadata)
        require_known_format(path, stored["format_version"], FORMAT_VERSION)
        if stored.get(FRONT_END_ALONE):
            raise InputError(
                f"{path} is a front end alone, and gives no answers. Give the model folder that it is from."
            )
        settings = stored["preprocessing"], stored["classes"], stored["outputs"]
    except (json.JSONDecodeError, LookupError, TypeError) as error:
        raise InputError(f"The tintproof metadata of {path} is damaged ({reason(error)}). Export it again.") from error
    task = task_named(stored["task"], stored.get("thresholds")) if stored.get("task") else None
    model = Classifier(network, *settings, output_name=stored.get("output_name"), task=task, origin="the exported file")
    model.is_hardened = stored.get("hardened", False)
    return model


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

    def describe(self, network: nn.Module, size: Any) -> Classifier:
        """They take RGB in 0..1, and normalize nothing."""
        if self.kind is not None and self.kind not in _ULTRALYTICS_TASKS:
            raise not_yet(self.source, _OTHER_KINDS.get(self.kind, self.kind))
        preprocessing: dict[str, Any] = {"mean": 0, "std": 1}
        if self.size or size:
            preprocessing["size"] = self.size or size
        if self.kind == "detect":
            preprocessing["crop_mode"] = "squash" if self.is_rtdetr else "yolo"
        return Classifier(
            network, preprocessing, self.classes, origin="its metadata", task=_ULTRALYTICS_TASKS.get(str(self.kind))
        )

    def rows_of(self, queries: Tensor) -> Tensor:
        """RT-DETR's boxes are centers and sizes. It gives a score and a class for each, or else every class's score."""
        boxes, rest = box_convert(queries[..., :SCORE], "cxcywh", "xyxy"), queries[..., SCORE:]
        if queries.shape[2] != COLUMNS or rest[..., 1].frac().any():
            scores, labels = rest.max(2)
            rest = torch.stack([scores, labels.to(scores)], 2)
        return torch.cat([boxes, rest], 2)
