"""The model folder: its manifest, reading it, and writing it. Folders of timm, transformers and optimum open too."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from pydantic import BaseModel
from torch import Tensor, nn

from tintproof.duplicates import SIGNATURE_BYTES, Signatures, from_bytes
from tintproof.errors import InputError
from tintproof.models.architectures import timm_config
from tintproof.models.checkpoints import (
    CONFIG,
    PEFT_ADVICE,
    PEFT_CONFIG,
    PROCESSOR_CONFIG,
    SHIELD_PREFIX,
    load_weights,
    read_checkpoint,
    write_weights,
)
from tintproof.models.classifier import Classifier, copied, make_pruning_permanent
from tintproof.models.front_ends import build_front_end
from tintproof.models.onnx_models import OnnxNetwork, read_onnx, without_source_paths
from tintproof.models.preprocessing import Preprocessing
from tintproof.models.task_choice import stored_task, task_named
from tintproof.models.timm_models import build_timm, read_timm, write_timm_config
from tintproof.models.torchvision_models import build_torchvision, rebuilding_options
from tintproof.models.transformers_models import (
    build_transformers,
    is_transformers_model,
    read_transformers,
    write_transformers,
    write_transformers_config,
)
from tintproof.runtime.files import read_json, read_stored
from tintproof.runtime.hub import downloading
from tintproof.runtime.output_folders import FolderFormat, files_under, finish_interrupted_write
from tintproof.tasks.base import Outputs

FORMAT_VERSION = 3
MANIFEST, WEIGHTS, ONNX, AUDITS = "tintproof.json", "model.safetensors", "model.onnx", "audits"
# Under the usual names, timm, transformers and ONNX Runtime would open the network and leave its shield behind.
_SHIELDED_CONFIG, _SHIELDED_ONNX = "network.json", "network-without-shield.onnx"
_TRAINING_IMAGES = "training-images.signatures"
# Version 1 had the shield in a file of its own.
_SEPARATE_SHIELD = "shield.safetensors"

# "weights" is a network built by the user's own code, which a folder must never name or run.
Base = Literal["timm", "transformers", "torchvision", "onnx", "weights"]

# Wide enough for another processor's rounding. A wrong network is off by far more.
_TOLERANCE_ON_ANOTHER_MACHINE = 0.02

_TOLERANCE = 1e-3
_LOGITS_STORED = 16


class Manifest(BaseModel):
    format_version: Literal[1, 2, 3]
    base: Base
    torchvision: tuple[str, dict[str, Any]] | None = None
    preprocessing: Preprocessing
    classes: tuple[str, ...] | None
    outputs: Outputs = "logits"
    output_name: str | None = None
    task: str | None = None
    thresholds: tuple[float, ...] | None = None
    shield: bool
    provenance: dict[str, Any]
    # The first logits for two made-up images, which every way of opening the folder must reproduce.
    expected_logits: list[list[float]] | None = None
    files: list[str] = []

    @property
    def config_file(self) -> str:
        return _SHIELDED_CONFIG if self.shield and self.format_version > 1 else CONFIG

    @property
    def onnx_file(self) -> str:
        return _SHIELDED_ONNX if self.shield and self.format_version > 1 else ONNX

    @property
    def shield_file(self) -> str:
        return WEIGHTS if self.format_version > 1 else _SEPARATE_SHIELD

    @property
    def written_files(self) -> list[str]:
        """Version 1 kept no list, but what it wrote follows from its other fields."""
        if self.format_version > 1:
            return self.files
        files = [MANIFEST, ONNX if self.base == "onnx" else WEIGHTS]
        files += [CONFIG] if self.base in ("timm", "transformers") else []
        files += [PROCESSOR_CONFIG] if self.base == "transformers" and self.preprocessing.processor else []
        return [*files, _SEPARATE_SHIELD] if self.shield else files

    @property
    def model_files(self) -> list[str]:
        return [name for name in self.written_files if "/" not in name]


def read_manifest(folder: Path) -> Manifest | None:
    """The folder's manifest, or None if another tool wrote the folder."""
    finish_interrupted_write(folder)
    if (folder / MANIFEST).exists():
        return read_stored(folder / MANIFEST, Manifest, newest=FORMAT_VERSION)
    if any((folder / name).exists() for name in (_SEPARATE_SHIELD, _SHIELDED_CONFIG, _SHIELDED_ONNX)):
        raise InputError(f"{folder} holds a shielded model, but its {MANIFEST} is missing. Copy the whole folder.")
    return None


def _recorded_files(folder: Path) -> list[str]:
    with suppress(InputError):
        manifest = read_stored(folder / MANIFEST, Manifest, newest=FORMAT_VERSION)
        audited = (folder / AUDITS / "compare.html").exists() and manifest.provenance.get("command") == "harden"
        if manifest.format_version > 1 or not audited:
            return manifest.written_files
        runs = [
            f"{run}/{name}" for run in ("before", "after") for name in ("report.json", "report.html", "rows.parquet")
        ]
        return [*manifest.written_files, *(f"{AUDITS}/{name}" for name in (*runs, "compare.html"))]
    return []


MODEL_FOLDER = FolderFormat("model", MANIFEST, _recorded_files)


