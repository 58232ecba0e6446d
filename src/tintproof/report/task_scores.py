"""A task's score on some rows. Either kind gives its interval, and that of a paired difference to one of its kind."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tintproof.report.bootstrap import from_samples
from tintproof.report.statistics import Design, Estimate, Hits, Values, difference, rate, relative_drop


@dataclass(frozen=True)
class Share:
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

    @property
    def value(self) -> float:
        return float(np.nan_to_num(self.samples[0]))

    def estimate(self, design: Design) -> Estimate:
        return from_samples(self.samples, self.images, design.tail)

    def minus(self, other: Any, design: Design) -> Estimate:
        return from_samples(self.samples - other.samples, self.images, design.tail, least=-1)

    def relative_drop_to(self, other: Any, design: Design) -> Estimate | None:
        if not self.value:
            return None
        drops = 1 - other.samples / np.where(self.samples > 0, self.samples, np.nan)
        return from_samples(drops, self.images, design.tail, least=-1)


Score = Share | Resampled
