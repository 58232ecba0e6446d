"""Cuts an audit into units of work that depend on neither the ranks nor any interruption."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tintproof.report.statistics import Indices

# An interruption loses the unit in hand, and what has been done since the last save.
_SECONDS_PER_UNIT = 30
# Several, so that their close calls fill a batch of their own, and the work around the model is spread thin.
BATCHES_PER_UNIT = 4


@dataclass(frozen=True)
class Stage:
    """Images that all get the same attacks. A unit is a few batches of them, decoded once and put through each."""

    positions: Indices
    images_so_far: int
    attacks: Sequence[str]
    passes_per_image: int
    unit_size: int
    units: range

    def positions_of(self, units: Indices) -> Indices:
        return self.positions[np.isin(np.arange(len(self.positions)) // self.unit_size + self.units.start, units)]

    def passes_in(self, units: Collection[int]) -> int:
        return len(self.positions_of(np.fromiter(units, np.int64))) * self.passes_per_image


def stages(
    order: Indices,
    work: Mapping[str, tuple[int, int]],
    pauses: Collection[int],
    batch_size: int,
    seconds_per_image: float,
) -> list[Stage]:
    """`work` holds each attack's number of images, taken from the front of `order`, and its passes for each."""
    result: list[Stage] = []
    start = first_unit = 0
    for end in sorted({len(order), *pauses, *(images for images, _ in work.values())}):
        attacks = [key for key, (images, _) in work.items() if images >= end]
        passes = 1 + sum(work[key][1] for key in attacks)
        size = batch_size * BATCHES_PER_UNIT
        while size > 1 and size * passes * seconds_per_image > _SECONDS_PER_UNIT:
            size //= 2
        units = range(first_unit, first_unit + -(-(end - start) // size))
        result.append(Stage(np.sort(order[start:end]), end, attacks, passes, size, units))
        start, first_unit = end, units.stop
    return result
