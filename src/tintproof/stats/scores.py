"""From an attack's rows to its rates, and from two runs' rows to their paired changes. Each has its interval."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tintproof.stats.figures import (
    AttackSpec,
    ConditionScores,
    Figure,
    Interval,
    LevelScores,
    Measured,
    Record,
    Scores,
    SweepResult,
    WeakClass,
)
from tintproof.stats.intervals import (
    TAIL,
    Estimate,
    Indices,
    Proportion,
    Resampled,
    Score,
    clopper_pearson,
    from_samples,
    net_losses,
    rate,
    resampling_weights,
)
from tintproof.stats.limits import CLASS_TAIL, FEWEST_LOST, LEAST_CLASS_LIMIT
from tintproof.stats.rows import Outcomes
from tintproof.tasks import CLASSIFICATION
from tintproof.tasks.base import title_of

# A class is tested again until all of its images are in, and those tests share what `CLASS_TAIL` leaves.
_EARLY_CLASS_TAIL = (TAIL - CLASS_TAIL) / 5

_ENOUGH_TO_BE_THE_WORST = 100


class _Scored(NamedTuple):
    """One condition. The intervals of `jointly` hold at once for all of its attack's strengths."""

    own: ConditionScores
    jointly: Scores
    open_classes: Indices  # Those of `own.weak_classes`.
    margin: float


class Scorer:
    """Measures attacks beside one clean pass. Rows are only added, so a condition is scored once for each count."""

    def __init__(self, clean: Outcomes, titles: Sequence[str]) -> None:
        self._titles, self._known = titles, dict[tuple[str, int, int], _Scored]()
        self._latest: dict[tuple[str, int], _Scored] = {}
        self._members: dict[int, Indices] = {}
        if entries := clean.class_entries():
            images, classes = clean.images[entries.rows[entries.is_member]], entries.classes[entries.is_member]
            order = np.argsort(classes, kind="stable")
            labels, starts = np.unique(classes[order], return_index=True)
            self._members = dict(zip(labels.tolist(), np.split(images[order], starts[1:]), strict=False))

    def measure(self, key: str, spec: AttackSpec, outcomes: Outcomes) -> Measured:
        """What the verdict, the gate and the schedule go by. `outcomes` may have extra rows."""
        scored = [self._scored(key, spec, *each) for each in enumerate(split_into_conditions(spec, outcomes))]
        fields = dict(scored[0].own)
        if spec.strengths:
            levels = [
                LevelScores(label=label, position=position, **dict(each.own))
                for (label, position), each in zip(spec.strengths, scored, strict=True)
            ]
            worst = max(range(len(levels)), key=lambda level: (levels[level].harm[0], levels[level].images))
            sweep = SweepResult(levels=levels, worst=worst, neutral=dict(spec.neutral), smallest_breaks=[])
            fields = _at_the_worst(levels[worst], levels, [each.jointly for each in scored]) | {"sweep": sweep}
        harmed = [weak for each in scored for weak in each.own.weak_classes if weak.harm[0] > 0]
        weakest = max(harmed, key=lambda weak: weak.harm[1][0], default=None)
        return Measured(
            name=spec.name, kind=spec.kind, scope=spec.scope, named=spec.named, weakest_class=weakest, **fields
        )

    def margin(self, key: str, number: int) -> float:
        """How far a measured condition leaves the answers from changing. On a few images it says more than any rate."""
        return self._latest[key, number].margin

    def members_of(self, key: str, number: int) -> list[Indices]:
        """For each of a measured condition's `weak_classes`, all of the run's images that have it."""
        return [self._members[label] for label in self._latest[key, number].open_classes.tolist()]

    def _scored(self, key: str, spec: AttackSpec, number: int, rows: Outcomes) -> _Scored:
        if (key, number, len(rows.images)) not in self._known:
            self._known[key, number, len(rows.images)] = self._score(spec, number, rows)
        self._latest[key, number] = self._known[key, number, len(rows.images)]
        return self._latest[key, number]

    def _score(self, spec: AttackSpec, number: int, rows: Outcomes) -> _Scored:
        sample = rows.without_extras()
        fields = scores(sample)
        among = max(1, len(spec.strengths))
        weak = self._weak_classes(rows, spec.strengths[number].label if spec.strengths else None, among)
        return _Scored(
            own=ConditionScores(**fields, tail=sample.tail, weak_classes=list(weak.values())),
            jointly=Scores(**(scores(sample.among(among)) if among > 1 else fields)),
            open_classes=np.array(list(weak), np.int64),
            margin=0.0 if sample.margins is None else float(np.nan_to_num(sample.margins, posinf=0, neginf=0).mean()),
        )

    def _weak_classes(self, rows: Outcomes, strength: str | None, strengths: int) -> dict[int, WeakClass]:
        """Those that are not proved within the least class limit, and either were harmed or have images left to try.

        There may be a thousand classes, so all are scored at once. Related images count once.
        """
        if not self._members or not (entries := rows.class_entries()):
            return {}
        labels = np.array(list(self._members))
        is_known = np.isin(entries.classes, labels)
        columns, at = np.searchsorted(labels, entries.classes[is_known]), entries.rows[is_known]

        def distinct(keys: Indices, among: Any = slice(None)) -> Indices:
            return np.bincount(np.unique((columns << 32)[among] + keys[among]) >> 32, minlength=len(labels))

        def mean(values: Any) -> Any:
            counts = np.bincount(columns, minlength=len(labels))
            return np.bincount(columns, values[is_known], len(labels)) / counts.clip(min=1)

        available = np.array(list(map(len, self._members.values())))
        unseen = available - distinct(rows.images[at], entries.is_member[is_known])
        images, sizes = distinct(rows.images[at]), distinct(rows.units[at]).clip(min=1e-9)
        lost, gained = (mean((sign * (entries.before - entries.after)).clip(min=0)) for sign in (1, -1))
        tails = np.where(unseen > 0, _EARLY_CLASS_TAIL, CLASS_TAIL)
        drops, _, highs = net_losses(lost, gained, sizes, tails)
        lows = net_losses(lost, gained, sizes, tails / len(labels) / strengths)[1]
        is_open = (highs > LEAST_CLASS_LIMIT) & ((drops > 0) | ((unseen > 0) & (available >= FEWEST_LOST)))

        rights, flips = mean(entries.after), mean(entries.is_changed)
        right_bounds, flip_bounds = (np.transpose(clopper_pearson(each, sizes, tails)) for each in (rights, flips))
        weak = {}
        for column in np.flatnonzero(is_open).tolist():
            loss = drops[column], (lows[column], highs[column])
            if rows.labels is None:
                figures = {"flip_rate": loss[0], "flip_rate_ci95": loss[1]}
            else:
                figures = {"flip_rate": flips[column], "flip_rate_ci95": tuple(flip_bounds[column])}
                figures |= {"score": rights[column], "ci95": tuple(right_bounds[column]), "drop": loss[0]}
                figures |= {"drop_ci95": loss[1], "accuracy": rights[column] if rows.has_one_class_each else None}
            label = int(labels[column])
            name = title_of(label, self._titles)
            weak[label] = WeakClass(
                name=name, strength=strength, images=images[column], unseen=unseen[column], **figures
            )
        return weak


