"""From rows to the figures in a report. Each `score_` function returns measured fields of an `AttackResult`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tintproof.report.record import (
    Break,
    ClassAccuracy,
    ClassScores,
    CleanResult,
    Destination,
    LevelScores,
    QueryScores,
    SearchResult,
    Spread,
    SweepResult,
)
from tintproof.report.rows import Outcomes, title_of
from tintproof.report.statistics import Indices, difference, rate, relative_drop

_MOST_DESTINATIONS = 5


def score_clean(outcomes: Outcomes, titles: Sequence[str]) -> CleanResult:
    classes = outcomes.split_by(outcomes.classes)
    per_class = [ClassAccuracy(name=title_of(label, titles), **_accuracy(part)) for label, part in classes]
    return CleanResult(**_accuracy(outcomes), per_class=per_class)


def score_trials(outcomes: Outcomes, titles: Sequence[str]) -> dict[str, Any]:
    fields = _headline(outcomes, titles) | _per_trial(outcomes)
    return fields | {"spread": _spread(fields["trials"] or fields["trial_flip_rates"], outcomes)}


def score_sweep(
    outcomes: Outcomes,
    titles: Sequence[str],
    levels: Sequence[tuple[str, dict[str, Any]]],
    neutral: Mapping[str, float],
    image_ids: Callable[[Indices], list[str]],
) -> dict[str, Any]:
    """A sweep's trials are its levels, and its headline figures are those of the worst."""
    parts = [part for _, part in outcomes.split_by(outcomes.trials)]
    scored = [
        LevelScores(label=label, position=position, **_scores(part))
        for (label, position), part in zip(levels, parts, strict=True)
    ]
    worst = max(range(len(scored)), key=lambda level: scored[level].harm[0])

    # NaN sorts last, so each image's first row is its mildest break, if it has one.
    order = np.lexsort((outcomes.distances, outcomes.images))
    mildest = outcomes.take(order[np.unique(outcomes.images[order], return_index=True)[1]])
    mildest = mildest.take(np.argsort(mildest.distances, kind="stable")[: np.isfinite(mildest.distances).sum()])
    breaks = [
        Break(image_id=image_id, level=level, delta_e=round(distance, 3))
        for image_id, level, distance in zip(
            image_ids(mildest.images), mildest.trials.tolist(), mildest.distances.tolist(), strict=True
        )
    ]
    sweep = SweepResult(levels=scored, worst=worst, neutral=dict(neutral), smallest_breaks=breaks)
    return _headline(parts[worst], titles) | _per_trial(outcomes) | {"sweep": sweep}


def score_search(outcomes: Outcomes, titles: Sequence[str], budget: int) -> dict[str, Any]:
    round_numbers = (digit * 10**power for power in range(9) for digit in (1, 2, 5))
    curve = []
    for queries in (*(number for number in round_numbers if number < budget), budget):
        so_far = np.where(outcomes.queries <= queries, outcomes.attacked, outcomes.clean)
        curve.append(QueryScores(queries=queries, **_scores(replace(outcomes, attacked=so_far))))
    search = SearchResult(budget=budget, mean_queries=float(outcomes.queries.mean()), curve=curve)
    return _headline(outcomes, titles) | _per_trial(outcomes) | {"search": search}


def _headline(outcomes: Outcomes, titles: Sequence[str]) -> dict[str, Any]:
    classes = outcomes.split_by(outcomes.classes)
    per_class = [ClassScores(name=title_of(label, titles), **_scores(part)) for label, part in classes]
    return _scores(outcomes) | {"per_class": per_class, "flips_to": _destinations(outcomes, titles)}


def _per_trial(outcomes: Outcomes) -> dict[str, Any]:
    trials = [part for _, part in outcomes.split_by(outcomes.trials)]
    accuracies = None if outcomes.labels is None else [float(trial.right.mean()) for trial in trials]
    return {"trials": accuracies, "trial_flip_rates": [float(trial.flipped.mean()) for trial in trials]}


def _destinations(outcomes: Outcomes, titles: Sequence[str]) -> list[Destination]:
    flips = outcomes.take(np.flatnonzero(outcomes.flipped))
    outputs, counts = np.unique(flips.attacked, return_counts=True)
    destinations = []
    for output in outputs[np.argsort(-counts, kind="stable")[:_MOST_DESTINATIONS]]:
        share = rate(flips.attacked == output, flips.design)
        destinations.append(
            Destination(name=title_of(output, titles), flips=len(flips.images), share=share.value, ci95=share.interval)
        )
    return destinations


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
