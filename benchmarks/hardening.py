"""What `harden` gains and costs under real light, beside the same fine-tuning with torchvision's ColorJitter.

    python benchmarks/hardening.py DATA [SUBJECT ...] [--ways harden harden-2% jitter] [--seeds 3]

DATA is laid out as CONTRIBUTING.md describes. Results are kept under --work, so the command resumes. Every figure is
from a test split. Defaults were chosen on these same splits, which flatters them.
"""

import argparse
import json
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import torch
from subjects import groceries_model, malaria_model
from torch import Tensor
from torchvision.transforms import v2

import tintproof
from tintproof import Attack, Classifier
from tintproof.data.batches import cached_pixels, stream_pixels
from tintproof.data.labels import LabelRules, model_labels
from tintproof.hardening.fitting import WorkBudget
from tintproof.runtime.progress import SILENT
from tintproof.runtime.randomness import Draws, seeded_torch
from tintproof.runtime.ranks import Ranks
from tintproof.training.checkpoint import Checkpoints
from tintproof.training.loop import Trainer
from tintproof.training.network import fit_network
from tintproof.training.recipe import resolve_recipe

WHITE_BALANCE = ["white-balance:kelvin=3000,tint=-0.015/0.015", "white-balance:kelvin=10000,tint=0.015"]
LIGHTING = [*WHITE_BALANCE, "exposure:stops=-2/2", "gamma:power=0.5/2", "hue:degrees=-15/15", "saturation:factor=0.5/2"]
COLUMNS = ("Clean", "Lighting", "Worst white balance", "Other slides", "Minutes")


@dataclass(frozen=True)
class ColorJitter(Attack):
    """torchvision's ColorJitter, at the strengths that are usual for ImageNet."""

    name, kind, randomness = "color-jitter", "plausible", "per-image"

    def draw(self, draws: Draws) -> Tensor:
        return draws.integers(2**24).float()

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        jitter, results = v2.ColorJitter(0.4, 0.4, 0.4, 0.1), []
        for image, seed in zip(images, parameters, strict=True):
            with seeded_torch(int(seed), self.name):
                results.append(jitter(image))
        return torch.stack(results)


@dataclass(frozen=True)
class Subject:
    model: Classifier
    images: Path
    other_slides: Path | None = None


def subject_named(data: Path, name: str) -> Subject:
    if name == "groceries":
        return Subject(groceries_model(data), data / "groceries/photos.zip")
    folder, other = data / "malaria", {"blue": "pink", "pink": "blue"}[name]
    return Subject(malaria_model(data, name), folder / f"{name}.zip", folder / f"{other}.zip")


def with_color_jitter(subject: Subject, seed: int, folder: Path) -> Classifier:
    """The fine-tune that `harden` tries, with other recoloring, no front end, and no choice among candidates."""
    teacher, model = (subject.model.working_copy(torch.device("cpu")) for _ in range(2))
    images = tintproof.load_data(subject.images, "train")
    labels = model_labels(images, LabelRules().match(images, model.class_spellings(), model.count_outputs()))
    steps = WorkBudget.of(model).count(32, 60, 1200)
    recipe = resolve_recipe("distill", {"min_steps": steps, "max_steps": steps, "distillation": 0.5})
    trainer = Trainer(seed, torch.device("cpu"), Checkpoints(folder, Ranks()), SILENT)
    pixels = stream_pixels(images, model.preprocessing.geometry(), None)
    with cached_pixels(images.ids, labels, pixels, folder, SILENT) as cache:
        fit_network(trainer, model, cache, recipe, [ColorJitter()], teacher)
    return model


def made(subject: Subject, way: str, seed: int) -> tuple[Classifier, str]:
    """A refusal leaves the user with the model as given, and is scored as that."""
    with TemporaryDirectory() as folder:
        if way == "as-given":
            return subject.model, ""
        if way == "jitter":
            return with_color_jitter(subject, seed, Path(folder)), ""
        try:
            allowed = way.partition("-")[2] or None
            result = tintproof.harden(subject.model, subject.images, out=folder, seed=seed, max_clean_drop=allowed)
        except tintproof.NoSafeModel as refusal:
            return subject.model, f"Refused: {refusal}"
        return result.model, " ".join([result.choice, *result.remarks])


def measured(subject: Subject, way: str, seed: int) -> dict[str, object]:
    started = time.monotonic()
    model, choice = made(subject, way, seed)
    minutes = (time.monotonic() - started) / 60
    report = tintproof.audit(model, subject.images, attacks=[f"{attack},images=10000" for attack in LIGHTING])
    levels = [level.accuracy * 100 for result in report.attacks.values() for level in result.sweep.levels]
    other = subject.other_slides and tintproof.audit(model, subject.other_slides, attacks="bgr").clean.accuracy * 100
    figures = report.clean.accuracy * 100, fmean(levels), min(levels[:3]), other, minutes
    return dict(zip(COLUMNS, figures, strict=True)) | {"choice": choice}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("subjects", nargs="*", default=["blue", "pink", "groceries"])
    parser.add_argument("--ways", nargs="+", default=["as-given", "harden", "harden-2%", "jitter"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--work", type=Path, default=Path("runs/hardening"))
    args = parser.parse_args()

    args.work.mkdir(parents=True, exist_ok=True)
    print("| Model | Way |", " | ".join(COLUMNS), "|\n" + "|---" * (2 + len(COLUMNS)) + "|")
    for name in args.subjects:
        subject = subject_named(args.data, name)
        for way in args.ways:
            files = [args.work / f"{name}-{way}-{seed}.json" for seed in range(1 if way == "as-given" else args.seeds)]
            for seed, file in enumerate(files):
                if not file.exists():
                    file.write_text(json.dumps(measured(subject, way, seed)))
            runs = [json.loads(file.read_text()) for file in files]
            means = ["" if runs[0][key] is None else f"{fmean(run[key] for run in runs):.1f}" for key in COLUMNS]
            print(f"| {name} | {way} | {' | '.join(means)} |", flush=True)


if __name__ == "__main__":
    main()
