"""For each task: what an audit adds to the model's own time, a default audit's verdict, and what hardening wins back.

    python benchmarks/tasks.py DATA [overhead] [verdict] [hardening] [--tasks multi-label embedding detection]

DATA is laid out as CONTRIBUTING.md describes. The detector's verdict and its hardening each take tens of minutes.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from tagger import make_tagger

import tintproof

FOUR_SHIFTS = ["white-balance:kelvin=3000/10000,tint=0", "exposure:stops=-2", "bgr"]
HARSHEST_LAMPS = "white-balance:kelvin=3000,tint=-0.015/0.015"


class Subject(NamedTuple):
    task: str
    model: str | tintproof.Classifier
    images: Path
    timed_images: int


def subject_of(task: str, data: Path, folder: Path) -> Subject:
    if task == "embedding":
        return Subject(task, "facebook/dinov2-small", data / "groceries/photos.zip", 100)
    if task == "detection":
        return Subject(task, "facebook/detr-resnet-50", data / "coco128.zip", 16)
    model, table = make_tagger(data, folder)
    return Subject(task, str(model), table, 419)


def overhead(subject: Subject, folder: Path) -> str:
    """For the large models, the camera suite would take long, and they meet the target without it."""
    lines = [f"Four shifts: {added_time(subject, folder / 'four', attacks=FOUR_SHIFTS)}"]
    if subject.task == "multi-label":
        lines.append(f"The camera suite: {added_time(subject, folder / 'camera', suite='camera')}")
    return " ".join(lines)


def added_time(subject: Subject, out: Path, **shifts: object) -> str:
    """Everything but loading the model counts: decoding, shifting, scoring and the page."""
    model, stamps = tintproof.load_model(subject.model, task=subject.task), []
    model.network.register_forward_pre_hook(lambda *_: stamps.append(time.perf_counter()))
    model.network.register_forward_hook(lambda *_: stamps.append(time.perf_counter()))
    started = time.perf_counter()
    tintproof.audit(model, subject.images, out, limit=subject.timed_images, engine="plain", **shifts)
    seconds = time.perf_counter() - started
    forward = sum(stamps[1::2]) - sum(stamps[::2])
    return f"{forward:.0f} s in the model, and the audit adds {seconds / forward - 1:.0%}."


def verdict(subject: Subject, folder: Path) -> str:
    started = time.perf_counter()
    report = tintproof.audit(subject.model, subject.images, folder / "run")
    return f"{report.verdict.headline} That took {(time.perf_counter() - started) / 60:.1f} minutes."


def hardening(subject: Subject, folder: Path) -> str:
    """With default settings. Where the data has a test split, both models are then scored on all of it."""
    started = time.perf_counter()
    try:
        result = tintproof.harden(subject.model, subject.images, out=folder / "hardened")
    except tintproof.NoSafeModel as refusal:
        return f"{refusal} That took {(time.perf_counter() - started) / 60:.0f} minutes."
    lines = [repr(result), f"That took {(time.perf_counter() - started) / 60:.0f} minutes."]
    for name, model in (("Before", subject.model), ("After", result.model)) if subject.task != "detection" else ():
        report = tintproof.audit(model, subject.images, attacks=HARSHEST_LAMPS)
        scores = [round(100 * row["score"], 1) for row in report.table]
        further = {key: round(each.value, 3) for key, each in report.attacks[HARSHEST_LAMPS].further.items()}
        lines.append(f"{name}: clean and under each lamp {scores}; under the worse one {further}")
    return "\n".join(lines)


if __name__ == "__main__":
    parts = {"overhead": overhead, "verdict": verdict, "hardening": hardening}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--tasks", nargs="+", default=["multi-label", "embedding", "detection"])
    arguments = parser.parse_args()
    for task in arguments.tasks:
        with TemporaryDirectory() as folder:
            subject = subject_of(task, arguments.data, Path(folder))
            for part in arguments.parts:
                print(f"{task}, {part}: {parts[part](subject, Path(folder))}", flush=True)
