"""Writing a model folder. What is written is opened again, and must give the logits of the model in memory."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tintproof.errors import InputError
from tintproof.models.architectures import timm_config
from tintproof.models.checkpoints import read_checkpoint
from tintproof.models.classifier import Classifier
from tintproof.models.copying import copied, make_pruning_permanent
from tintproof.models.folder import as_stored, rebuilt_network
from tintproof.models.manifest import FORMAT_VERSION, MANIFEST, TRAINING_IMAGES, WEIGHTS, Base, Manifest
from tintproof.models.onnx_models import OnnxNetwork, without_source_paths
from tintproof.models.task_choice import stored_task
from tintproof.models.timm_models import write_timm_config
from tintproof.models.torchvision_models import rebuilding_options
from tintproof.models.transformers_models import is_transformers_model, write_transformers, write_transformers_config
from tintproof.models.weights import SHIELD_PREFIX, load_weights, write_weights
from tintproof.runtime.output_folders import files_under

_TOLERANCE = 1e-3
_LOGITS_STORED = 16


def write_model(model: Classifier, folder: Path, provenance: dict[str, Any]) -> None:
    """Write into a folder that holds no files yet.

    A network that its library cannot rebuild, such as one that was edited afterward, is stored as bare weights.
    """
    model = model.working_copy(torch.device("cpu"))
    logits = model.sample_logits()
    # A model that is random, or gives NaN, cannot be checked. Its audit says so.
    is_steady = torch.equal(logits, model.sample_logits())
    for base in dict.fromkeys((_own_base(model.network), "weights")):
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            base=base,
            torchvision=rebuilding_options(model.network) if base == "torchvision" else None,
            preprocessing=model.preprocessing,
            classes=model.classes,
            outputs=model.outputs,
            output_name=model.output_name,
            **stored_task(model),
            shield=model.shield is not None,
            provenance=json.loads(json.dumps(provenance, default=repr)),
        )
        reopened = _written_and_reopened(model, folder, manifest)
        if reopened and (not is_steady or _agree(reopened.sample_logits(), logits)):
            manifest.expected_logits = logits[:, :_LOGITS_STORED].tolist() if is_steady else None
            _write_manifest(manifest, folder)
            return
        for path in filter(Path.is_file, folder.iterdir()):
            path.unlink()
    raise InputError(
        f"{model.name} gives other answers once it is saved and loaded again, so nothing was written. "
        "Keep all that it needs in its state_dict(), as parameters or buffers."
    )


def record_files(folder: Path) -> None:
    """List in the manifest what has been added to the folder since the model was written."""
    _write_manifest(Manifest.model_validate_json((folder / MANIFEST).read_bytes()), folder)


def _write_manifest(manifest: Manifest, folder: Path) -> None:
    manifest.files = sorted({MANIFEST, *files_under(folder)})
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2), "utf-8")


def _own_base(network: nn.Module) -> Base:
    if isinstance(network, OnnxNetwork):
        return "onnx"
    if is_transformers_model(network):
        return "transformers"
    if rebuilding_options(network):
        return "torchvision"
    return "timm" if "architecture" in timm_config(network) else "weights"


def _written_and_reopened(model: Classifier, folder: Path, manifest: Manifest) -> Classifier | None:
    network = copied(model.network).train()  # As `load_weights` expects them.
    if model.training_images is not None:
        # Sorted, so that their order says nothing about the files.
        (folder / TRAINING_IMAGES).write_bytes(np.unique(model.training_images, axis=0).tobytes())
    try:
        if manifest.base == "weights":
            _write_weights(network, model.shield, folder)
            load_weights(network, read_checkpoint(folder / WEIGHTS).weights, folder / WEIGHTS)
        else:
            make_pruning_permanent(network)
            _write_for_its_library(model, network, folder, manifest)
            network = rebuilt_network(folder, manifest)
        reopened = (
            as_stored(network, folder, manifest)
            .as_classifier(model.preprocessing, model.name)
            .working_copy(torch.device("cpu"))
        )
        reopened.sample_logits()
    except (ValueError, RuntimeError):  # The library cannot express this network.
        if manifest.base in ("weights", "onnx"):
            raise
        return None
    return reopened


def _write_for_its_library(model: Classifier, network: nn.Module, folder: Path, manifest: Manifest) -> None:
    if isinstance(network, OnnxNetwork):
        (folder / manifest.onnx_file).write_bytes(without_source_paths(network.model))
        if model.shield is not None:
            _write_weights(nn.Identity(), model.shield, folder)
    elif manifest.base == "transformers" and model.shield is None:
        write_transformers(network, model.preprocessing.processor, folder)
    else:
        if manifest.base == "transformers":
            write_transformers_config(network, folder / manifest.config_file)
        elif manifest.base == "timm":
            write_timm_config(model, folder / manifest.config_file)
        _write_weights(network, model.shield, folder)


def _write_weights(network: nn.Module, shield: nn.Module | None, folder: Path) -> None:
    weights = network.state_dict() | ({} if shield is None else shield.state_dict(prefix=SHIELD_PREFIX))
    write_weights(weights, folder / WEIGHTS)


def _agree(logits: Tensor, expected: Tensor) -> bool:
    scale = max(1, float(expected.abs().max()))
    return logits.shape == expected.shape and torch.allclose(logits, expected, 0, _TOLERANCE * scale)
