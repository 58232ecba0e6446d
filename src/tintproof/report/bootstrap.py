"""Intervals for scores that are not means over images, such as mAP, from a bootstrap over images."""

import math

import numpy as np
from scipy.special import stdtrit

from tintproof.report.statistics import Design, Estimate, Values

SAMPLES = 200


def resampling_weights(design: Design) -> Values:
    """`(1 + SAMPLES, rows)`: the rows as they are, and then how often each sample holds each.

    They follow from the design alone, so two scores on the same rows are paired. Shared matrices are resampled too.
    """
    random, weights = np.random.default_rng(0), np.ones((1 + SAMPLES, len(design.images.members)))
    for groups in filter(None, (design.images, design.matrices)):
        counts = random.multinomial(groups.count, np.full(groups.count, 1 / groups.count), SAMPLES)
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
