"""The model folder: a manifest, the network in timm's format or as bare weights, and the shield if any."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError
from timm.models._hub import save_config_for_hf
from torch import nn

from tintproof.errors import InputError, reason
from tintproof.models.architectures import build_network, timm_config
from tintproof.models.checkpoints import load_weights, read_weights, write_weights
from tintproof.models.classifier import Classifier
from tintproof.models.preprocessing import Preprocessing
from tintproof.models.shield import Shield
from tintproof.runtime.files import FolderFormat

FORMAT_VERSION = 1
MANIFEST, TIMM_CONFIG, WEIGHTS = "tintproof.json", "config.json", "model.safetensors"
SHIELD, AUDITS = "shield.safetensors", "audits"
MODEL_FOLDER = FolderFormat("model", MANIFEST, (TIMM_CONFIG, WEIGHTS, SHIELD, AUDITS))


class Manifest(BaseModel):
    format_version: Literal[1] = 1
    # "weights": a network built by the user's own code, which a folder must never name or run.
    base: Literal["timm", "weights"]
    preprocessing: Preprocessing
    classes: tuple[str, ...] | None
    shield: bool
    provenance: dict[str, Any]


def write_model(model: Classifier, folder: Path, provenance: dict[str, Any]) -> None:
    from_timm = "architecture" in timm_config(model.network) and _write_timm_config(model, folder)
    write_weights(model.network, folder / WEIGHTS)
    if model.shield is not None:
        write_weights(model.shield, folder / SHIELD)
    manifest = Manifest(
        base="timm" if from_timm else "weights",
        preprocessing=model.preprocessing,
        classes=model.classes,
        shield=model.shield is not None,
        provenance=provenance,
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2), "utf-8")


def read_manifest(folder: Path) -> Manifest | None:
    """The folder's manifest, or None if another tool wrote the folder."""
    if not (folder / MANIFEST).exists():
        return None
    stored = _read_json(folder / MANIFEST)
    if isinstance(version := stored.get("format_version"), int) and version > FORMAT_VERSION:
        raise InputError(f"{folder} has model format {version}, from a newer tintproof. Upgrade to open it.")
    try:
        return Manifest.model_validate(stored)
    except ValidationError as error:
        raise InputError(f"{folder / MANIFEST} is damaged ({reason(error)}). Restore it.") from error


def read_shield(path: Path) -> Shield:
    shield = Shield()
    load_weights(shield, read_weights(path), path)
    return shield.eval()


def read_timm_folder(folder: Path) -> tuple[nn.Module, dict[str, Any]]:
    """Return the network with its weights, and its config as one flat mapping."""
    if not (folder / TIMM_CONFIG).exists():
        raise InputError(f"{folder} is not a model folder: it has no {MANIFEST} or {TIMM_CONFIG}.")
    stored = _read_json(folder / TIMM_CONFIG)
    config = {**stored.get("pretrained_cfg", {}), **stored}
    if "architecture" not in config:
        raise InputError(f"{folder / TIMM_CONFIG} names no timm architecture. Give a folder that timm saved.")
    network = _build(config)
    load_weights(network, read_weights(folder / WEIGHTS), folder / WEIGHTS)
    return network, config


def _build(config: dict[str, Any]) -> nn.Module:
    shape = {key: config[key] for key in ("num_classes", "global_pool") if key in config}
    options = {**shape, **(config.get("model_args") or {})}
    # These would make timm read other files, in ways that we do not control.
    safe = {key: value for key, value in options.items() if not key.startswith(("pretrained", "checkpoint"))}
    return build_network(config["architecture"], **safe)


def _write_timm_config(model: Classifier, folder: Path) -> bool:
    """Write the config if it rebuilds this very network. One that was edited after timm built it may differ."""
    prepared = model.preprocessing
    data_config = {
        "input_size": (3, *prepared.size),
        "mean": prepared.mean,
        "std": prepared.std,
        "crop_pct": prepared.crop_fraction,
        "crop_mode": prepared.crop_mode,
        "interpolation": prepared.interpolation,
    }
    path = folder / TIMM_CONFIG
    try:
        save_config_for_hf(model.network, str(path), {"label_names": model.classes}, data_config=data_config)
        if _layout(_build(_read_json(path))) == _layout(model.network):
            return True
    except ValueError:  # It was built with arguments that JSON cannot hold.
        pass
    path.unlink(missing_ok=True)
    return False


def _layout(network: nn.Module) -> tuple[list[type], dict[str, object]]:
    shapes: dict[str, object] = {key: value.shape for key, value in network.state_dict().items()}
    return [type(module) for module in network.modules()], shapes


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged ({reason(error)}). Restore it.") from error
