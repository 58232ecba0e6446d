"""How often the 95% intervals hold the truth, in a simulated world where the truth is known.

    python benchmarks/interval_coverage.py

An image is right when its difficulty plus some noise stays under a threshold. Under attack, a matrix adds
its own harm, which is skewed as real ones are: most matrices are mild and a few are very bad.
"""

import argparse
import itertools
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from tintproof.attacks import Attack
from tintproof.attacks.camera import Exposure
from tintproof.attacks.ccp import CCPFixed, CCPVariable
from tintproof.auditing.spec import Plan, economical_looks
from tintproof.auditing.stopping import still_open
from tintproof.report.gate import Limits
from tintproof.report.measures import measure
from tintproof.report.outcomes import Outcomes
from tintproof.report.precision import PrecisionTarget
from tintproof.report.statistics import Design, difference, rate, relative_drop

TARGET = 0.93
SIZES, ACCURACIES = (20, 200, 2000), (0.5, 0.8, 0.95)
PROTOCOLS = {
    "variable, default": (CCPVariable(), None),
    "variable, 30 trials": (CCPVariable(), 30),
    "fixed, default": (CCPFixed(), None),
    "fixed, 30 trials": (CCPFixed(), 30),
}
# At 80% accuracy these give a deviation of about 6 points between matrices, a little over a real ResNet-56's.
DIFFICULTY, MATRIX_HARM, NOISE = 0.85, 0.2, 0.5
SWEEP_ACCURACY, SWEEP_GAINS = 0.9, 0.015
SWEEPS = {
    "14 strengths that each cost 10 points": [0.1] * 14,
    "14 that each cost 2, on the line": [0.02] * 14,
    "4 that cost 0, 0, 1 and 3": [0, 0, 0.01, 0.03],
    "4 that cost 1, 3, 8 and 30": [0.01, 0.03, 0.08, 0.3],
}


@dataclass(frozen=True)
class World:
    attacked_accuracy: float
    clean_accuracy: float
    threshold: float

    @classmethod
    def at(cls, accuracy: float) -> "World":
        """The attack triples the error rate."""
        random, count = np.random.default_rng(0), 2_000_000
        strain = DIFFICULTY * random.normal(size=count) + MATRIX_HARM * random.exponential(size=count)
        threshold = np.quantile(strain + NOISE * random.normal(size=count), accuracy)
        return cls(accuracy, 1 - (1 - accuracy) / 3, float(threshold))

    def audit(self, plan: Plan, count: int, random: np.random.Generator) -> list[bool]:
        """Whether the intervals for accuracy, the drop and the relative drop cover the truth."""
        images = np.tile(np.arange(count), plan.passes)
        passes = np.repeat(np.arange(plan.passes), count)
        trials = passes * plan.trials_per_pass + random.integers(plan.trials_per_pass, size=len(images))
        shared = plan.attack.randomness == "shared"
        harm = random.exponential(size=trials.max() + 1)[trials] if shared else random.exponential(size=len(images))
        return self.covered(*self.answers(count, images, harm, random), Design(images, trials if shared else None))

    def answers(self, count: int, images: np.ndarray, harm: np.ndarray, random: np.random.Generator) -> tuple:
        """Whether each row is right when clean, and when attacked."""
        difficulty = random.normal(size=count)[images]
        strain = DIFFICULTY * difficulty + MATRIX_HARM * harm + NOISE * random.normal(size=len(images))
        return difficulty < ndtri(self.clean_accuracy), strain < self.threshold

    def covered(self, clean: np.ndarray, attacked: np.ndarray, design: Design) -> list[bool]:
        drop = self.clean_accuracy - self.attacked_accuracy
        checks = (
            (rate(attacked, design), self.attacked_accuracy),
            (difference(clean, attacked, design), drop),
            (relative_drop(clean, attacked, design), drop / self.clean_accuracy),
        )
        return [estimate is not None and estimate.low <= truth <= estimate.high for estimate, truth in checks]


def coverage(world: World, attack: Attack, trials: int | None, count: int, repeats: int) -> np.ndarray:
    plan, random = Plan.of(attack, (count,), trials), np.random.default_rng(count)
    return np.mean([world.audit(plan, count, random) for _ in range(repeats)], axis=0)


