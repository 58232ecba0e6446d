"""Which images to try under which conditions next, so that an audit spends passes only on what is still open.

Each round follows from the rows of those before it, so a resumed audit and every rank do the same. How the images are
dealt out proves nothing: whatever passes, passes by `limits`, on intervals that allow for each chance to stop.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tintproof.stats.figures import DECISIVE, AttackSpec, Condition, Measured, conditions_in
from tintproof.stats.intervals import Estimate, Indices, rate
from tintproof.stats.limits import Limits, outcome_of, working_range
from tintproof.stats.rows import CLEAN, Outcomes, Rows
from tintproof.stats.scores import Scorer
from tintproof.tasks import Task

# Sample sizes double from the first to the last. From the middle one on, a condition without a loss passes at 5 points.
_FIRST_SAMPLE, CLEARING_SAMPLE, _LARGEST_SAMPLE = 5, 160, 12_800
_ENOUGH_FOR_A_FIGURE = 1280  # For the worst condition and for the mean, unless the data has only a little more.
_KEPT_IN_SCREENING = 1 / 4
_FIRST_SAMPLES_FOR_AN_EDGE = 4
_FIRST_SAMPLE_OF_A_CLASS = 32

_FIRST_SAMPLE_FOR_PRECISION = 200
_ROUND_DIGITS = (1, 1.5, 2, 3, 4, 5, 6, 7, 8)


def doubling_sizes(least: float, available: int) -> tuple[int, ...]:
    """The image counts at which a condition may stop. One shortly before the last would save too little."""
    last = min(available, _LARGEST_SAMPLE)
    counts = (_FIRST_SAMPLE << doublings for doublings in range(16))
    return (*(count for count in counts if least <= count <= last / 1.5), last)


def sizes_for_the_mean(available: int) -> tuple[int, ...]:
    return doubling_sizes(_ENOUGH_FOR_A_FIGURE, available)


@dataclass(frozen=True)
class PrecisionTarget:
    """The rule looks at the intervals' widths and never at where they lie, and only at round image counts."""

    half_width: float

    @property
    def most_images(self) -> int:
        """Enough for the noisiest figure there can be: a difference that is +1 or -1 with equal odds."""
        return math.ceil(4.5 / self.half_width**2)

    @property
    def matrices(self) -> int:
        """So many that a deviation of 6 points between them takes up under half of the width."""
        return math.ceil((0.25 / self.half_width) ** 2)

    def sample_sizes(self, least: int, available: int) -> list[int]:
        counts = (int(digit * 10**power) for power in range(2, 10) for digit in _ROUND_DIGITS)
        return [count for count in counts if max(least, _FIRST_SAMPLE_FOR_PRECISION) <= count < available]

    def is_met(self, outcomes: Iterable[Outcomes]) -> bool:
        estimates = (estimate for each in outcomes for estimate in self._headline(each))
        return all(estimate.high - estimate.low <= 2 * self.half_width for estimate in estimates)

    @staticmethod
    def _headline(outcomes: Outcomes) -> Iterator[Estimate]:
        design = outcomes.design
        yield rate(outcomes.flipped, design)
        if outcomes.labels is not None:
            yield outcomes.score.estimate(design)
            yield outcomes.clean_score.minus(outcomes.score, design)


class Request(NamedTuple):
    """Some passes of one attack, over the images at these places in the audit's random order."""

    key: str
    passes: Sequence[int]
    places: Indices
    are_extra: bool = False
    is_screening: bool = False  # Whether its margins decide what comes next, and must be exact.


class Round(NamedTuple):
    title: str
    requests: list[Request]


