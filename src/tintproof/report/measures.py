"""From one attack's rows to its rates, each with its interval."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import betaincinv, ndtri

from tintproof.report.record import INTERVALS, LevelScores, Measured, Scores, SweepResult, WeakClass
from tintproof.report.rows import Outcomes, title_of
from tintproof.report.spec import AttackSpec
from tintproof.report.statistics import TAIL, difference, rate, relative_drop, tail_at_look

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
    estimate = rate(outcomes.right, outcomes.design)
    return {"images": outcomes.image_count, "accuracy": estimate.value, "ci95": estimate.interval}


def scores(outcomes: Outcomes) -> dict[str, Any]:
    """The fields of `Scores`."""
    design = outcomes.design
    estimates = {"flip_rate": rate(outcomes.flipped, design)}
    if outcomes.labels is not None:
        estimates["drop"] = difference(outcomes.right_when_clean, outcomes.right, design)
        if relative := relative_drop(outcomes.right_when_clean, outcomes.right, design):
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
        fields["ci95"] = min(low for low, _ in intervals("ci95", levels)), max(high, fields["accuracy"])
    return fields


def _weakest_class(spec: AttackSpec, parts: list[Outcomes], titles: Sequence[str]) -> WeakClass | None:
    """The class that is most surely harmed at some strength, with an interval that allows for having picked it."""
    candidates = []
    for level, part in enumerate(parts):
        classes, members, sizes = np.unique(part.classes, return_inverse=True, return_counts=True)
        lost = np.bincount(members, part.right_when_clean.astype(float) - part.right)
        sureness = betaincinv(lost.clip(min=1e-9), sizes - lost + 1, TAIL)
        for at in np.argsort(-sureness, kind="stable")[:_CLASSES_LOOKED_AT]:
            if lost[at] > 0:
                candidates.append((-sureness[at], level, int(classes[at]), len(classes)))
    weak = []
    for _, level, label, class_count in sorted(candidates)[:_CLASSES_LOOKED_AT]:
        rows = parts[level].take(np.flatnonzero(parts[level].classes == label)).among(len(parts) * class_count)
        strength = spec.strengths[level].label if spec.strengths else None
        weak.append(WeakClass(name=title_of(label, titles), strength=strength, **scores(rows)))
    return max(weak, key=lambda each: each.harm[1][0], default=None)
