"""Whether two sets of photos show the same kinds of things. They differ only where that is both sure and large."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from tintproof.color.shift_estimation import Values, permutation_p_value
from tintproof.tasks import Task

_SURE = 0.005
_LARGE_IN_OUTPUTS = 0.04  # Of their variance between photos.
_LARGE_IN_LAYOUT, _LEAST_DEVIATION = 0.3, 0.02  # In deviations between photos.
_DIRECTIONS = 2


def outputs_differ(task: Task, ours: Tensor, theirs: Tensor, seed: int) -> bool:
    one, other = (F.normalize(_vectors(task, each)).numpy() for each in (ours, theirs))
    pooled = np.vstack([one, other])
    variance = pooled.var(0).sum()
    distance = np.square(one.mean(0) - other.mean(0)).sum() - variance * (1 / len(one) + 1 / len(other))
    p_value = permutation_p_value(pooled - pooled.mean(0), len(one), np.random.default_rng(seed))
    return bool(p_value <= _SURE and distance > _LARGE_IN_OUTPUTS * variance)


def layouts_differ(one: Values, other: Values) -> bool:
    """In any statistic, beyond what three standard errors of sampling could leave."""
    errors = np.sqrt(one.var(0) / len(one) + other.var(0) / len(other))
    deviations = np.sqrt((one.var(0) + other.var(0)) / 2) + _LEAST_DEVIATION
    return bool((np.abs(one.mean(0) - other.mean(0)) - 3 * errors > _LARGE_IN_LAYOUT * deviations).any())


def log_likelihoods(task: Task, simulations: Sequence[Tensor], observed: Tensor) -> Values:
    """Of the observed outputs under each simulation, by their means: how sure, how large, and in which direction."""
    units = F.normalize(_vectors(task, observed)).numpy()
    directions = np.linalg.svd(units - units.mean(0), full_matrices=False).Vh[:_DIRECTIONS]

    def summary(outputs: Tensor) -> Values:
        vectors, (own_task, targets) = _vectors(task, outputs), task.on_their_own(outputs)
        sizes = [own_task.confidence(outputs, targets).numpy(), vectors.norm(dim=1).numpy()]
        return np.column_stack([*sizes, F.normalize(vectors).numpy() @ directions.T])

    def log_likelihood(ours: Values, theirs: Values) -> float:
        gap, misfit = theirs.mean(0) - ours.mean(0), np.diag(theirs.var(0) / len(theirs) + 1e-8)
        covariance = np.cov(ours.T) / len(ours) + np.cov(theirs.T) / len(theirs) + misfit
        return float(-gap @ np.linalg.solve(covariance, gap) / 2)

    return np.array([log_likelihood(summary(each), summary(observed)) for each in simulations])


def _vectors(task: Task, outputs: Tensor) -> Tensor:
    return task.as_vectors(outputs).nan_to_num().double()
