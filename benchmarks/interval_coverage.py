"""How often the 95% intervals hold the truth, and how often a verdict is wrong, in worlds where the truth is known.

    python benchmarks/interval_coverage.py [rates] [verdicts] [bootstrap]

For `rates`, an image is right when its difficulty plus some noise stays under a threshold. Under attack, a matrix adds
its own harm, which is skewed as real ones are: most matrices are mild and a few are very bad.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy.special import ndtri

from tintproof.attacks import Attack
from tintproof.attacks.catalog import camera_attacks
from tintproof.attacks.ccp import CCPFixed, CCPVariable
from tintproof.auditing.spec import Plan, economical_sizes
from tintproof.conditions import EVERYDAY
from tintproof.stats.figures import Condition
from tintproof.stats.intervals import Design, difference, rate, relative_drop
from tintproof.stats.limits import DEFAULT_LIMIT, Limits, outcome_of
from tintproof.stats.rows import CLEAN, Outcomes, new_rows
from tintproof.stats.sequential import PrecisionTarget, Schedule
from tintproof.tasks import CLASSIFICATION, DETECTION, MULTI_LABEL, Task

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

# A default audit's world. Each condition also turns some wrong answers right, which is what makes a drop noisy.
AUDIT_ACCURACY, AUDIT_GAINS, AUDIT_CLASSES, AUDIT_PIXELS = 0.95, 0.005, 5, 224 * 224
RARE_SHARE = 0.03


class Harms(NamedTuple):
    """What the conditions cost: most of them, and one. Unless `margins_tell`, screening is as good as blind."""

    usual: float
    worst: float
    margins_tell: bool = True
    rare_class: float = 0  # What the one condition costs a small class, besides.


HARMS = {
    "No condition costs anything": Harms(0, 0),
    "One costs 2 points": Harms(0, 0.02),
    "One is just beyond the limit": Harms(0, DEFAULT_LIMIT + 1e-3),
    "The same, and margins do not show it": Harms(0, DEFAULT_LIMIT + 1e-3, margins_tell=False),
    "All are just within the limit": Harms(DEFAULT_LIMIT, DEFAULT_LIMIT),
    "Most cost 2 points, and one 15": Harms(0.02, 0.15),
    "One costs a class of 3% half of its images": Harms(0, 0, margins_tell=False, rare_class=0.5),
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
        sample_sizes = target.sample_sizes(0, len(images))
        count = next((count for count in sample_sizes if target.is_met([outcomes.take(images[:count])])), len(images))
        covered.append(world.covered(clean[:count], attacked[:count], Design(images[:count])))
    return np.mean(covered, axis=0)


class SimulatedAudit(NamedTuple):
    outcome: str
    is_covered: bool  # Whether the interval that the verdict gives for its worst condition holds that one's truth.
    passes: int


def simulated_audit(harms: Harms, images: int, random: np.random.Generator) -> SimulatedAudit:
    """The camera suite under everyday conditions, with the audit's own schedule and rule."""
    plans = {
        key: Plan.of(attack, economical_sizes(attack, images, AUDIT_PIXELS), None, named=False)
        for key, attack in camera_attacks(EVERYDAY).items()
    }
    conditions = [(key, number) for key, plan in plans.items() for number in range(plan.passes)]
    culprit = conditions[random.integers(len(conditions))]
    ids, is_rare = np.array([f"{image:05}" for image in range(images)]), random.random(images) < RARE_SHARE
    labels = np.where(is_rare, AUDIT_CLASSES, random.integers(AUDIT_CLASSES, size=images))
    difficulty = random.normal(size=images)
    clean = difficulty < ndtri(AUDIT_ACCURACY)

    def truth(condition: tuple[str, int]) -> float:
        return harms.worst + RARE_SHARE * harms.rare_class if condition == culprit else harms.usual

    def rows(key: str, number: int, places: np.ndarray, are_extra: bool) -> pa.RecordBatch:
        drop, chance = harms.worst if (key, number) == culprit else harms.usual, random.random(len(places))
        drops = drop + harms.rare_class * is_rare[places] * ((key, number) == culprit)
        is_kept, is_gained = (
            chance >= (drops + AUDIT_GAINS) / AUDIT_ACCURACY,
            chance < AUDIT_GAINS / (1 - AUDIT_ACCURACY),
        )
        right = np.where(clean[places], is_kept, is_gained) if key != CLEAN else clean[places]
        # A condition that costs ten points moves the margins by as much as they vary under it.
        margins = random.normal(size=len(places)) - difficulty[places] - 10 * drop * harms.margins_tell
        columns = {"label": labels[places], "prediction": labels[places] + ~right, "margin": margins.astype(np.float32)}
        return new_rows(key, ids[places], trial=[number] * len(places), extra=[are_extra] * len(places), **columns)

    specs = {key: plan.for_scoring() for key, plan in plans.items()}
    schedule, passes = Schedule(specs, list(ids), CLASSIFICATION, list("abcdefg"), Limits()), 0
    while current := schedule.next_round():
        batches = [
            rows(each.key, number, each.places, each.are_extra)
            for each in current.requests
            for number in each.passes or [0]
        ]
        schedule.add(pa.Table.from_batches(batches))
        passes += sum(map(len, batches))
    line = Limits.on_harm({}, labeled=True)
    outcome = outcome_of(check for key, result in schedule.results.items() for check in line.on_attack(key, result))
    worst = max((Condition.worst_of(*each) for each in schedule.results.items()), key=lambda each: each.harm[0])
    low, high = worst.harm[1]
    return SimulatedAudit(outcome, low <= truth((worst.key, worst.number)) <= high, passes)