def read_folder(folder: Path) -> Classifier:
    manifest = read_manifest(folder)
    if manifest is None:
        return _read_foreign(folder)
    if manifest.base == "weights":
        raise InputError(
            f"{folder} holds the weights of a network that your own code builds. "
            f"Name that code as the model: package.module:factory --weights {folder}"
        )
    return as_stored(_rebuilt_network(folder, manifest), folder, manifest)


def folder_around(file: Path) -> Path:
    """The model folder that a file is part of, which may hold a shield for it, or else the file itself."""
    manifest = read_manifest(file.parent) if file.is_file() and file.suffix in (".safetensors", ".onnx") else None
    return file.parent if manifest and file.name in manifest.model_files else file


def _rebuilt_network(folder: Path, manifest: Manifest) -> nn.Module:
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


def as_stored(network: nn.Module, folder: Path, manifest: Manifest) -> Classifier:
    """Put the folder's shield and settings around a network that has its weights, and check that it is the model."""
    shield = None
    if manifest.shield:
        stored = read_checkpoint(folder / manifest.shield_file)
        shield = build_front_end(stored.shield if manifest.format_version > 1 else stored.weights, stored.path)
    model = Classifier(
        network,
        manifest.preprocessing,
        manifest.classes,
        manifest.outputs,
        output_name=manifest.output_name,
        front_end=shield,
        task=task_named(manifest.task, manifest.thresholds) if manifest.task else None,
        origin="the model folder",
    )
    model.is_hardened |= manifest.provenance.get("command") == "harden"
    model.improvement = manifest.provenance.get("improvement")
    model.training_images = _training_images(folder / _TRAINING_IMAGES)
    if manifest.expected_logits:
        expected = torch.tensor(manifest.expected_logits)
        logits = model.working_copy(torch.device("cpu")).sample_logits()
        gap = (logits[:, : expected.shape[1]] - expected).abs().max()
        if not gap <= _TOLERANCE_ON_ANOTHER_MACHINE * max(1, float(expected.abs().max())):
            raise InputError(
                f"With the weights in {folder}, this network does not give the answers that were stored there (logits "
                f"differ by {gap:.2g}). Name the very code that built it, or copy the whole folder again."
            )
    return model


def _training_images(path: Path) -> Signatures | None:
    if not path.exists():
        return None
    if path.stat().st_size % SIGNATURE_BYTES:
        raise InputError(f"{path} is damaged. Restore it, or delete it: the model works without.")
    return from_bytes(path.read_bytes())


def _read_foreign(folder: Path) -> Classifier:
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


def read_hub_model(repository: str) -> Classifier:
    with downloading(repository):
        # A folder of ours comes first, or its shield would be left behind.
        if (stored := _if_present(repository, MANIFEST)) and (manifest := read_manifest(stored.parent)):
            for file in manifest.model_files:
                hf_hub_download(repository, file, revision=stored.parent.name)
            return read_folder(stored.parent)
        if not _if_present(repository, CONFIG) and _if_present(repository, PEFT_CONFIG):
            raise InputError(f"{repository} {PEFT_ADVICE}")
        config = Path(hf_hub_download(repository, CONFIG))
        weights = Path(hf_hub_download(repository, WEIGHTS)) if "architecture" in read_json(config) else None
    return read_timm(config, weights) if weights else read_transformers(repository)


def _if_present(repository: str, file: str) -> Path | None:
    with suppress(EntryNotFoundError):
        return Path(hf_hub_download(repository, file))
    return None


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
            outputs=model.outputs or "logits",
            output_name=model.output_name,
            **stored_task(model),
            shield=model.front_end is not None,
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
        (folder / _TRAINING_IMAGES).write_bytes(np.unique(model.training_images, axis=0).tobytes())
    try:
        if manifest.base == "weights":
            _write_weights(network, model.front_end, folder)
            load_weights(network, read_checkpoint(folder / WEIGHTS).weights, folder / WEIGHTS)
        else:
            make_pruning_permanent(network)
            _write_for_its_library(model, network, folder, manifest)
            network = _rebuilt_network(folder, manifest)
        reopened = as_stored(network, folder, manifest).working_copy(torch.device("cpu"))
        reopened.sample_logits()
    except (ValueError, RuntimeError):  # The library cannot express this network.
        if manifest.base in ("weights", "onnx"):
            raise
        return None
    return reopened


def _write_for_its_library(model: Classifier, network: nn.Module, folder: Path, manifest: Manifest) -> None:
    if isinstance(network, OnnxNetwork):
        (folder / manifest.onnx_file).write_bytes(without_source_paths(network.model))
        if model.front_end is not None:
            _write_weights(nn.Identity(), model.front_end, folder)
    elif manifest.base == "transformers" and model.front_end is None:
        write_transformers(network, model.preprocessing.processor, folder)
    else:
        if manifest.base == "transformers":
            write_transformers_config(network, folder / manifest.config_file)
        elif manifest.base == "timm":
            write_timm_config(model, folder / manifest.config_file)
        _write_weights(network, model.front_end, folder)


def _write_weights(network: nn.Module, shield: nn.Module | None, folder: Path) -> None:
    weights = network.state_dict() | ({} if shield is None else shield.state_dict(prefix=SHIELD_PREFIX))
    write_weights(weights, folder / WEIGHTS)


def _agree(logits: Tensor, expected: Tensor) -> bool:
    scale = max(1, float(expected.abs().max()))
    return logits.shape == expected.shape and torch.allclose(logits, expected, 0, _TOLERANCE * scale)
