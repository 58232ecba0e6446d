"""What each defense against the paper's attack gains and costs, as accuracy on clean images and under ccp-variable.

    python benchmarks/paper_threat.py DATA [CASE ...]

DATA is laid out as CONTRIBUTING.md describes. Models and runs are kept under --work, so the command resumes,
and prints finished cases at once. The last 2,000 CIFAR-10 test rows are for tuning (--development); the
published figures are from the first 8,000.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from subjects import DEVELOPMENT_ROWS, SCORED_ROWS, cifar_rows, resnet56
from torch import Tensor

import tintproof
from tintproof import Classifier
from tintproof.attacks.pipeline import Grayscale
from tintproof.cli.console import TerminalProgress
from tintproof.data.imageset import ImageSet
from tintproof.report.wording import points, span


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

    def hardened(self, name: str, **options: object) -> Classifier:
        options |= {"eval_data": self.test_rows(development=True)}
        data, progress = self.data / "cifar10", self.progress
        make = lambda out: tintproof.harden(self.resnet56, data, out=out, progress=progress, **options)  # noqa: E731
        return tintproof.load_model(self.made(name, make))

    def trained(self) -> Classifier:
        def train(out: Path) -> None:
            tintproof.train("cifar_quicknet", self.data / "cifar10", out, progress=self.progress)

        return tintproof.load_model(self.made("scratch", train))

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
    "shipped-shield": ("original", lambda bench: bench.behind_shipped_shield("shipped-shield", bench.resnet56)),
    "auto": ("original", lambda bench: bench.hardened("auto", augment="ccp-variable")),
    "shield": ("original", lambda bench: bench.hardened("shield", method="shield", augment="ccp-variable")),
    "finetune": ("original", lambda bench: bench.hardened("finetune", method="finetune", augment="ccp-variable")),
    "both": ("original", lambda bench: bench.hardened("both", method="both", augment="ccp-variable")),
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
    parser.add_argument("--work", type=Path, default=Path("runs/paper-threat"))
    parser.add_argument("--development", action="store_true")
    args = parser.parse_args()

    args.work.mkdir(parents=True, exist_ok=True)
    with TerminalProgress() as progress:
        bench = Bench(args.data, args.work, args.development, progress)
        rows = [table_row(bench, case) for case in args.cases or CASES]
    print("| Case | Clean | CCP | Change, clean | Change, CCP | Minutes |", "|---" * 6 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
