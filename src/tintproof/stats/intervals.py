"""95% intervals for rates, other scores and paired differences, where rows may share an image or a matrix.

docs/statistics.md gives the method, and benchmarks/interval_coverage.py checks it by simulation.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, ndtri, stdtrit

Hits = NDArray[np.bool_]
Values = NDArray[np.float64]
Indices = NDArray[np.int64]

TAIL = 0.025  # The chance that the truth lies beyond each end of an interval.

# A few matrices are far worse than the rest, and a sample that lacks them also looks steady. Student's t misses
# that by a term in 1/n. This is a little more than an exponential distribution needs.
_SKEW_ALLOWANCE = 7
_BOOTSTRAP_SAMPLES = 200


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
    return Estimate(share, *map(float, clopper_pearson(share, size, design.tail)))


def difference(first: Hits, second: Hits, design: Design) -> Estimate:
    """The paired `first - second`."""
    gap = first.astype(float) - second
    only_first, only_second = gap.clip(min=0), (-gap).clip(min=0)
    correlation = _correlation(only_first, only_second, design)
    return Estimate(*map(float, _mover(rate(only_first, design), rate(only_second, design), correlation)))


def net_losses(lost: Values, gained: Values, sizes: Values, tail: float | Values) -> tuple[Values, Values, Values]:
    """`difference` for many samples at once, from their shares of rows lost and gained: value, low and high."""
    plus, minus = ((each, *clopper_pearson(each, sizes, tail)) for each in (lost, gained))
    odds = lost * gained / ((1 - lost) * (1 - gained)).clip(min=1e-12)
    return _mover(plus, minus, -np.sqrt(odds.clip(max=1)))


def clopper_pearson(share: Any, size: Any, tail: Any) -> tuple[Any, Any]:
    successes, failures = share * size, (1 - share) * size
    low = np.where(share > 0, betaincinv(successes, failures + 1, tail), 0.0)
    return low, np.where(share < 1, betaincinv(successes + 1, failures, 1 - tail), 1.0)


def _mover(plus: tuple[Any, ...], minus: tuple[Any, ...], correlation: Any) -> tuple[Any, Any, Any]:
    """A difference's interval from those of its two terms (Zou and Donner, 2008)."""

    def combined(one: Any, other: Any) -> Any:
        return np.sqrt(np.maximum(0.0, one**2 + other**2 - 2 * correlation * one * other))

    (first, first_low, first_high), (second, second_low, second_high) = plus, minus
    value = first - second
    low = value - combined(first - first_low, second_high - second)
    high = value + combined(first_high - first, second - second_low)
    return value, np.maximum(-1.0, low), np.minimum(1.0, high)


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


def resampling_weights(design: Design) -> Values:
    """`(1 + samples, rows)`: the rows as they are, and then how often each sample holds each.

    They follow from the design alone, so two scores on the same rows are paired. Shared matrices are resampled too.
    """
    random, weights = np.random.default_rng(0), np.ones((1 + _BOOTSTRAP_SAMPLES, len(design.images.members)))
    for groups in filter(None, (design.images, design.matrices)):
        counts = random.multinomial(groups.count, np.full(groups.count, 1 / groups.count), _BOOTSTRAP_SAMPLES)
        weights[1:] *= counts[:, groups.members]
    return weights


def from_samples(samples: Values, images: int, tail: float, least: float = 0, counts_failures: bool = True) -> Estimate:
    """Student's t on the samples' deviation, which unlike their percentiles serves for any tail.

    A bootstrap sees only what happened. So there is also room for the failures that so many images could have missed.
    """
    value, others = float(np.nan_to_num(samples[0])), samples[1:][np.isfinite(samples[1:])]
    deviation = float(others.std()) if len(others) > 1 else 1.0
    unseen = 1 - tail ** (1 / max(1, images)) if counts_failures else 0
    reach = math.hypot(-stdtrit(max(1, images - 1), tail) * deviation, unseen)
    return Estimate(value, max(min(least, value), value - reach), min(max(1, value), value + reach))


@dataclass(frozen=True)
class Proportion:
    """The share of rows that are right."""

    hits: Hits

    @property
    def value(self) -> float:
        return float(self.hits.mean())

    def estimate(self, design: Design) -> Estimate:
        return rate(self.hits, design)

    def minus(self, other: Any, design: Design) -> Estimate:
        return difference(self.hits, other.hits, design)

    def relative_drop_to(self, other: Any, design: Design) -> Estimate | None:
        return relative_drop(self.hits, other.hits, design)


@dataclass(frozen=True)
class Resampled:
    """A score on the rows, and then on each bootstrap sample of them. `images` are the independent ones behind it."""

    samples: Values
    images: int
    optimism: float = 0  # How much too high it may be for having few examples.

    @property
    def value(self) -> float:
        return float(np.nan_to_num(self.samples[0]))

    def estimate(self, design: Design) -> Estimate:
        estimate = from_samples(self.samples, self.images, design.tail)
        return estimate._replace(low=max(0.0, estimate.low - self.optimism))

    def minus(self, other: Any, design: Design) -> Estimate:
        estimate = from_samples(self.samples - other.samples, self.images, design.tail, least=-1)
        return _widened_by(estimate, self.optimism - other.optimism)

    def relative_drop_to(self, other: Any, design: Design) -> Estimate | None:
        if not self.value:
            return None
        drops = 1 - other.samples / np.where(self.samples > 0, self.samples, np.nan)
        estimate = from_samples(drops, self.images, design.tail, least=-1)
        return _widened_by(estimate, (self.optimism - other.optimism) / self.value)


def _widened_by(drop: Estimate, hidden: float) -> Estimate:
    """Few examples flatter the lower of two scores more, which hides a part of their difference."""
    return drop._replace(low=max(-1.0, drop.low + min(0, hidden)), high=min(1.0, drop.high + max(0, hidden)))


# Either kind gives its interval, and that of a paired difference to one of its kind.
Score = Proportion | Resampled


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
