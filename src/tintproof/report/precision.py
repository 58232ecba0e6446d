"""--precision-target: when an audit's intervals are narrow enough."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tintproof.errors import InputError
from tintproof.report.limits import Share, read_share
from tintproof.report.outcomes import Outcomes
from tintproof.report.statistics import Estimate, rate

_FIRST_LOOK = 200
_LOOK_DIGITS = (1, 1.5, 2, 3, 4, 5, 6, 7, 8)


@dataclass(frozen=True)
class PrecisionTarget:
    """The rule looks at the intervals' widths and never at where they lie, and only at round image counts."""

    half_width: float

    @classmethod
    def read(cls, given: Share) -> "PrecisionTarget":
        if not (half_width := read_share("--precision-target", given, ceiling=True)):
            raise InputError("--precision-target must be above 0, such as 1% for intervals of ±1 point.")
        return cls(half_width)

    @property
    def most_images(self) -> int:
        """Enough for the noisiest figure there can be: a difference that is +1 or -1 with equal odds."""
        return math.ceil(4.5 / self.half_width**2)

    @property
    def matrices(self) -> int:
        """So many that a deviation of 6 points between them takes up under half of the width."""
        return math.ceil((0.25 / self.half_width) ** 2)

    def looks(self, least: int, available: int) -> list[int]:
        counts = (int(digit * 10**power) for power in range(2, 10) for digit in _LOOK_DIGITS)
        return [count for count in counts if max(least, _FIRST_LOOK) <= count < available]

    def is_met(self, outcomes: Iterable[Outcomes]) -> bool:
        estimates = (estimate for each in outcomes for estimate in _headline(each))
        return all(estimate.high - estimate.low <= 2 * self.half_width for estimate in estimates)


def _headline(outcomes: Outcomes) -> Iterator[Estimate]:
    design = outcomes.design
    yield rate(outcomes.flipped, design)
    if outcomes.labels is not None:
        yield outcomes.score.estimate(design)
        yield outcomes.clean_score.minus(outcomes.score, design)
