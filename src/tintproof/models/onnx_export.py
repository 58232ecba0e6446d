"""One ONNX file with the shield and the normalization inside."""

import importlib.util
import json
import logging
import warnings
from pathlib import Path

import numpy as np
import torch

from tintproof.errors import InputError, reason
from tintproof.models.classifier import Classifier
from tintproof.models.loading import Model, load_model
from tintproof.runtime.files import PathLike, atomic_file, require_free

_TOLERANCE = 1e-3


def export(model: Model, path: PathLike, *, overwrite: bool = False) -> Path:
    """Write a model as ONNX, from float32 `images` `(N, 3, H, W)` in 0..1 to `logits`.

    The file is kept only if ONNX Runtime gives the same logits as PyTorch.
    """
    path = Path(path)
    if path.suffix != ".onnx":
        raise InputError(f"{path} does not end in .onnx. Give the name of the file to write.")
    require_free(path, overwrite)
    if not all(importlib.util.find_spec(name) for name in ("onnx", "onnxscript", "onnxruntime")):
        raise InputError("Exporting needs the onnx extra. In tintproof's folder, run: pip install '.[onnx]'")
    classifier = load_model(model).working_copy(torch.device("cpu"))
    classifier.count_outputs()
    images = _probe_images(classifier)

    program = _trace(classifier, images[:2])
    program.model.metadata_props["classes"] = json.dumps(classifier.classes)
    program.model.metadata_props["resize"] = classifier.preprocessing.model_dump_json(exclude={"mean", "std"})
    # The exporter notes each node's source line, which would publish the user's paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    with atomic_file(path) as draft:
        draft.write_bytes(program.model_proto.SerializeToString())
        _require_agreement(classifier, draft, images)
    return path


def _probe_images(model: Classifier) -> torch.Tensor:
    """Smooth patches of color, which make a shield act, unlike noise."""
    patches = torch.rand(5, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    return torch.nn.functional.interpolate(patches, model.preprocessing.size, mode="bilinear")


def _trace(model: Classifier, images: torch.Tensor) -> torch.onnx.ONNXProgram:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    try:
        logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                model,
                (images,),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = reason(error.__cause__ or error)
        raise InputError(f"{model.name} cannot be expressed in ONNX ({cause}). Serve it with PyTorch.") from error
    finally:
        logger.setLevel(level)
    assert program is not None
    return program


def _require_agreement(model: Classifier, path: Path, images: torch.Tensor) -> None:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (exported,) = session.run(None, {"images": images.numpy()})
    with torch.no_grad():
        expected = model(images).numpy()
    gap = np.abs(exported - expected).max()
    if not gap <= _TOLERANCE * max(1, np.abs(expected).max()):
        raise InputError(f"In ONNX, the logits of {model.name} differ by {gap:.2g}. Serve it with PyTorch.")
