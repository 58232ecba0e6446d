"""How strong the searches are, on ResNet-56 and the first 500 CIFAR-10 test rows.

    python benchmarks/searches.py DATA [mix] [hsv] [one-pixel]

`hsv` needs: pip install adversarial-robustness-toolbox
"""

import argparse
import multiprocessing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from subjects import cifar_rows, resnet56

import tintproof
from tintproof.attacks.base import TargetModel
from tintproof.attacks.search import MixSearch, SearchState, random_corners
from tintproof.color.spaces import to_float, to_uint8
from tintproof.data.batches import stream_batches
from tintproof.report.schema import AttackResult
from tintproof.report.wording import points, span
from tintproof.runtime.randomness import Draws

ROWS = range(500)
ART_TIMEOUT_SECONDS = 1200


@dataclass(frozen=True)
class RandomMix(MixSearch):
    """As many random matrices as the gradient search has queries, from inside the budget or from its corners."""

    name, adaptive = "random-mix", False

    corners: bool = False

    def budget(self, model: TargetModel) -> int:
        return self.steps + 1

    def search(self, state: SearchState, draws: Draws) -> None:
        forks = [draws.fork(str(query)) for query in range(self.steps + 1)]
        positions = [random_corners(each) if self.corners else 2 * each.uniform(3, 3) - 1 for each in forks]
        state.ask_each(self.matrices(torch.stack(positions, 1)))


def cell(result: AttackResult) -> str:
    return f"{points(result.accuracy)} ({span(result.ci95)})"


def mix(data: Path, args: argparse.Namespace) -> None:
    print(
        "| eps | By gradient, 25 queries | 25 random | 25 random corners | By queries alone, 300 |\n" + "|---" * 5 + "|"
    )
    for eps in (0.05, 0.1, 0.2):
        attacks = [MixSearch(eps), RandomMix(eps), RandomMix(eps, corners=True), MixSearch(eps, steps=0)]
        report = tintproof.audit(resnet56(data), cifar_rows(data, ROWS), attacks=attacks)
        print(f"| {eps} |", " | ".join(map(cell, report.attacks.values())), "|", flush=True)


def hsv(data: Path, args: argparse.Namespace) -> None:
    """Over ART's default ranges: any hue, and saturation times 0.7 to 1.3."""
    report = tintproof.audit(resnet56(data), cifar_rows(data, ROWS), attacks="hsv-search:saturation=0.3,mode=multiply")
    print("hsv-search, 100 queries:", *map(cell, report.attacks.values()), flush=True)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        accuracy = pool.apply_async(composite_attack, [data]).get(ART_TIMEOUT_SECONDS)
    print("ART's composite attack, 100 gradient steps:", points(accuracy))


def composite_attack(data: Path) -> float:
    from art.attacks.evasion import CompositeAdversarialAttackPyTorch
    from art.estimators.classification import PyTorchClassifier

    torch.manual_seed(0)
    model, images = resnet56(data).working_copy(torch.device("cpu")).requires_grad_(False), cifar_rows(data, ROWS)
    (batch,) = stream_batches(images, images.labels, model.preprocessing.geometry(), len(images))
    right = model(to_float(batch.pixels)).argmax(1) == batch.labels
    estimator = PyTorchClassifier(
        model, torch.nn.CrossEntropyLoss(), (3, 32, 32), 10, clip_values=(0, 1), device_type="cpu"
    )
    attack = CompositeAdversarialAttackPyTorch(estimator, (0, 1), attack_order="fixed", batch_size=50, verbose=False)
    shifted = torch.from_numpy(attack.generate(to_float(batch.pixels[right]).numpy(), batch.labels[right].numpy()))
    return int((model(to_float(to_uint8(shifted))).argmax(1) == batch.labels[right]).sum()) / len(images)


def one_pixel(data: Path, args: argparse.Namespace) -> None:
    model, images = resnet56(data), cifar_rows(data, ROWS)
    (batch,) = stream_batches(images.take(range(100)), images.labels[:100], model.preprocessing.geometry(), 100)
    right = np.flatnonzero(model(to_float(batch.pixels)).argmax(1) == batch.labels)[:40]
    attack = f"one-pixel:generations={args.generations}"
    result = tintproof.audit(model, images.take(right), attacks=attack).attacks[attack]
    for point in result.search.curve:
        print(
            f"one-pixel, {point.queries:,} queries: fooled {round(point.flip_rate * result.images)} of {result.images}"
        )


PARTS = {"mix": mix, "hsv": hsv, "one-pixel": one_pixel}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--generations", type=int, default=100, help="A shorter search is the start of a longer one.")
    args = parser.parse_args()
    for part in args.parts or PARTS:
        PARTS[part](args.data, args)
