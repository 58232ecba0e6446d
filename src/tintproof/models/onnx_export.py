"""One ONNX file with the shield and the normalization inside, or with a front end alone."""

import json
import logging
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tintproof.errors import InputError, reason, require_extra
from tintproof.models.classifier import CallableNetwork, Classifier, make_pruning_permanent
from tintproof.models.loading import Model, load_model
from tintproof.models.onnx_models import (
    FORMAT_VERSION,
    FRONT_END_ALONE,
    METADATA_KEY,
    OnnxNetwork,
    is_our_export,
    without_source_paths,
)
from tintproof.models.preprocessing import Preprocessing
from tintproof.models.store import ONNX
from tintproof.models.task_choice import stored_task
from tintproof.models.tflite_models import TfliteNetwork
from tintproof.runtime.files import PathLike, atomic_file, require_apart, require_replaceable
from tintproof.tasks import DETECTION

_TOLERANCE = 1e-3
_OLDEST_OPSET = 18  # That torch exports.
_BATCH, _ANY_SIZE = {0: "batch"}, {0: "batch", 2: "height", 3: "width"}


def export(model: Model, path: PathLike, *, front_end: bool = False, overwrite: bool = False) -> Path:
    """Write a model as ONNX that takes float32 `images` `(N, 3, H, W)`, RGB in 0..1.

    It gives `logits` or, for a model that was ONNX already, that model's own outputs. The file is kept only if
    ONNX Runtime gives the same answers with it as the model does.

    Args:
        front_end: Write only a hardened model's color correction. It takes any size, and gives `corrected` images.
    """
    path = Path(path)
    if path.suffix != ".onnx":
        raise InputError(f"{path} does not end in .onnx. Give the name of the file to write.")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # The exporter may import ONNX Runtime before we do.
    require_extra("onnx", "Exporting", "onnx", "onnxscript", "onnxruntime")
    classifier = load_model(model).working_copy(torch.device("cpu"))
    require_apart(path, *classifier.sources, *(source / ONNX for source in classifier.sources if _is_onnx(classifier)))
    require_replaceable(path, is_our_export, overwrite)
    with atomic_file(path) as draft:
        draft.write_bytes((_front_end_alone if front_end else _whole)(classifier))
    return path


def _whole(model: Classifier) -> bytes:
    if model.task is DETECTION:
        raise InputError(f"{model.name} is a detector, which cannot be exported whole. {_way_out(model)}")
    if isinstance(model.network, CallableNetwork | TfliteNetwork):
        raise InputError(
            f"{model.name} is a Python function or a TFLite file, which ONNX cannot hold. {_way_out(model)}"
        )
    make_pruning_permanent(model.network)
    model.count_outputs()

    network, outputs, output_name = model.network, model.outputs or "logits", model.output_name
    if isinstance(network, OnnxNetwork):
        proto = _in_front_of(model, network)
    else:
        proto, outputs, output_name = _trace(model, model, "logits", model.sample_images(), _BATCH), "logits", None
    # What is left of the preprocessing is the resize. With it, audit needs no options to read the file.
    resize = model.preprocessing.model_dump(mode="json") | {"mean": 0, "std": 1, "input_range": 1, "channels": "rgb"}
    written = _with_usage(
        proto,
        hardened=model.is_hardened,
        classes=model.classes,
        outputs=outputs,
        output_name=output_name,
        preprocessing=resize,
        **stored_task(model),
    )
    exported = Classifier(
        OnnxNetwork(written, model.name), Preprocessing.model_validate(resize), outputs=outputs, output_name=output_name
    )
    exported.task = model.task
    _require_agreement(model, model, exported, model.sample_images(5))
    return written


def _front_end_alone(model: Classifier) -> bytes:
    if model.front_end is None:
        raise InputError(f"{model.name} has no front end. Give a folder that `harden --method shield` wrote.")
    images = model.sample_images(5)
    # Unequal sides, or the exporter would take them for one length.
    traced_on, checked_on = (F.interpolate(images, size, mode="bilinear") for size in ((48, 64), (75, 50)))
    proto = _trace(model, model.front_end, "corrected", traced_on, _ANY_SIZE)
    written = _with_usage(proto, **{FRONT_END_ALONE: True})
    exported = OnnxNetwork(written, model.name)
    _require_agreement(model, model.front_end, lambda images: exported(images)["corrected"], checked_on)
    return written


def _way_out(model: Classifier) -> str:
    if model.front_end is None:
        return "Serve it as it is."
    return "Serve it with load_model, or pass --front-end to export what goes in front of it."


def _with_usage(proto: Any, **usage: Any) -> bytes:
    others = {entry.key: entry.value for entry in proto.metadata_props}
    del proto.metadata_props[:]
    for key, value in (others | {METADATA_KEY: json.dumps({"format_version": FORMAT_VERSION, **usage})}).items():
        proto.metadata_props.add(key=key, value=value)
    return without_source_paths(proto.SerializeToString())


def _is_onnx(model: Classifier) -> bool:
    return isinstance(model.network, OnnxNetwork)


class _Front(nn.Module):
    """All that happens before an ONNX network."""

    def __init__(self, model: Classifier, network: OnnxNetwork) -> None:
        super().__init__()
        self.model, self.network = model, network

    def forward(self, images: Tensor) -> Tensor:
        return self.network.as_input(self.model.network_input(images))


def _in_front_of(model: Classifier, network: OnnxNetwork) -> Any:
    from onnx import compose, load_from_string, version_converter

    back = load_from_string(network.model)
    opset = max(entry.version for entry in back.opset_import if entry.domain in ("", "ai.onnx"))
    try:
        back = back if opset >= _OLDEST_OPSET else version_converter.convert_version(back, _OLDEST_OPSET)
    except RuntimeError as error:
        raise InputError(f"{model.name} cannot be upgraded ({reason(error)}). Export it at opset 18.") from error
    images, free_axes = model.sample_images(network.batch_size or 2), {} if network.batch_size else _BATCH
    front = _trace(model, _Front(model, network).eval(), "prepared", images, free_axes, max(opset, _OLDEST_OPSET))
    front.ir_version = back.ir_version = max(front.ir_version, back.ir_version)
    # Prefixed, so that no name clashes with one of ours, while the outputs keep theirs.
    back = compose.add_prefix(back, "model/", rename_outputs=False)
    return compose.merge_models(front, back, [("prepared", f"model/{network.input_name}")])


def _trace(
    model: Classifier, part: nn.Module, output: str, images: Tensor, free_axes: dict[int, str], opset: int | None = None
) -> Any:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    try:
        logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                part,
                (images,),
                input_names=["images"],
                output_names=[output],
                dynamic_shapes=(free_axes,) if free_axes else None,
                opset_version=opset,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = reason(error.__cause__ or error)
        raise InputError(f"{model.name} cannot be expressed in ONNX ({cause}). {_way_out(model)}") from error
    finally:
        logger.setLevel(level)
    assert program is not None
    return program.model_proto


@torch.no_grad()
def _require_agreement(
    model: Classifier, part: nn.Module, exported: Callable[[Tensor], Tensor], images: Tensor
) -> None:
    expected = part(images)
    gap = (exported(images) - expected).abs().max()
    if not gap <= _TOLERANCE * max(1, expected.abs().max()):
        raise InputError(f"In ONNX, the outputs of {model.name} differ by {gap:.2g}. Serve it with PyTorch.")
