"""tintproof.json: what a model folder holds, and how the model in it is used."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from tintproof.errors import InputError
from tintproof.models.outputs import Outputs
from tintproof.models.preprocessing import Preprocessing
from tintproof.runtime.output_folders import FolderFormat, finish_interrupted_write
from tintproof.runtime.reading import read_stored

FORMAT_VERSION = 3
MANIFEST, WEIGHTS, AUDITS = "tintproof.json", "model.safetensors", "audits"
CONFIG, PROCESSOR_CONFIG, PEFT_CONFIG, ONNX = (
    "config.json",
    "preprocessor_config.json",
    "adapter_config.json",
    "model.onnx",
)
# Under the usual names, timm, transformers and ONNX Runtime would open the network and leave its shield behind.
SHIELDED_CONFIG, SHIELDED_ONNX = "network.json", "network-without-shield.onnx"
TRAINING_IMAGES = "training-images.signatures"
# Version 1 had the shield in a file of its own.
SEPARATE_SHIELD = "shield.safetensors"

# "weights" is a network built by the user's own code, which a folder must never name or run.
Base = Literal["timm", "transformers", "torchvision", "onnx", "weights"]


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
        return SHIELDED_CONFIG if self.shield and self.format_version > 1 else CONFIG

    @property
    def onnx_file(self) -> str:
        return SHIELDED_ONNX if self.shield and self.format_version > 1 else ONNX

    @property
    def shield_file(self) -> str:
        return WEIGHTS if self.format_version > 1 else SEPARATE_SHIELD

    @property
    def written_files(self) -> list[str]:
        """Version 1 kept no list, but what it wrote follows from its other fields."""
        if self.format_version > 1:
            return self.files
        files = [MANIFEST, ONNX if self.base == "onnx" else WEIGHTS]
        files += [CONFIG] if self.base in ("timm", "transformers") else []
        files += [PROCESSOR_CONFIG] if self.base == "transformers" and self.preprocessing.processor else []
        return [*files, SEPARATE_SHIELD] if self.shield else files

    @property
    def model_files(self) -> list[str]:
        return [name for name in self.written_files if "/" not in name]


def read_manifest(folder: Path) -> Manifest | None:
    """The folder's manifest, or None if another tool wrote the folder."""
    finish_interrupted_write(folder)
    if (folder / MANIFEST).exists():
        return read_stored(folder / MANIFEST, Manifest, newest=FORMAT_VERSION)
    if any((folder / name).exists() for name in (SEPARATE_SHIELD, SHIELDED_CONFIG, SHIELDED_ONNX)):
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
