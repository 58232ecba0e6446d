"""From rows to the figures in a report."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tintproof.report.record import ClassAccuracy, ClassScores, CleanResult, Spread
from tintproof.report.rows import Outcomes
from tintproof.report.statistics import difference, rate, relative_drop


def score_clean(outcomes: Outcomes, class_titles: Sequence[str]) -> CleanResult:
    classes = outcomes.split_by(outcomes.classes)
    per_class = [ClassAccuracy(name=class_titles[label], **_accuracy(part)) for label, part in classes]
    return CleanResult(**_accuracy(outcomes), per_class=per_class)


def score_attack(outcomes: Outcomes, class_titles: Sequence[str]) -> dict[str, Any]:
    """The measured fields of an `AttackResult`."""
    trials = [part for _, part in outcomes.split_by(outcomes.trials)]
    flip_rates = [float(trial.flipped.mean()) for trial in trials]
    accuracies = None if outcomes.labels is None else [float(trial.right.mean()) for trial in trials]
    classes = outcomes.split_by(outcomes.classes)
    return {
        **_scores(outcomes),
        "trials": accuracies,
        "trial_flip_rates": flip_rates,
        "spread": _spread(accuracies or flip_rates, outcomes),
        "per_class": [ClassScores(name=class_titles[label], **_scores(part)) for label, part in classes],
    }


def _accuracy(outcomes: Outcomes) -> dict[str, Any]:
    design = outcomes.design
    if outcomes.labels is None:
        return {"images": design.images.count}
    accuracy = rate(outcomes.right, design)
    return {"images": design.images.count, "accuracy": accuracy.value, "ci95": accuracy.interval}


def _scores(outcomes: Outcomes) -> dict[str, Any]:
    design = outcomes.design
    estimates = {"flip_rate": rate(outcomes.flipped, design)}
    if outcomes.labels is not None:
        estimates["drop"] = difference(outcomes.right_when_clean, outcomes.right, design)
        if relative := relative_drop(outcomes.right_when_clean, outcomes.right, design):
            estimates["relative_drop"] = relative
    fields = _accuracy(outcomes)
    for name, estimate in estimates.items():
        fields |= {name: estimate.value, f"{name}_ci95": estimate.interval}
    return fields


def _spread(per_trial: list[float], outcomes: Outcomes) -> Spread | None:
    if len(per_trial) < 2:
        return None
    deviation = float(np.std(per_trial, ddof=1))
    between = noise = None
    if outcomes.shared_draws:
        # Against the clean result, so that easy and hard images cancel. Without labels, this is the flips.
        lost = outcomes.right_when_clean.astype(float) - outcomes.right
        between = min(deviation, math.sqrt(outcomes.design.between_matrices(lost)))
        noise = math.sqrt(deviation**2 - between**2)
    return Spread(
        mean=float(np.mean(per_trial)),
        deviation=deviation,
        minimum=min(per_trial),
        maximum=max(per_trial),
        images_per_trial=len(outcomes.images) / len(per_trial),
        between_matrices=between,
        sampling_noise=noise,
    )