def split_into_conditions(spec: AttackSpec, outcomes: Outcomes) -> list[Outcomes]:
    """The rows of each strength, or all of them as one, with intervals that allow for where they stopped."""
    parts = [part for _, part in outcomes.split_by(outcomes.trials)] if spec.strengths else [outcomes]
    return [replace(part, tail=spec.tail_at(part.without_extras().image_count)) for part in parts]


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
    fields = accuracy(outcomes) | {"f1_drop": _f1_drop(outcomes)}
    for name, estimate in estimates.items():
        fields |= {name: estimate.value, f"{name}_ci95": estimate.interval}
    return fields


def _f1_drop(outcomes: Outcomes) -> Figure | None:
    if outcomes.labels is None or not outcomes.task.has_thresholds or outcomes.of_one_class:
        return None
    design = outcomes.design
    weights = resampling_weights(design)
    clean, attacked = (Resampled(each.micro_f1(weights), design.images.count) for each in outcomes.mistakes)
    return Figure.of(clean.minus(attacked, design))


def _at_the_worst(worst: LevelScores, levels: list[LevelScores], jointly: list[Scores]) -> dict[str, Any]:
    """The worst strength's figures, with intervals for the true worst, which may be another strength.

    The worst of many looks worse than it is. So the bound on that side is the furthest of bounds that all hold at
    once. On the other side, the truly worst strength's own bound is enough, and the furthest bound covers it.
    """
    fields = {name: getattr(worst, name) for name in Scores.model_fields}

    def intervals(name: str, among: Iterable[Scores]) -> list[tuple[float, float]]:
        return [interval for each in among if (interval := getattr(each, name))]

    def widened(value: float, own: list[tuple[float, float]], joint: list[tuple[float, float]]) -> tuple[float, float]:
        return min(value, max(low for low, _ in joint)), max(high for _, high in own)

    for name in ("drop_ci95", "relative_drop_ci95", "flip_rate_ci95"):
        if fields[name]:
            fields[name] = widened(
                fields[name.removesuffix("_ci95")], intervals(name, levels), intervals(name, jointly)
            )
    if drop := worst.f1_drop:
        own, joint = ([each.f1_drop.ci95 for each in among if each.f1_drop] for among in (levels, jointly))
        fields["f1_drop"] = Figure(value=drop.value, ci95=widened(drop.value, own, joint))
    if fields["ci95"]:
        high = min(high for _, high in intervals("ci95", jointly))
        fields["ci95"] = min(low for low, _ in intervals("ci95", levels)), max(high, fields["score"])
    return fields


def further_figures(outcomes: Outcomes) -> dict[str, Figure]:
    if outcomes.task is CLASSIFICATION or outcomes.confidences is None:  # It has none, and bootstraps are slow.
        return {}
    design = outcomes.design
    samples = outcomes.task.further_figures(
        outcomes.attacked, outcomes.clean, outcomes.confidences, outcomes.labels, resampling_weights(design)
    )
    estimates = {
        name: from_samples(each, design.images.count, design.tail, counts_failures=name not in outcomes.task.amounts)
        for name, each in samples.items()
    }
    return {name: Figure.of(each) for name, each in estimates.items()}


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
