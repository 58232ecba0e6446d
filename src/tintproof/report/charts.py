"""Lays out the page's charts. They are drawn in HTML and SVG, so their text stays readable at any width."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tintproof.report.schema import AttackResult, Histogram, PhysicalShift
from tintproof.stats.figures import Interval, LevelScores, Scores, SweepResult

_TICK_STEPS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.25, 0.5, 1.0)
_MOST_STEPS = 4
_MOST_LABELS = 7
_SIDE_MARGIN = 0.06


@dataclass(frozen=True)
class Axis:
    ticks: list[float]

    @classmethod
    def around(cls, intervals: Iterable[Interval], *also: float) -> "Axis":
        """The tightest axis with round ticks that holds all of these."""
        values = [*(bound for interval in intervals for bound in interval), *also]
        for step in _TICK_STEPS:
            first, last = math.floor(min(values) / step), math.ceil(max(values) / step)
            if last - first <= _MOST_STEPS:
                break
        return cls([tick * step for tick in range(first, max(last, first + 1) + 1)])

    def share(self, value: float) -> float:
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])

    def at(self, value: float) -> str:
        """Where a value lies, as a CSS percentage."""
        return f"{self.share(value):.2%}"


class Point(NamedTuple):
    across: float  # In 0..1.
    label: str
    value: float
    interval: Interval | None


class Curve(NamedTuple):
    key: str
    unit: str
    points: list[Point]
    joined: bool
    clean: float
    field: float | None = None  # Where the field photos lie, across, in 0..1.


def _level_of(scores: Scores) -> tuple[float, Interval]:
    """What charts plot: the score or, without labels, the flip rate."""
    if scores.score is None or scores.ci95 is None:
        return scores.flip_rate, scores.flip_rate_ci95
    return scores.score, scores.ci95


def sweep_curve(key: str, sweep: SweepResult, clean_score: float | None, field: PhysicalShift | None) -> Curve:
    """Against the sweep's first setting, where any others are nearest to neutral."""
    clean = clean_score or 0.0
    if not sweep.neutral:
        places = _spread(range(len(sweep.levels)))
        points = [
            Point(at, level.label, *_against(clean, level)) for at, level in zip(places, sweep.levels, strict=True)
        ]
        return Curve(key, "", points, False, clean)

    (setting, unchanged), *others = sweep.neutral.items()

    def off_center(level: LevelScores) -> float:
        return sum(abs(level.position[name] - neutral) for name, neutral in others)

    nearest = min(sweep.levels, key=off_center)
    shown = [level for level in sweep.levels if all(level.position[n] == nearest.position[n] for n, _ in others)]
    values: dict[float, tuple[float, Interval | None]] = {} if off_center(nearest) else {unchanged: (clean, None)}
    values |= {level.position[setting]: _against(clean, level) for level in shown}
    low, high, marked = min(values), max(values), getattr(field, setting, None)
    across = None if marked is None else _spread([low, high, min(high, max(low, marked))])[-1]
    return Curve(key, setting, _points(values, lambda strength: strength), True, clean, across)


def search_curve(key: str, result: AttackResult) -> Curve:
    values: dict[float, tuple[float, Interval | None]] = {
        scores.queries: _level_of(scores) for scores in (result.search.curve if result.search else ())
    }
    return Curve(key, "queries for each image", _points(values, math.log), True, _clean_level(result))


def histogram_lines(*histograms: Histogram) -> list[dict[str, str]]:
    """SVG points in a 100x100 box for each channel of each histogram, on one scale.

    Heights are roots, or the spike that clipping makes would flatten everything else.
    """
    top = max(max(shares) for histogram in histograms for _, shares in histogram)
    return [
        {
            channel: " ".join(
                f"{100 * at / (len(shares) - 1):.0f},{100 - 98 * math.sqrt(share / top):.0f}"
                for at, share in enumerate(shares)
            )
            for channel, shares in histogram
        }
        for histogram in histograms
    ]


def _against(clean: float, level: LevelScores) -> tuple[float, Interval]:
    """Strengths may have stopped on different samples. Their paired drops from one line keep the curve true."""
    if level.drop is None or level.drop_ci95 is None:
        return _level_of(level)
    value, low, high = (min(1, max(0, clean - drop)) for drop in (level.drop, *reversed(level.drop_ci95)))
    return value, (low, high)


def _points(values: dict[float, tuple[float, Interval | None]], scale: Callable[[float], float]) -> list[Point]:
    strengths = sorted(values)
    points, labeled_at = [], math.inf
    for at, strength in reversed(list(zip(_spread([*map(scale, strengths)]), strengths, strict=True))):
        has_room = labeled_at - at > 0.7 / _MOST_LABELS
        points.append(Point(at, f"{strength:g}" if has_room else "", *values[strength]))
        labeled_at = at if has_room else labeled_at
    return points[::-1]


def _spread(values: Sequence[float]) -> list[float]:
    low, high = min(values), max(values)
    return [
        _SIDE_MARGIN + (1 - 2 * _SIDE_MARGIN) * (each - low) / (high - low) if high > low else 0.5 for each in values
    ]


def _clean_level(result: AttackResult) -> float:
    """On the attack's own sample."""
    return 0.0 if result.score is None else result.score + (result.drop or 0)