def tagger_sample(count: int, random: np.random.Generator) -> Outcomes:
    """Twelve labels, each on 2% to 30% of the images. The attack adds noise to the scores."""
    labels = (random.random((count, 12)) < np.geomspace(0.02, 0.3, 12)).astype(float)
    clean = 2.5 * labels + random.normal(size=labels.shape) - 1.5
    return _of_task(MULTI_LABEL, labels, clean, clean + 0.6 * random.normal(size=labels.shape))


def detector_sample(count: int, random: np.random.Generator) -> Outcomes:
    """Three objects in each image, of 20 classes, and five false boxes. The attack blurs the boxes and the scores."""
    frequencies = 1 / np.arange(1, 21)
    corners = random.uniform(0, 0.7, (count, 8, 2))
    classes = random.choice(20, (count, 8, 1), p=frequencies / frequencies.sum())
    boxes = np.concatenate([corners, corners + 0.25, np.ones((count, 8, 1)), classes], 2)
    errors, evidence = (
        random.normal(size=(2, count, 8, 4)),
        random.normal(size=(2, count, 8)) + (np.arange(8) < 3) * 1.5,
    )
    answers = []
    for blur in (0, 0.6):
        found = boxes.copy()
        found[..., :4] += 0.015 * (errors[0] + blur * errors[1])
        found[..., 4] = 1 / (1 + np.exp(1 - evidence[0] - blur * (evidence[1] - evidence[1].mean(0))))
        answers.append(found)
    return _of_task(DETECTION, boxes[:, :3], *answers)


def _of_task(task: Task, labels: np.ndarray, clean: np.ndarray, attacked: np.ndarray) -> Outcomes:
    rows = np.arange(len(labels))
    return Outcomes(rows, rows, 0 * rows, labels, clean, attacked, 0 * rows, 0 * rows, task=task)


def bootstrap_coverage(
    sample: Callable[[int, np.random.Generator], Outcomes],
    counts: Sequence[int],
    repeats: int,
    population: int,
) -> Iterator[np.ndarray]:
    """For each count: how often mAP's interval holds the truth, how often its drop's does, and mAP's bias."""
    world = sample(population, np.random.default_rng(0))
    clean, truth = (
        world.task.by_class(answers, world.labels, np.ones((1, population))).scores.mean()
        for answers in (world.clean, world.attacked)
    )
    for count in counts:
        random, results = np.random.default_rng(count), []
        for each in (sample(count, random) for _ in range(repeats)):
            score, drop = each.score.estimate(each.design), each.clean_score.minus(each.score, each.design)
            results.append(
                [score.low <= truth <= score.high, drop.low <= clean - truth <= drop.high, score.value - truth]
            )
        yield np.mean(results, axis=0)


def cell(shares: np.ndarray) -> str:
    return " / ".join(f"{share * 100:.1f}" for share in shares)


def rates(repeats: int) -> float:
    """Each part prints its table, and returns its lowest coverage."""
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
    return lowest


def verdicts(repeats: int) -> float:
    print("| World | Holds | Undecided | Breaks | The worst case's interval covers | Passes |\n" + "|---" * 6 + "|")
    lowest = 1.0
    for name, harms in HARMS.items():
        random = np.random.default_rng(0)
        outcomes, covered, passes = zip(
            *(simulated_audit(harms, 1000, random) for _ in range(repeats // 10)), strict=True
        )
        shares = [np.mean(np.array(outcomes) == each) for each in ("passed", "undecided", "failed")]
        cells = " | ".join(f"{each:.0%}" for each in (*shares, np.mean(covered)))
        print(f"| {name} | {cells} | {np.mean(passes):,.0f} |", flush=True)
        lowest = min(lowest, float(np.mean(covered)))
    return lowest


def bootstrap(repeats: int) -> float:
    print("| Model | Images | mAP's interval covers | Its drop's | mAP is too high by |\n" + "|---" * 5 + "|")
    lowest, counts = 1.0, (25, 100, 400)
    models = (("Tagger", tagger_sample, repeats // 2, 400_000), ("Detector", detector_sample, repeats // 10, 10_000))
    for name, sample, times, population in models:
        for count, figures in zip(counts, bootstrap_coverage(sample, counts, times, population), strict=True):
            print(f"| {name} | {count} | {cell(figures).replace('/', '|')} |", flush=True)
            lowest = min(lowest, *figures[:2])
    return lowest


def main() -> None:
    parts = {"rates": rates, "verdicts": verdicts, "bootstrap": bootstrap}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--repeats", type=int, default=1000)
    args = parser.parse_args()
    lowest = min(parts[name](args.repeats) for name in args.parts)
    print(f"\nThe lowest coverage is {lowest:.1%}; the target is {TARGET:.0%}.")
    raise SystemExit(int(lowest < TARGET))


if __name__ == "__main__":
    main()
