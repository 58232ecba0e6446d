"""What each defense gains and costs, as accuracy on clean images and under ccp-variable.

    python benchmarks/hardening.py DATA [CASE ...]

DATA is laid out as CONTRIBUTING.md describes. Models and runs are kept under --work, so the command resumes,
and prints finished cases at once. The last 2,000 CIFAR-10 test rows are for tuning (--development); the
published figures are from the first 8,000.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from subjects import DEVELOPMENT_ROWS, SCORED_ROWS, cifar_rows, resnet56
from torch import Tensor
from torchvision.transforms import v2

import tintproof
from tintproof import Attack, Classifier
from tintproof.attacks.channels import Grayscale
from tintproof.cli.console import TerminalProgress
from tintproof.data.imageset import ImageSet
from tintproof.models.folder import read_shield
from tintproof.report.figures import points, span
from tintproof.runtime.randomness import Draws, seeded_torch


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


class GrayFirst(Classifier):
    def forward(self, images: Tensor) -> Tensor:
        return super().forward(Grayscale().apply(images, torch.empty(0)))


@dataclass(frozen=True)
class Bench:
    data: Path
    work: Path
    development: bool
    progress: TerminalProgress

    @cached_property
    def resnet56(self) -> Classifier:
        return resnet56(self.data)

    def test_rows(self, development: bool) -> ImageSet:
        return cifar_rows(self.data, DEVELOPMENT_ROWS if development else SCORED_ROWS)

    def made(self, name: str, make: Callable[[Path], object]) -> Path:
        """Make something once, and note how long that took."""
        if not (minutes := self.work / f"{name}.minutes").exists():
            started = time.monotonic()
            make(self.work / name)
            minutes.write_text(f"{(time.monotonic() - started) / 60:.1f}")
        return self.work / name

    def hardened(self, name: str, start: Classifier | None = None, **options: object) -> Classifier:
        # The audit that harden ends with is kept tiny, so that the time is the training's.
        options |= {"eval_data": self.test_rows(development=True), "eval_limit": 16, "attacks": "bgr"}
        data, progress = self.data / "cifar10", self.progress
        make = lambda out: tintproof.harden(start or self.resnet56, data, out=out, progress=progress, **options)  # noqa: E731
        return tintproof.load_model(self.made(name, make))

    def trained(self) -> Classifier:
        def train(out: Path) -> None:
            tintproof.train("cifar_quicknet", self.data / "cifar10", out, progress=self.progress)

        return tintproof.load_model(self.made("scratch", train))

    def behind_new_shield(self, model: Classifier) -> Classifier:
        """With a shield that starts from random weights and sees only CIFAR-10's training images."""

        def fit(out: Path) -> None:
            script = Path(__file__).with_name("make_shield.py")
            arguments = [self.data / "cifar10", "--epochs", "10", "--out", out / "shield.safetensors"]
            subprocess.run([sys.executable, script, *arguments], check=True)

        shield = read_shield(self.made("new-shield", fit) / "shield.safetensors")
        return Classifier(model.network, model.preprocessing, model.classes, shield=shield)

    def behind_shipped_shield(self, name: str, model: Classifier | str) -> Classifier:
        return tintproof.load_model(self.made(name, lambda out: tintproof.harden(model, out=out)))

    def run(self, case: str) -> Path:
        on_photos = case.startswith("photos")
        run = self.work / ("development" if self.development and not on_photos else "scored") / case
        if not (run / "report.json").exists():
            images = self.data / "imagenet-photos" if on_photos else self.test_rows(self.development)
            tintproof.audit(CASES[case][1](self), images, run, attacks="ccp-variable", trials=3, progress=self.progress)
        return run


# Each case: the case that it is compared with, and how its model is made.
CASES: dict[str, tuple[str | None, Callable[[Bench], Classifier | str]]] = {
    "original": (None, lambda bench: bench.resnet56),
    "gray": (
        "original",
        lambda bench: GrayFirst(bench.resnet56.network, bench.resnet56.preprocessing, bench.resnet56.classes),
    ),
    "jitter": ("original", lambda bench: bench.hardened("jitter", method="finetune", augment=ColorJitter())),
    "shipped-shield": ("original", lambda bench: bench.behind_shipped_shield("shipped-shield", bench.resnet56)),
    "new-shield": ("original", lambda bench: bench.behind_new_shield(bench.resnet56)),
    "shield": ("original", lambda bench: bench.hardened("shield", method="shield")),
    "finetune": ("original", lambda bench: bench.hardened("finetune", method="finetune")),
    "both": ("original", lambda bench: bench.hardened("both", method="both")),
    "both-then-worst": (
        "original",
        lambda bench: bench.hardened(
            "both-then-worst", CASES["both"][1](bench), method="finetune", augment="ccp-worst:draws=4", epochs=1
        ),
    ),
    "scratch": (None, Bench.trained),
    "photos": (None, lambda bench: "resnet18.a1_in1k"),
    "photos-shield": ("photos", lambda bench: bench.behind_shipped_shield("photos-shield", "resnet18.a1_in1k")),
}


def table_row(bench: Bench, case: str) -> str:
    report = tintproof.load_report(bench.run(case))
    cells = [f"{points(each.accuracy)} ({span(each.ci95)})" for each in (report.clean, report.attacks["ccp-variable"])]
    changes = ["", ""]
    if baseline := CASES[case][0]:
        comparison = tintproof.compare(bench.run(baseline), bench.run(case))
        paired = comparison.clean, comparison.attacks["ccp-variable"]
        changes = [f"{points(each.change, signed=True)} ({span(each.ci95, signed=True)})" for each in paired]
    minutes = bench.work / f"{case}.minutes"
    return " | ".join(["", case, *cells, *changes, minutes.read_text() if minutes.exists() else "", ""]).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--work", type=Path, default=Path("runs/hardening"))
    parser.add_argument("--development", action="store_true")
    args = parser.parse_args()

    args.work.mkdir(parents=True, exist_ok=True)
    with TerminalProgress() as progress:
        bench = Bench(args.data, args.work, args.development, progress)
        rows = [table_row(bench, case) for case in args.cases or CASES]
    print("| Case | Clean | CCP | Change, clean | Change, CCP | Minutes |", "|---" * 6 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
