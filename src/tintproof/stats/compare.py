"""Paired differences between two runs, on the images and draws that they share."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tintproof.stats.figures import Interval, Record
from tintproof.stats.intervals import Estimate, Proportion, Score
from tintproof.stats.outcomes import Outcomes

_ENOUGH_TO_BE_THE_WORST = 100


class Change(Record):
    """`change` is after minus before, and `ci95` its paired interval."""

    images: int
    before: float
    before_ci95: Interval
    after: float
    after_ci95: Interval
    change: float
    ci95: Interval
    joint_ci95: Interval  # Holds at once for all of a sweep's strengths, or for all classes.


def change_between(old: Outcomes, new: Outcomes, among: int = 1) -> Change:
    """For rows that are paired already. `among` is how many such changes are looked at together."""
    was, now = _measured(old).estimate(old.design), _measured(new).estimate(old.design)
    change = _difference(old, new)
    return Change(
        images=old.image_count,
        before=was.value,
        before_ci95=was.interval,
        after=now.value,
        after_ci95=now.interval,
        change=change.value,
        ci95=change.interval,
        joint_ci95=(_difference(old.among(among), new) if among > 1 else change).interval,
    )


def changes_by_class(old: Outcomes, new: Outcomes, same: Mapping[int, int]) -> dict[int, Change]:
    theirs = dict(new.by_class())
    pairs = {label: (part, theirs[same[label]]) for label, part in old.by_class() if same.get(label) in theirs}
    # A label map may have joined classes in one run alone.
    pairs = {label: pair for label, pair in pairs.items() if np.array_equal(pair[0].images, pair[1].images)}
    return {label: change_between(*pair, among=len(pairs)) for label, pair in pairs.items()}


def paired(old: Outcomes, new: Outcomes) -> tuple[Outcomes, Outcomes] | None:
    """The rows for the same image and trial. Where either run may have stopped early, the intervals allow for it."""
    old_keys, new_keys = ((each.trials << 32) + each.images for each in (old, new))
    _, in_old, in_new = np.intersect1d(old_keys, new_keys, assume_unique=True, return_indices=True)
    tail = min(old.tail, new.tail)
    if not len(in_old):
        return None
    # The same units, so that a bootstrap draws the same samples of both.
    return replace(old.take(in_old), tail=tail), replace(new.take(in_new), tail=tail, units=old.units[in_old])


def worst_against_worst(levels: dict[str, tuple[Outcomes, Outcomes]], changes: dict[str, Change]) -> Change:
    """Each model at its own worst strength, as an audit and the gate show it.

    The new worst is no better than the new model anywhere, and the old worst no better than the old anywhere.
    That bounds their difference by paired ones, whichever strengths are truly the worst.
    """
    worse = 1 if next(iter(levels.values()))[0].labels is None else -1
    # Strengths that an audit dropped early have a few easy or hard images, and are no one's worst.
    most = max(change.images for change in changes.values())
    measured = [label for label, change in changes.items() if change.images >= min(most, _ENOUGH_TO_BE_THE_WORST)]
    old_worst = max(measured, key=lambda label: worse * changes[label].before)
    new_worst = max(measured, key=lambda label: worse * changes[label].after)
    was, now = changes[old_worst], changes[new_worst]

    def bounds(pairs: list[tuple[str, str]]) -> list[float]:
        joined = filter(None, (paired(levels[old][0], levels[new][1]) for old, new in pairs))
        return [bound for old, new in joined for bound in _difference(old.among(len(levels)), new).interval]

    from_old_worst = bounds([(old_worst, label) for label in levels])
    to_new_worst = bounds([(label, new_worst) for label in levels])
    change = now.after - was.before
    lows, highs = (to_new_worst, from_old_worst) if worse > 0 else (from_old_worst, to_new_worst)
    interval = min(change, *lows), max(change, *highs)
    before = {"before": was.before, "before_ci95": was.before_ci95, "images": min(was.images, now.images)}
    return now.model_copy(update=before | {"change": change, "ci95": interval, "joint_ci95": interval})


def _measured(outcomes: Outcomes) -> Score:
    return Proportion(outcomes.flipped) if outcomes.labels is None else outcomes.score


def _difference(old: Outcomes, new: Outcomes) -> Estimate:
    return _measured(new).minus(_measured(old), old.design)
