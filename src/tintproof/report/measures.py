"""From one attack's rows to its rates, each with its interval."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import betaincinv, ndtri

from tintproof.report.bootstrap import from_samples, resampling_weights
from tintproof.report.outcomes import Outcomes
from tintproof.report.record import INTERVALS, Figure, LevelScores, Measured, Scores, SweepResult, WeakClass
from tintproof.report.spec import AttackSpec
from tintproof.report.statistics import TAIL, rate, tail_at_look
from tintproof.tasks import CLASSIFICATION
from tintproof.tasks.base import title_of
from tintproof.tasks.embedding import MOVED

_CLASSES_LOOKED_AT = 3
_Z = float(-ndtri(TAIL))


def measure(spec: AttackSpec, outcomes: Outcomes, titles: Sequence[str]) -> Measured:
    """What the verdict, the gate and the stopping rule go by."""
    parts = conditions(spec, outcomes)
    if spec.strengths:
        levels = [
            LevelScores(label=label, position=position, tail=part.tail, **scores(part))
            for (label, position), part in zip(spec.strengths, parts, strict=True)
        ]
        worst = max(range(len(levels)), key=lambda level: levels[level].harm[0])
        sweep = SweepResult(levels=levels, worst=worst, neutral=dict(spec.neutral), smallest_breaks=[])
        fields = _at_the_worst(parts, levels, worst) | {"sweep": sweep}
    elif spec.randomness == "estimated":
        fields = _with_the_estimates_error([scores(guess) for _, guess in outcomes.split_by(outcomes.trials)])
    else:
        fields = scores(parts[0]) | {"tail": parts[0].tail}
    weakest = _weakest_class(spec, parts, titles)
    return Measured(name=spec.name, kind=spec.kind, scope=spec.scope, weakest_class=weakest, **fields)


def conditions(spec: AttackSpec, outcomes: Outcomes) -> list[Outcomes]:
    """The rows of each strength, or all of them as one, with intervals that allow for where they stopped."""
    if spec.randomness == "estimated":
        return [outcomes.best_guess()]
    parts = [part for _, part in outcomes.split_by(outcomes.trials)] if spec.strengths else [outcomes]
    return [replace(part, tail=tail_at_look(spec.looks, part.image_count)) for part in parts]


def accuracy(outcomes: Outcomes) -> dict[str, Any]:
    if outcomes.labels is None:
        return {"images": outcomes.image_count}
    estimate = outcomes.score.estimate(outcomes.design)
    share = None if outcomes.task.answer_shape else estimate.value
    return {"images": outcomes.image_count, "score": estimate.value, "accuracy": share, "ci95": estimate.interval}


def scores(outcomes: Outcomes) -> dict[str, Any]:
    """The fields of `Scores`."""
    design = outcomes.design
    estimates = {"flip_rate": rate(outcomes.flipped, design)}
    if outcomes.labels is not None:
        clean, attacked = outcomes.clean_score, outcomes.score
        estimates["drop"] = clean.minus(attacked, design)
        if relative := clean.relative_drop_to(attacked, design):
            estimates["relative_drop"] = relative
    fields = accuracy(outcomes)
    for name, estimate in estimates.items():
        fields |= {name: estimate.value, f"{name}_ci95": estimate.interval}
    return fields


def _with_the_estimates_error(guesses: list[dict[str, Any]]) -> dict[str, Any]:
    """The best guess's figures. Each end of an interval moves out by how far the other guesses stray to its side."""
    fields, *others = guesses
    for name, interval in INTERVALS.items():
        if others and fields.get(interval):
            value, (low, high) = fields[name], fields[interval]
            strays = np.array([other[name] - value for other in others])
            below, above = (_Z * np.sqrt(2 * np.square(side).mean()) for side in (strays.clip(max=0), strays.clip(0)))
            least = -1.0 if "drop" in name else 0.0
            low, high = value - math.hypot(value - low, below), value + math.hypot(high - value, above)
            fields[interval] = max(min(least, value), low), min(1.0, high)
    return fields


def _at_the_worst(parts: list[Outcomes], levels: list[LevelScores], worst: int) -> dict[str, Any]:
    """The worst strength's figures, with intervals for the true worst, which may be another strength.

    The worst of many looks worse than it is. So the bound on that side is the furthest of bounds that all hold at
    once. On the other side, the truly worst strength's own bound is enough, and the furthest bound covers it.
    """
    jointly = [Scores(**scores(part.among(len(parts)))) for part in parts]
    fields = levels[worst].model_dump(include=set(Scores.model_fields))

    def intervals(name: str, among: Iterable[Scores]) -> list[tuple[float, float]]:
        return [interval for each in among if (interval := getattr(each, name))]

    for name in ("drop_ci95", "relative_drop_ci95", "flip_rate_ci95"):
        if fields[name]:
            value = fields[name.removesuffix("_ci95")]
            low = max(low for low, _ in intervals(name, jointly))
            fields[name] = min(low, value), max(high for _, high in intervals(name, levels))
    if fields["ci95"]:
        high = min(high for _, high in intervals("ci95", jointly))
        fields["ci95"] = min(low for low, _ in intervals("ci95", levels)), max(high, fields["score"])
    return fields


def _weakest_class(spec: AttackSpec, parts: list[Outcomes], titles: Sequence[str]) -> WeakClass | None:
    """The class that is most surely harmed at some strength, with an interval that allows for having picked it."""
    suspects = [(*each, level) for level, part in enumerate(parts) for each in _suspect_classes(part)]
    weak = []
    for _, label, rows, level in sorted(suspects, key=lambda each: -each[0])[:_CLASSES_LOOKED_AT]:
        strength = spec.strengths[level].label if spec.strengths else None
        weak.append(WeakClass(name=title_of(label, titles), strength=strength, **scores(rows.among(len(parts)))))
    return max(weak, key=lambda each: each.harm[1][0], default=None)


def _suspect_classes(part: Outcomes) -> Iterator[tuple[float, int, Outcomes]]:
    """Harmed classes, each with how sure that roughly is, and with its rows as one among all classes."""
    if not part.has_one_class_each:
        by_class = list(part.by_class())
        for label, rows in by_class:
            if (drop := rows.clean_score.minus(rows.score, rows.design)).value > 0:
                yield drop.low, label, rows.among(len(by_class))
        return
    # There may be a thousand classes, so they are ranked all at once.
    classes, members, sizes = np.unique(part.classes, return_inverse=True, return_counts=True)
    lost = np.bincount(members, part.right_when_clean.astype(float) - part.right)
    sureness = betaincinv(lost.clip(min=1e-9), sizes - lost + 1, TAIL)
    for at in np.argsort(-sureness, kind="stable")[:_CLASSES_LOOKED_AT]:
        if lost[at] > 0:
            yield sureness[at], int(classes[at]), part.take(np.flatnonzero(members == at)).among(len(classes))


def further_figures(outcomes: Outcomes) -> dict[str, Figure]:
    if outcomes.task is CLASSIFICATION or outcomes.confidences is None:
        return {}
    design = outcomes.design
    samples = outcomes.task.further_figures(
        outcomes.attacked, outcomes.clean, outcomes.confidences, outcomes.labels, resampling_weights(design)
    )
    estimates = {
        name: from_samples(each, design.images.count, design.tail, counts_failures=name != MOVED)
        for name, each in samples.items()
    }
    return {name: Figure(value=each.value, ci95=each.interval) for name, each in estimates.items()}
