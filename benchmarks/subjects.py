"""The model and the images that most benchmarks use. DATA is laid out as CONTRIBUTING.md describes."""

from pathlib import Path

import tintproof
from tintproof.data.imageset import ImageSet

# The ResNet-56 has memorized its training set, so tuning uses the last test rows, and scoring the others.
SCORED_ROWS, DEVELOPMENT_ROWS = range(8000), range(8000, 10_000)
REAL_SHIFTS = {"cards": ("warm", "blue"), "signs": ("dim",), "blood": ("bccd",)}


def resnet56(data: Path) -> tintproof.Classifier:
    return tintproof.load_model("cifar_resnet56", data / "weights/resnet56-4bfd9763.th")


def groceries_model(data: Path) -> tintproof.Classifier:
    folder = data / "groceries"
    return tintproof.load_model("mobilenetv3_small_100", folder / "model.safetensors", config=folder / "model.toml")


def malaria_model(data: Path, period: str) -> tintproof.Classifier:
    folder = data / "malaria"
    return tintproof.load_model(
        f"{folder}/nets.py:build", folder / f"{period}.safetensors", config=folder / "model.toml"
    )


def real_light_model(folder: Path) -> tintproof.Classifier:
    name = f"{folder}/net.py:build" if (folder / "net.py").exists() else "mobilenetv3_small_100"
    return tintproof.load_model(name, folder / "model.safetensors", config=folder / "model.toml")


def cifar_rows(data: Path, rows: range) -> ImageSet:
    return tintproof.load_data(data / "cifar10", "test").take(rows)