class Schedule:
    """Give it each round's rows with `add`, and it says what is next."""

    def __init__(
        self,
        specs: Mapping[str, AttackSpec],
        order: Sequence[str],
        task: Task,
        titles: Sequence[str],
        limits: Limits,
        target: PrecisionTarget | None = None,
        targeted: Collection[str] = (),
    ) -> None:
        """`order` has the images' ids. The `targeted` attacks run until the `target` is met."""
        self._specs, self._order, self._task, self._titles = specs, order, task, titles
        self._limits, self._target, self._targeted = limits, target, targeted
        held = [key for key, spec in specs.items() if spec.scope in DECISIVE or limits.shares_for(key, spec)]
        self._watched = held if any(not specs[key].named for key in held) else []
        self._tables: dict[str, list[pa.Table]] = defaultdict(list)
        self._results: dict[str, Measured] = {}
        self._scoring: tuple[Rows, Scorer] | None = None

    @property
    def scorer(self) -> Scorer | None:
        """It remembers what it has measured, which spares the final scoring that work."""
        return self._scoring and self._scoring[1]

    @property
    def results(self) -> dict[str, Measured]:
        """Those of the attacks that the verdict or a limit hangs on, from the rows so far."""
        rows, scorer = self._scored()
        for key in self._watched:
            if key not in self._results:
                outcomes = rows.outcomes(key, self._specs[key].randomness == "shared", with_extras=True)
                self._results[key] = scorer.measure(key, self._specs[key], outcomes)
        return {key: self._results[key] for key in self._watched}

    def expected_passes(self) -> tuple[int, int]:
        """About how many it takes to find a break, and to clear every condition."""
        first = clearing = len(self._order)
        confirming = 0
        for spec in self._specs.values():
            each_image = spec.passes * max(1, spec.query_budget)
            first += each_image * spec.sample_sizes[0] * (2 if _is_screened(spec) else 1)
            if spec.scope == "camera" and len(spec.sample_sizes) > 1:
                confirming = max(confirming, min(spec.sample_sizes[-1], _ENOUGH_FOR_A_FIGURE))
                clearing += each_image * min(spec.sample_sizes[-1], max(spec.sample_sizes[0], CLEARING_SAMPLE))
            else:
                clearing += each_image * spec.sample_sizes[0]
        return first + confirming, clearing + confirming

    def add(self, rows: pa.Table) -> None:
        for key in {CLEAN, *self._watched, *self._targeted}.intersection(pc.unique(rows["attack"]).to_pylist()):
            self._tables[key].append(rows.filter(pc.field("attack") == key))
            self._results.pop(key, None)
            if key == CLEAN:
                self._scoring = None

    def next_round(self) -> Round | None:
        if requests := self._first_samples():
            return Round("Auditing", requests)
        if not self._watched:
            return None
        results = self.results
        camera = {key: result for key, result in results.items() if result.scope == "camera"}
        decisive = {key: result for key, result in results.items() if result.scope in DECISIVE}
        labeled = next(iter(results.values())).drop is not None
        line = Limits.on_harm(self._limits.line(labeled), labeled)
        goals = [(line, decisive), (self._limits, results)]

        stages: dict[str, Callable[[], list[Request]]] = {
            "Looking for the worst conditions": lambda: self._further(self._screened(camera), is_screening=True),
            "Measuring the worst condition": lambda: self._further(self._worst(camera)),
            "Checking each condition": lambda: self._further([each for goal in goals for each in self._open(*goal)]),
            "Checking each class": lambda: self._for_classes(goals),
            "Finding the working range": lambda: self._further(self._edges(line, camera)),
        }
        return next((Round(title, requests) for title, stage in stages.items() if (requests := stage())), None)

    def _first_samples(self) -> list[Request]:
        """The clean pass, and every attack on its first sample. Only a precision target takes that in stages."""
        done, ends = sum(map(len, self._tables[CLEAN])), [len(self._order)]
        if self._target:
            sampled = [spec.sample_sizes[-1] for key, spec in self._specs.items() if key not in self._targeted]
            ends = [*self._target.sample_sizes(max(sampled, default=0), len(self._order)), *ends]
        if done == ends[-1] or (done and self._is_precise()):
            return []
        end = next(each for each in ends if each > done)
        attacks = [
            Request(
                key,
                range(spec.passes),
                np.arange(done, min(end, spec.sample_sizes[0])),
                is_screening=_is_screened(spec),
            )
            for key, spec in self._specs.items()
            if done < spec.sample_sizes[0]
        ]
        return [Request(CLEAN, (), np.arange(done, end)), *attacks]

    def _is_precise(self) -> bool:
        rows, _ = self._scored()
        shared = {CLEAN: False} | {key: self._specs[key].randomness == "shared" for key in self._targeted}
        return bool(self._target and self._target.is_met(rows.outcomes(*each) for each in shared.items()))

    def _screened(self, camera: Mapping[str, Measured]) -> list[Condition]:
        """Successive halving: of those that have come furthest, the ones that move the margins most go on."""
        conditions = [each for each in conditions_in(camera) if _is_screened(self._specs[each.key])]
        furthest = max((each.scores.images for each in conditions), default=CLEARING_SAMPLE)
        leaders = [each for each in conditions if each.scores.images == furthest]
        kept = math.ceil(len(leaders) * _KEPT_IN_SCREENING)
        if furthest >= CLEARING_SAMPLE or kept < 2:
            return []
        return sorted(leaders, key=lambda each: self._scored()[1].margin(each.key, each.number))[:kept]

    def _worst(self, camera: Mapping[str, Measured]) -> list[Condition]:
        """Whichever looks worst goes on, until the one that does has enough images to be reported."""
        worst = max(conditions_in(camera), key=lambda each: (each.scores.harm[0], each.scores.images), default=None)
        return [worst] if worst and worst.scores.images < _ENOUGH_FOR_A_FIGURE else []

    def _open(self, limits: Limits, results: Mapping[str, Measured]) -> list[Condition]:
        """The undecided ones, and first those that look beyond their limit.

        Once one has run out of images, a pass is out of reach. Only a worse one could then still decide anything.
        """
        if self._has_failed(limits, results):
            return []
        undecided, suspects = [], []
        for condition in conditions_in(results):
            checks = [check for check in limits.on_condition(condition) if not check.weak_class]
            if outcome_of(checks) != "passed":
                undecided.append(condition)
            if any(check.seems_beyond for check in checks):
                suspects.append(condition)
        if exhausted := [each.scores.harm[0] for each in undecided if not self._next_size(each)]:
            return [each for each in suspects if each.scores.harm[0] > max(exhausted)]
        return suspects or undecided

    def _for_classes(self, goals: Sequence[tuple[Limits, Mapping[str, Measured]]]) -> list[Request]:
        """More images of each class that is still open, where nothing else stands in the way of a pass.

        Otherwise only of those that look collapsed.
        """
        wanted: dict[tuple[str, int], tuple[Condition, set[str]]] = {}
        for limits, results in goals:
            if self._has_failed(limits, results):
                continue
            pairs = [(each, check) for each in conditions_in(results) for check in limits.on_condition(each)]
            pairs = [(each, check) for each, check in pairs if check.outcome != "passed"]
            open_classes = [(each, check, weak) for each, check in pairs if (weak := check.weak_class) and weak.unseen]
            for condition, check, weak in open_classes:
                if not condition.result.named and (check.seems_beyond or len(open_classes) == len(pairs)):
                    wanted.setdefault((condition.key, condition.number), (condition, set()))[1].add(weak.name)
        return [self._extra_images(*each) for each in wanted.values()]

    def _extra_images(self, condition: Condition, names: Collection[str]) -> Request:
        (rows, scorer), key = self._scored(), condition.key
        outcomes = rows.outcomes(key, with_extras=True)
        tried = outcomes.images[outcomes.trials == condition.number] if condition.level else outcomes.images
        places = np.asarray(pc.index_in(rows.clean["image_id"], pa.array(self._order)), np.int64)
        is_tried, chosen = np.isin(np.arange(len(places)), tried), []
        for weak, members in zip(condition.scores.weak_classes, scorer.members_of(key, condition.number), strict=True):
            if weak.name in names:
                seen = len(members) - weak.unseen
                chosen.append(
                    np.sort(places[members[~is_tried[members]]])[: max(_FIRST_SAMPLE_OF_A_CLASS - seen, seen)]
                )
        return Request(key, self._passes(condition), np.unique(np.concatenate(chosen)), are_extra=True)

    def _edges(self, line: Limits, camera: Mapping[str, Measured]) -> list[Condition]:
        found = working_range(camera, lambda each: any(check.seems_beyond for check in line.on_condition(each)))
        enough = {
            key: min(CLEARING_SAMPLE, _FIRST_SAMPLES_FOR_AN_EDGE * self._specs[key].sample_sizes[0]) for key in camera
        }
        return [each for each in found.edges if each.scores.images < enough[each.key]]

    def _further(self, conditions: Iterable[Condition], is_screening: bool = False) -> list[Request]:
        """Each up to its next sample size, if it has one."""
        return [
            Request(each.key, self._passes(each), np.arange(each.scores.images, size), is_screening=is_screening)
            for each in {(each.key, each.number): each for each in conditions}.values()
            if (size := self._next_size(each))
        ]

    def _next_size(self, condition: Condition) -> int | None:
        sample_sizes = () if condition.key in self._targeted else self._specs[condition.key].sample_sizes
        return next((size for size in sample_sizes if size > condition.scores.images), None)

    def _passes(self, condition: Condition) -> Sequence[int]:
        return [condition.number] if condition.level else range(self._specs[condition.key].passes)

    @staticmethod
    def _has_failed(limits: Limits, results: Mapping[str, Measured]) -> bool:
        return any(outcome_of(limits.on_attack(key, result)) == "failed" for key, result in results.items())

    def _scored(self) -> tuple[Rows, Scorer]:
        if self._scoring is None:
            rows = Rows(lambda key, columns: pa.concat_tables(self._tables[key]).select(columns), self._task)
            self._scoring = rows, Scorer(rows.outcomes(), self._titles)
        return self._scoring


def _is_screened(spec: AttackSpec) -> bool:
    return spec.scope == "camera" and len(spec.sample_sizes) > 1 and spec.sample_sizes[0] < CLEARING_SAMPLE
