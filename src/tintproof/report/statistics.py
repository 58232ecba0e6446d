"""95% intervals for rates and paired differences, where rows may share an image or a matrix.

docs/statistics.md gives the method, and benchmarks/interval_coverage.py checks it by simulation.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, ndtri, stdtrit

Hits = NDArray[np.bool_]
Values = NDArray[np.float64]
Indices = NDArray[np.int64]

TAIL = 0.025  # The chance that the truth lies beyond each end of an interval.

# A run that may stop early has several chances to be wrong, which share that one. The last look gets most of it.
_LAST_LOOKS_SHARE = 0.6
# A few matrices are far worse than the rest, and a sample that lacks them also looks steady. Student's t misses
# that by a term in 1/n. This is a little more than an exponential distribution needs.
_SKEW_ALLOWANCE = 7


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def interval(self) -> tuple[float, float]:
        return self.low, self.high


class Design:
    """Which independent image each row came from and, where images share draws, which matrix."""

    def __init__(self, images: Indices, matrices: Indices | None = None, tail: float = TAIL) -> None:
        self.tail, self.images = tail, _Groups.of(images)
        self.matrices = None if matrices is None else _Groups.of(matrices)
        self._both = None if matrices is None else _Groups.of((matrices << 32) + images)

    def image_variance(self, values: Values) -> float:
        """The variance of the mean that comes from sampling images, with each image as one cluster."""
        return self.images.squared_sums(values - values.mean()) / len(values) ** 2

    def between_matrices(self, values: Values) -> float:
        """The variance of the matrices' true means, with sampling noise taken out.

        It is how much more two rows agree when they share a matrix than when they share nothing.
        """
        if self.matrices is None or self._both is None:
            return 0.0
        residuals, rows = values - values.mean(), len(values)
        own = self._both.squared_sums(residuals)
        by_matrix, by_image = self.matrices.squared_sums(residuals), self.images.squared_sums(residuals)
        sharing = self.matrices.pairs - self._both.pairs
        unrelated = rows**2 - self.matrices.pairs - self.images.pairs + self._both.pairs
        if not sharing or not unrelated:
            return 0.0
        return max(0.0, (by_matrix - own) / sharing - (own - by_matrix - by_image) / unrelated)

    def matrix_variance(self, values: Values) -> float:
        """The variance of the mean that comes from sampling matrices."""
        pairs = self.matrices.pairs if self.matrices else 0
        return self.between_matrices(values) * pairs / len(values) ** 2

    def variance(self, values: Values) -> float:
        return self.image_variance(values) + self.matrix_variance(values)


def rate(hits: Hits, design: Design) -> Estimate:
    """Clopper-Pearson at the effective sample size (Korn and Graubard, 1998)."""
    share = float(hits.mean())
    size = _effective_size(hits.astype(float), share, design)
    successes, failures = share * size, (1 - share) * size
    low = betaincinv(successes, failures + 1, design.tail) if share > 0 else 0.0
    high = betaincinv(successes + 1, failures, 1 - design.tail) if share < 1 else 1.0
    return Estimate(share, float(low), float(high))


def difference(first: Hits, second: Hits, design: Design) -> Estimate:
    """The paired `first - second`, from the intervals of the two ways to disagree (Zou and Donner, 2008)."""
    only_first, only_second = first & ~second, second & ~first
    plus, minus = rate(only_first, design), rate(only_second, design)
    correlation = _correlation(only_first.astype(float), only_second.astype(float), design)

    def combined(one: float, other: float) -> float:
        return math.sqrt(max(0.0, one**2 + other**2 - 2 * correlation * one * other))

    value = plus.value - minus.value
    low = value - combined(plus.value - plus.low, minus.high - minus.value)
    high = value + combined(plus.high - plus.value, minus.value - minus.low)
    return Estimate(value, max(-1.0, low), min(1.0, high))


def relative_drop(clean: Hits, attacked: Hits, design: Design) -> Estimate | None:
    """The drop as a share of clean accuracy, as the paper reports it. None if that accuracy is zero."""
    if not (accuracy := float(clean.mean())):
        return None
    drop = difference(clean, attacked, design)
    ratio = drop.value / accuracy
    # Widen by the delta method where the denominator's own error adds to the drop's. Never narrow.
    lost = clean.astype(float) - attacked
    plain = design.variance(lost)
    stretch = math.sqrt(max(1.0, design.variance(lost - ratio * clean) / plain)) if plain else 1.0
    low, high = (ratio + (bound - drop.value) * stretch / accuracy for bound in drop.interval)
    return Estimate(ratio, low, min(1.0, high))


def tail_at_look(looks: Sequence[int], images: int) -> float:
    """The tail for an interval at one of several looks, so that it holds whichever look the data stops it at."""
    if len(looks) == 1:
        return TAIL
    return TAIL * (_LAST_LOOKS_SHARE if images >= looks[-1] else (1 - _LAST_LOOKS_SHARE) / (len(looks) - 1))


def images_needed(images: int, value: float, interval: tuple[float, float], limit: float) -> int | None:
    """About how many images would put the interval on one side of the limit, if the value held. None if it is on it."""
    distance = abs(limit - value)
    if distance < 1e-4:
        return None
    reach = abs(interval[limit > value] - value)
    # An interval shrinks with the root of the count, or with the count itself while nothing has gone wrong.
    needed = images * (reach / distance) ** (1 if value in (0, 1) else 2)
    step = 10 ** max(1, len(str(int(needed))) - 2)
    return int(math.ceil(needed * 1.1 / step) * step)


def _effective_size(values: Values, share: float, design: Design) -> float:
    """How many independent rows would be as informative as these."""
    images, binomial = design.images.count, share * (1 - share)
    inverse = 1 / images
    if binomial:
        # A small sample may lack the images that always fail, or always pass. Allow for one of each.
        unseen = (share**2 + (1 - share) ** 2) / images**2
        inverse = min(inverse, (design.image_variance(values) + unseen) / binomial)
    if design.matrices and design.matrices.count == 1:
        inverse += 1  # One matrix says nothing about how matrices differ.
    elif design.matrices and binomial:
        matrices = design.matrices.count
        widening = stdtrit(matrices - 1, design.tail) / ndtri(design.tail) * (1 + _SKEW_ALLOWANCE / matrices)
        inverse += widening**2 * design.matrix_variance(values) / binomial
    return max(1.0, 1 / inverse)


def _correlation(first: Values, second: Values, design: Design) -> float:
    one, other = design.variance(first), design.variance(second)
    if not one or not other:
        return 0.0
    covariance = (one + other - design.variance(first - second)) / 2
    return max(-1.0, min(1.0, covariance / math.sqrt(one * other)))


@dataclass(frozen=True)
class _Groups:
    members: Indices
    count: int
    pairs: int  # Ordered pairs of rows in the same group, each row with itself included.

    @classmethod
    def of(cls, keys: Indices) -> "_Groups":
        _, members, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        return cls(members, len(sizes), int(np.square(sizes).sum()))

    def squared_sums(self, values: Values) -> float:
        return float(np.square(np.bincount(self.members, values)).sum())