def stopped_coverage(world: World, half_width: float, repeats: int) -> np.ndarray:
    """The same, when --precision-target decides where to stop."""
    target, random, covered = PrecisionTarget(half_width), np.random.default_rng(0), []
    for _ in range(repeats):
        images = np.arange(target.most_images)
        clean, attacked = world.answers(len(images), images, random.exponential(size=len(images)), random)
        zeros = np.zeros_like(images)
        outcomes = Outcomes(images, images, zeros, zeros, 1 - clean, 1 - attacked, zeros, zeros, shared_draws=False)
        looks = target.looks(0, len(images))
        count = next((count for count in looks if target.is_met([outcomes.take(images[:count])])), len(images))
        covered.append(world.covered(clean[:count], attacked[:count], Design(images[:count])))
    return np.mean(covered, axis=0)


def sweep_coverage(drops: list[float], images: int, repeats: int) -> float:
    """How often a sweep's interval holds its true worst drop, when the audit's own rule decides where each stops."""
    attack = Exposure(tuple(np.linspace(-2, 2, len(drops))))
    plan = Plan.of(attack, economical_looks(attack, images, has_limit=False), None)
    spec, random, covered = plan.for_scoring(None), np.random.default_rng(0), []
    for _ in range(repeats):
        clean = random.random(images) < SWEEP_ACCURACY
        # Each strength also turns some wrong answers right, which is what makes a drop noisy.
        losing = (np.array(drops)[:, None] + SWEEP_GAINS) / SWEEP_ACCURACY
        chance = random.random((len(drops), images))
        attacked = np.where(clean, chance >= losing, chance < SWEEP_GAINS / (1 - SWEEP_ACCURACY))
        counts, running = np.zeros(len(drops), int), range(len(drops))
        for look in plan.looks:
            counts[list(running)] = look
            levels, rows = np.nonzero(np.arange(images) < counts[:, None])
            zeros = np.zeros_like(rows)
            outcomes = Outcomes(rows, rows, levels, zeros, 1 - clean[rows], 1 - attacked[levels, rows], zeros, zeros)
            result = measure(spec, outcomes, ["right", "wrong"])
            if not (running := still_open({"": result}, {"": running}, Limits(), look, images, classes_seen=True)[""]):
                break
        covered.append(result.drop_ci95[0] <= max(drops) <= result.drop_ci95[1])
    return float(np.mean(covered))


def cell(shares: np.ndarray) -> str:
    return " / ".join(f"{share * 100:.1f}" for share in shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1000)
    repeats = parser.parse_args().repeats

    worlds, lowest = [World.at(accuracy) for accuracy in ACCURACIES], 1.0
    print("| Protocol | Images |", " | ".join(f"Accuracy {accuracy}" for accuracy in ACCURACIES), "|")
    print("|---" * (2 + len(ACCURACIES)) + "|")
    for (name, (attack, trials)), count in itertools.product(PROTOCOLS.items(), SIZES):
        cells = [coverage(world, attack, trials, count, repeats) for world in worlds]
        lowest = min(lowest, np.min(cells))
        print(f"| {name} | {count:,} | {' | '.join(map(cell, cells))} |", flush=True)
    for half_width in (0.05, 0.02):
        cells = [stopped_coverage(world, half_width, repeats) for world in worlds]
        lowest = min(lowest, np.min(cells))
        print(f"| variable, stopped at ±{half_width:.0%} | varies | {' | '.join(map(cell, cells))} |", flush=True)
    print("\n| Sweep | 150 images | 3,200 images, stopping early |\n|---|---|---|")
    for name, drops in SWEEPS.items():
        shares = [sweep_coverage(drops, images, repeats // 2) for images in (150, 3200)]
        lowest = min(lowest, *shares)
        print(f"| {name} | {' | '.join(f'{share * 100:.1f}' for share in shares)} |", flush=True)
    print(f"\nEach cell: accuracy / drop / relative drop. The lowest is {lowest:.1%}; the target is {TARGET:.0%}.")
    raise SystemExit(int(lowest < TARGET))


if __name__ == "__main__":
    main()
