"""The camera shift between two sets of photos that are neither paired nor labeled.

It is the method of moments: shift one set until its color statistics match the other's, trusting each statistic
as far as it is steady from photo to photo. docs/field.md gives the method.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tintproof.color.camera_shift import SETTINGS, settings_for, shifted
from tintproof.color.pixels import to_float
from tintproof.color.spaces import to_linear
from tintproof.color.statistics import black_level_of, color_statistics

Values = NDArray[np.float64]

# No shift explains a real camera exactly. A statistic may be off by this much, however many photos there are.
_MISFIT = 0.01
_SHRINKAGE = 0.02
# How far each setting moves between cameras when it does. Most pairs of cameras differ in only a few.
_USUAL_SIZES = np.array([1.0, 0.5, 0.2, 0.2, 0.25, 0.15, 0.05])
_CHANCE_OF_MOVING = np.array([0.5, 0.7, 0.5, 0.2, 0.2, 0.2, 0.2])
_SIZE_WHEN_STILL = 0.03
# Real shifts differ from ours in form too, and so act like ones that are this much stronger or weaker.
_ERROR_IN_STRENGTH, _ERROR_WHERE_IT_MISFITS = 0.15, 0.35
# Batches of photos from one camera differ by up to this much. No less counts as a shift.
_NOTICEABLE = np.array([0.15, 0.04, 0.04, 0.07, 0.1, 0.07, 0.03])
FALSE_ALARM_RATE = 0.05
_STEPS, _NUDGE = 8, 0.1
_TOO_FAR_FOR_SLOPES = 2  # In deviations between photos.
_SHUFFLES = 999


class ShiftEstimate(NamedTuple):
    settings: Values
    covariance: Values
    black_level: Tensor
    is_found: bool  # If not, the settings are zero, and the covariance says how large a shift could hide.
    p_value: float  # Of a difference this large, if both sets were drawn from one.
    unexplained: float  # The largest difference that the shift leaves in a statistic, in deviations between photos.


def estimate_shift(reference: Tensor, field: Tensor, seed: int) -> ShiftEstimate:
    """From the `color_samples` of both sets."""
    images, target = to_float(reference), color_statistics(to_float(field))
    black_level = black_level_of(images)

    def simulate(settings: Values) -> Values:
        return color_statistics(shifted(images, torch.from_numpy(settings).float()[None], black_level))

    settings = np.zeros(len(SETTINGS))
    fit = _LinearFit(simulate, settings, target)
    p_value = fit.p_value(np.random.default_rng(seed))
    if fit.unexplained() > _TOO_FAR_FOR_SLOPES:
        settings = _gray_world(images, to_float(field))
        fit = _LinearFit(simulate, settings, target)
    for _ in range(_STEPS):
        step = fit.posterior(_USUAL_SIZES).mean - settings
        if (reach := np.abs(step / _USUAL_SIZES).max()) < _NUDGE / 2:
            break
        settings = settings + step / max(1, reach)
        fit = _LinearFit(simulate, settings, target)
    settings, covariance = _averaged_over_models(fit)
    error_in_strength = _ERROR_WHERE_IT_MISFITS if fit.unexplained() > 0 else _ERROR_IN_STRENGTH
    if is_found := p_value <= FALSE_ALARM_RATE and bool((np.abs(settings) >= _NOTICEABLE).any()):
        covariance = covariance * fit.overdispersion() + np.outer(settings, settings) * error_in_strength**2
    else:
        settings, covariance = 0 * settings, covariance + np.outer(settings, settings)
    return ShiftEstimate(settings, covariance, black_level, is_found, p_value, fit.unexplained())


def _gray_world(images: Tensor, field: Tensor) -> Values:
    """The gains alone that give a typical image the field's mean light."""
    before, after = (to_linear(each).mean((2, 3)).median(0).values + 1e-4 for each in (images, field))
    return settings_for(after / before).double().numpy()


class _Posterior(NamedTuple):
    mean: Values
    covariance: Values
    log_evidence: float


