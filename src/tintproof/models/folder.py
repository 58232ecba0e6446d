"""Reading a model folder: one of ours, or one that timm, transformers or optimum wrote."""

from pathlib import Path

import torch
from torch import nn

from tintproof.duplicates import SIGNATURE_BYTES, Signatures, from_bytes
from tintproof.errors import InputError
from tintproof.models.checkpoints import PEFT_ADVICE, read_checkpoint
from tintproof.models.found import Found
from tintproof.models.front_end import build_front_end
from tintproof.models.manifest import CONFIG, MANIFEST, PEFT_CONFIG, TRAINING_IMAGES, WEIGHTS, Manifest, read_manifest
from tintproof.models.onnx_models import read_onnx
from tintproof.models.task_choice import task_named
from tintproof.models.timm_models import build_timm, read_timm
from tintproof.models.torchvision_models import build_torchvision
from tintproof.models.transformers_models import build_transformers, read_transformers
from tintproof.models.weights import load_weights
from tintproof.runtime.reading import read_json

# Wide enough for another processor's rounding. A wrong network is off by far more.
_TOLERANCE = 0.02


def read_folder(folder: Path) -> Found:
    manifest = read_manifest(folder)
    if manifest is None:
        return _read_foreign(folder)
    if manifest.base == "weights":
        raise InputError(
            f"{folder} holds the weights of a network that your own code builds. "
            f"Name that code as the model: package.module:factory --weights {folder}"
        )
    return as_stored(rebuilt_network(folder, manifest), folder, manifest)


def folder_around(file: Path) -> Path:
    """The model folder that a file is part of, which may hold a shield for it, or else the file itself."""
    manifest = read_manifest(file.parent) if file.is_file() and file.suffix in (".safetensors", ".onnx") else None
    return file.parent if manifest and file.name in manifest.model_files else file


def rebuilt_network(folder: Path, manifest: Manifest) -> nn.Module:
    if manifest.base == "onnx":
        return read_onnx(folder / manifest.onnx_file).network
    if manifest.base == "transformers" and manifest.config_file == CONFIG:
        return read_transformers(folder).network
    if manifest.torchvision:
        network = build_torchvision(*manifest.torchvision)
    else:
        build = build_timm if manifest.base == "timm" else build_transformers
        network = build(read_json(folder / manifest.config_file))
    load_weights(network, read_checkpoint(folder / WEIGHTS).weights, folder / WEIGHTS)
    return network


def as_stored(network: nn.Module, folder: Path, manifest: Manifest) -> Found:
    """Put the folder's shield and settings around a network that has its weights, and check that it is the model."""
    shield = None
    if manifest.shield:
        stored = read_checkpoint(folder / manifest.shield_file)
        shield = build_front_end(stored.shield if manifest.format_version > 1 else stored.weights, stored.path)
    found = Found(
        network,
        dict(manifest.preprocessing),
        manifest.classes,
        manifest.outputs,
        shield,
        manifest.output_name,
        origin="the model folder",
        is_hardened=manifest.provenance.get("command") == "harden",
        improvement=manifest.provenance.get("improvement"),
        training_images=_training_images(folder / TRAINING_IMAGES),
        task=task_named(manifest.task, manifest.thresholds) if manifest.task else None,
    )
    if manifest.expected_logits:
        expected = torch.tensor(manifest.expected_logits)
        logits = found.as_classifier(manifest.preprocessing).working_copy(torch.device("cpu")).sample_logits()
        gap = (logits[:, : expected.shape[1]] - expected).abs().max()
        if not gap <= _TOLERANCE * max(1, float(expected.abs().max())):
            raise InputError(
                f"With the weights in {folder}, this network does not give the answers that were stored there (logits "
                f"differ by {gap:.2g}). Name the very code that built it, or copy the whole folder again."
            )
    return found


def _training_images(path: Path) -> Signatures | None:
    if not path.exists():
        return None
    if path.stat().st_size % SIGNATURE_BYTES:
        raise InputError(f"{path} is damaged. Restore it, or delete it: the model works without.")
    return from_bytes(path.read_bytes())


def _read_foreign(folder: Path) -> Found:
    if not (folder / CONFIG).exists():
        if (folder / PEFT_CONFIG).exists():
            raise InputError(f"{folder} {PEFT_ADVICE}")
        raise InputError(f"{folder} is not a model folder: it has no {MANIFEST} or {CONFIG}.")
    config = read_json(folder / CONFIG)
    weights = [path for path in (folder / WEIGHTS, folder / "pytorch_model.bin") if path.exists()]
    exported = [path for path in (folder / "model.onnx", folder / "onnx/model.onnx") if path.exists()]
    if exported and not weights and not any(folder.glob("*.index.json")):
        return read_onnx(exported[0])
    if "architecture" not in config or "model_type" in config:
        return read_transformers(folder)
    return read_timm(folder / CONFIG, weights[0] if weights else folder / WEIGHTS)
