"""Lays out interval charts. They are drawn in HTML, so their text stays readable at any width."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from tintproof.report.record import Interval

_TICK_STEPS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.25, 0.5, 1.0)
_MOST_STEPS = 4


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

    def at(self, value: float) -> str:
        """Where a value lies, as a CSS percentage."""
        return f"{(value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]):.2%}"
