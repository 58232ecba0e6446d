"""What an audit adds to a model's own time for each task, and what hardening wins back for an embedding model.

    python benchmarks/tasks.py DATA [multi-label] [embedding] [detection] [hardening]

DATA is laid out as CONTRIBUTING.md describes.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import tintproof

DINO = "facebook/dinov2-small"
# The ResNet was trained with a sigmoid for each class.
SUBJECTS = {
    "multi-label": ("resnet18.a1_in1k", "imagenet-photos", 200),
    "embedding": (DINO, "groceries/photos.zip", 100),
    "detection": ("facebook/detr-resnet-50", "coco128.zip", 32),
}
ATTACKS = ["white-balance:kelvin=3000/10000,tint=0", "exposure:stops=-2", "bgr"]


def overhead(data: Path, task: str) -> str:
    """Everything but loading the model counts: decoding, shifting, scoring and the page."""
    name, images, limit = SUBJECTS[task]
    model, stamps = tintproof.load_model(name, task=task), []
    model.network.register_forward_pre_hook(lambda *_: stamps.append(time.perf_counter()))
    model.network.register_forward_hook(lambda *_: stamps.append(time.perf_counter()))
    with TemporaryDirectory() as folder:
        started = time.perf_counter()
        report = tintproof.audit(
            model, data / images, Path(folder) / "run", attacks=ATTACKS, limit=limit, engine="plain"
        )
        seconds = time.perf_counter() - started
    forward = sum(stamps[1::2]) - sum(stamps[::2])
    added = seconds / forward - 1
    return f"| {task} | {name} | {limit} | {100 * report.clean.score:.1f} | {forward:.0f} s | {added:.0%} |"


def hardening(data: Path) -> str:
    """With default settings, and then under the sweep's harshest lamps, on the whole test split."""
    photos, lamps = data / "groceries/photos.zip", ["white-balance:kelvin=3000,tint=-0.015/0.015"]
    with TemporaryDirectory() as folder:
        started = time.perf_counter()
        result = tintproof.harden(DINO, photos, out=Path(folder) / "model")
        lines = [repr(result), f"That took {(time.perf_counter() - started) / 60:.0f} minutes."]
    for name, model in (("Before", DINO), ("After", result.model)):
        report = tintproof.audit(model, photos, attacks=lamps)
        moved = report.attacks[lamps[0]].further["cosine distance moved"].value
        scores = [round(100 * row["score"], 1) for row in report.table]
        lines.append(f"{name}: clean and under each lamp {scores}; moved {moved:.3f}")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=[*SUBJECTS, "hardening"])
    arguments = parser.parse_args()
    for part in arguments.parts:
        print(hardening(arguments.data) if part == "hardening" else overhead(arguments.data, part), flush=True)