class _LinearFit:
    """The gap between the two sets' mean statistics, as a linear function of the settings near one guess."""

    def __init__(self, simulate: Callable[[Values], Values], guess: Values, field: Values) -> None:
        own = simulate(guess)
        pooled = np.vstack([own, field])
        center = np.median(pooled, 0)
        spread = 1.5 * np.median(np.abs(pooled - center), 0) + _MISFIT

        def tamed(statistics: Values) -> Values:
            """Where each photo lies, and how far out. A few odd ones must not outweigh the rest."""
            places = np.arcsinh((statistics - center) / spread)
            return np.hstack([places, np.hypot(1, places)])

        self._own, self._field = tamed(own), tamed(field)
        self._gap = self._field.mean(0) - self._own.mean(0)
        nudges = _NUDGE * _USUAL_SIZES
        nudged = np.stack([tamed(simulate(guess + nudge)).mean(0) for nudge in np.diag(nudges)])
        self._slopes = (nudged - self._own.mean(0)) / nudges[:, None]

        self._sampling = 1 / len(own) + 1 / len(field)
        misfit = np.tile(_MISFIT / spread, 2)
        self._misfit = np.diag(misfit**2)
        within = np.vstack([each - each.mean(0) for each in (self._own, self._field)])
        self._deviations = within.std(0) + misfit
        self._covariance = self._covariance_of_the_gap(within)
        weighted = np.linalg.solve(self._covariance, self._slopes.T).T
        self._information = weighted @ self._slopes.T
        self._pull = weighted @ self._gap + self._information @ guess

    def posterior(self, prior_sizes: Values) -> _Posterior:
        covariance = np.linalg.inv(self._information + np.diag(prior_sizes**-2.0))
        mean = covariance @ self._pull
        log_evidence = (self._pull @ mean + np.linalg.slogdet(covariance)[1]) / 2 - np.log(prior_sizes).sum()
        return _Posterior(mean, covariance, log_evidence)

    def p_value(self, random: np.random.Generator) -> float:
        """Permutation tests of the part of the gap that a small shift would make, and of all of it, for a large one."""
        pooled = np.vstack([self._field, self._own])
        pooled = pooled - pooled.mean(0)
        weighted = np.linalg.solve(self._covariance_of_the_gap(pooled), self._slopes.T).T
        information = weighted @ self._slopes.T + np.diag(_USUAL_SIZES**-2.0)
        scores = np.linalg.solve(np.linalg.cholesky(information), weighted @ pooled.T).T
        return min(1.0, 2 * min(permutation_p_value(each, len(self._field), random) for each in (scores, pooled)))

    def overdispersion(self) -> float:
        """How many times further the statistics stay apart than chance would leave them."""
        misfit = self._gap @ np.linalg.solve(self._covariance, self._gap)
        return max(1.0, float(misfit) / (len(self._gap) - len(SETTINGS)))

    def unexplained(self) -> float:
        """Among the means, and beyond what three standard errors of sampling could leave."""
        gaps, _ = np.split(np.abs(self._gap) / self._deviations, 2)
        return float(gaps.max() - 3 * np.sqrt(self._sampling))

    def _covariance_of_the_gap(self, centered: Values) -> Values:
        """Shrunk toward its diagonal, and the more so, the fewer photos there are."""
        covariance = centered.T @ centered / len(centered)
        covariance += (_SHRINKAGE + len(covariance) / len(centered) / 2) * np.diag(covariance.diagonal())
        return np.asarray(covariance * self._sampling + self._misfit)


def permutation_p_value(vectors: Values, first: int, random: np.random.Generator) -> float:
    """How often a random `first` of the centered vectors have a mean as far from zero as the real first ones."""
    members = np.arange(len(vectors)) < first
    choices = np.vstack([members, random.permuted(np.tile(members, (_SHUFFLES, 1)), axis=1)])
    distances = np.square(choices @ vectors).sum(1)
    return float((distances >= distances[0] * (1 - 1e-9)).mean())


def _averaged_over_models(fit: _LinearFit) -> tuple[Values, Values]:
    """Over every choice of which settings moved, by its evidence. So noise does not move the ones that did not."""
    choices = np.array(list(itertools.product((False, True), repeat=len(SETTINGS))))
    posteriors = [fit.posterior(_USUAL_SIZES * np.where(moved, 1, _SIZE_WHEN_STILL)) for moved in choices]
    means, covariances, evidence = (np.array(each) for each in zip(*posteriors, strict=True))
    evidence += np.log(np.where(choices, _CHANCE_OF_MOVING, 1 - _CHANCE_OF_MOVING)).sum(1)
    weights = np.exp(evidence - evidence.max())
    between = np.cov(means.T, aweights=weights, ddof=0)
    return np.average(means, 0, weights), np.average(covariances, 0, weights) + between
