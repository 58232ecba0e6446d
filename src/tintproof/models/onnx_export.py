"""One ONNX file with the shield and the normalization inside."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tintproof.errors import InputError, reason, require_extra
from tintproof.models.callables import CallableNetwork
from tintproof.models.classifier import Classifier
from tintproof.models.copying import make_pruning_permanent
from tintproof.models.loading import Model, load_model
from tintproof.models.manifest import ONNX
from tintproof.models.onnx_models import FORMAT_VERSION, METADATA_KEY, OnnxNetwork, is_our_export, without_source_paths
from tintproof.models.task_choice import stored_task
from tintproof.runtime.files import PathLike, atomic_file, require_apart, require_replaceable
from tintproof.tasks import DETECTION

_TOLERANCE = 1e-3
_OLDEST_OPSET = 18  # That torch exports.


def export(model: Model, path: PathLike, *, overwrite: bool = False) -> Path:
    """Write a model as ONNX that takes float32 `images` `(N, 3, H, W)`, RGB in 0..1.

    It gives `logits` or, for a model that was ONNX already, that model's own outputs. The file is kept only if
    ONNX Runtime gives the same answers with it as the model does.
    """
    path = Path(path)
    if path.suffix != ".onnx":
        raise InputError(f"{path} does not end in .onnx. Give the name of the file to write.")
    require_extra("onnx", "Exporting", "onnx", "onnxscript", "onnxruntime")
    classifier = load_model(model).working_copy(torch.device("cpu"))
    require_apart(path, *classifier.sources, *(source / ONNX for source in classifier.sources if _is_onnx(classifier)))
    require_replaceable(path, is_our_export, overwrite)
    make_pruning_permanent(classifier.network)
    if isinstance(classifier.network, CallableNetwork):
        raise InputError(f"{classifier.name} is a Python function, which ONNX cannot hold. Export the model inside it.")
    if classifier.task is DETECTION:
        raise InputError(f"{classifier.name} is a detector, which cannot be exported yet. Serve it with load_model.")
    classifier.count_outputs()

    network, outputs, output_name = classifier.network, classifier.outputs, classifier.output_name
    if isinstance(network, OnnxNetwork):
        proto = _in_front_of(classifier, network)
    else:
        proto, outputs, output_name = _trace(classifier, classifier, "logits", None, None), "logits", None
    # What is left of the preprocessing is the resize. With it, audit needs no options to read the file.
    plain = {"mean": 0, "std": 1, "input_range": 1, "channels": "rgb"}
    usage: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "hardened": classifier.is_hardened,
        "classes": classifier.classes,
        "outputs": outputs,
    }
    usage |= {"output_name": output_name, **stored_task(classifier)}
    usage["preprocessing"] = classifier.preprocessing.model_dump(mode="json") | plain
    others = {entry.key: entry.value for entry in proto.metadata_props}
    del proto.metadata_props[:]
    for key, value in (others | {METADATA_KEY: json.dumps(usage)}).items():
        proto.metadata_props.add(key=key, value=value)

    with atomic_file(path) as draft:
        draft.write_bytes(written := without_source_paths(proto.SerializeToString()))
        resize = classifier.preprocessing.model_validate(usage["preprocessing"])
        exported = Classifier(OnnxNetwork(written, path), resize, outputs=outputs, output_name=output_name)
        exported.task = classifier.task
        _require_agreement(classifier, exported)
    return path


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
    front = _trace(model, _Front(model, network).eval(), "prepared", network.batch_size, max(opset, _OLDEST_OPSET))
    front.ir_version = back.ir_version = max(front.ir_version, back.ir_version)
    # Prefixed, so that no name clashes with one of ours, while the outputs keep theirs.
    back = compose.add_prefix(back, "model/", rename_outputs=False)
    return compose.merge_models(front, back, [("prepared", f"model/{network.input_name}")])


def _trace(model: Classifier, part: nn.Module, output: str, batch_size: int | None, opset: int | None) -> Any:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    try:
        logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                part,
                (model.sample_images(batch_size or 2),),
                input_names=["images"],
                output_names=[output],
                dynamic_shapes=None if batch_size else ({0: torch.export.Dim("batch")},),
                opset_version=opset,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = reason(error.__cause__ or error)
        raise InputError(f"{model.name} cannot be expressed in ONNX ({cause}). Serve it with PyTorch.") from error
    finally:
        logger.setLevel(level)
    assert program is not None
    return program.model_proto


@torch.no_grad()
def _require_agreement(model: Classifier, exported: Classifier) -> None:
    images = model.sample_images(5)
    expected = model(images)
    gap = (exported(images) - expected).abs().max()
    if not gap <= _TOLERANCE * max(1, expected.abs().max()):
        raise InputError(f"In ONNX, the logits of {model.name} differ by {gap:.2g}. Serve it with PyTorch.")
