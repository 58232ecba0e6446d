"""The model folder: a manifest, the network in its own library's format, and the shield if there is one."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError
from torch import nn

from tintproof.errors import InputError, reason
from tintproof.models.checkpoints import load_weights, read_weights, write_weights
from tintproof.models.classifier import Classifier
from tintproof.models.found import Found
from tintproof.models.onnx_models import OnnxNetwork, read_onnx
from tintproof.models.outputs import Outputs
from tintproof.models.preprocessing import Preprocessing
from tintproof.models.shield import Shield
from tintproof.models.timm_models import read_timm, write_timm_config
from tintproof.models.torchvision_models import build_torchvision, rebuilding_options
from tintproof.models.transformers_models import (
    PROCESSOR_CONFIG,
    is_transformers_model,
    read_transformers,
    write_transformers,
)
from tintproof.runtime.files import FolderFormat
from tintproof.runtime.reading import read_json
from tintproof.runtime.versions import require_known_format

FORMAT_VERSION = 1
MANIFEST, CONFIG, WEIGHTS, ONNX = "tintproof.json", "config.json", "model.safetensors", "model.onnx"
SHIELD, AUDITS = "shield.safetensors", "audits"
MODEL_FOLDER = FolderFormat("model", MANIFEST, (CONFIG, PROCESSOR_CONFIG, WEIGHTS, ONNX, SHIELD, AUDITS))

# "weights" is a network built by the user's own code, which a folder must never name or run.
Base = Literal["timm", "transformers", "torchvision", "onnx", "weights"]


class Manifest(BaseModel):
    format_version: Literal[1] = 1
    base: Base
    torchvision: tuple[str, dict[str, Any]] | None = None
    preprocessing: Preprocessing
    classes: tuple[str, ...] | None
    outputs: Outputs = "logits"
    shield: bool
    provenance: dict[str, Any]

    def around(self, network: nn.Module, folder: Path) -> Found:
        shield = read_shield(folder / SHIELD) if self.shield else None
        return Found(network, dict(self.preprocessing), self.classes, self.outputs, shield)


def write_model(model: Classifier, folder: Path, provenance: dict[str, Any]) -> None:
    torchvision = rebuilding_options(model.network)
    base: Base
    if isinstance(model.network, OnnxNetwork):
        base = "onnx"
        (folder / ONNX).write_bytes(model.network.model)
    elif is_transformers_model(model.network):
        base = "transformers"
        write_transformers(model.network, model.preprocessing.processor, folder)
    else:
        base = "torchvision" if torchvision else "timm" if write_timm_config(model, folder / CONFIG) else "weights"
        write_weights(model.network, folder / WEIGHTS)
    if model.shield is not None:
        write_weights(model.shield, folder / SHIELD)
    manifest = Manifest(
        base=base,
        torchvision=torchvision,
        preprocessing=model.preprocessing,
        classes=model.classes,
        outputs=model.outputs,
        shield=model.shield is not None,
        provenance=provenance,
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2), "utf-8")


def read_folder(folder: Path) -> Found:
    """A folder of ours, of timm's or of transformers'."""
    manifest = read_manifest(folder)
    if manifest is None:
        return _read_configured(folder)
    if manifest.base == "weights":
        raise InputError(
            f"{folder} holds the weights of a network that your own code builds. "
            f"Name that code as the model: package.module:factory --weights {folder}"
        )
    if manifest.torchvision:
        network = build_torchvision(*manifest.torchvision)
        load_weights(network, read_weights(folder / WEIGHTS), folder / WEIGHTS)
    else:
        network = (read_onnx(folder / ONNX) if manifest.base == "onnx" else _read_configured(folder)).network
    return manifest.around(network, folder)


def read_manifest(folder: Path) -> Manifest | None:
    """The folder's manifest, or None if another tool wrote the folder."""
    if not (folder / MANIFEST).exists():
        return None
    stored = read_json(folder / MANIFEST)
    require_known_format(folder, stored.get("format_version"), FORMAT_VERSION)
    try:
        return Manifest.model_validate(stored)
    except ValidationError as error:
        raise InputError(f"{folder / MANIFEST} is damaged ({reason(error)}). Restore it.") from error


def read_shield(path: Path) -> Shield:
    shield = Shield()
    load_weights(shield, read_weights(path), path)
    return shield.eval()


def _read_configured(folder: Path) -> Found:
    if not (folder / CONFIG).exists():
        raise InputError(f"{folder} is not a model folder: it has no {MANIFEST} or {CONFIG}.")
    if "architecture" not in (config := read_json(folder / CONFIG)) or "model_type" in config:
        return read_transformers(folder)
    older = folder / "pytorch_model.bin"
    return read_timm(folder / CONFIG, older if older.exists() and not (folder / WEIGHTS).exists() else folder / WEIGHTS)
