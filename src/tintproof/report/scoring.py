"""From an audit's rows to its figures. It is a pure function, and every view of a run reads what it returns."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from tintproof.report.field import expected_in_the_field
from tintproof.report.findings import Expectations, findings_in
from tintproof.report.schema import (
    AttackResult,
    ClassAccuracy,
    CleanResult,
    Confusion,
    Destination,
    Example,
    FieldInfo,
    Figures,
    Histogram,
    Portrait,
    Provenance,
    QueryScores,
    SearchResult,
    Spread,
)
from tintproof.stats.figures import (
    AttackSpec,
    Break,
    ClassScores,
    ConditionScores,
    Finding,
    SweepResult,
)
from tintproof.stats.intervals import rate
from tintproof.stats.outcomes import Outcomes
from tintproof.stats.rows import Rows
from tintproof.stats.scores import Scorer, accuracy, further_figures, scores, split_into_conditions
from tintproof.tasks.base import title_of

Part = TypeVar("Part", bound=ConditionScores)

_MOST_DESTINATIONS = 5
_NO_CHANGE = 1e-5


@dataclass(frozen=True)
class Observations:
    """What a run saw of the pixels and of the model, which rows do not hold."""

    findings: list[Finding]
    gray_images: int
    changing: Collection[str]  # The attacks that changed some pixel.
    examples: Mapping[str, list[Example]]
    portraits: list[Portrait]
    histograms_before: Mapping[str, Histogram]
    histograms_after: Mapping[str, Mapping[int, Histogram]]  # For each strength.


@dataclass(frozen=True)
class Scoring:
    """What an audit set out to measure. With its rows, that is all that its figures need."""

    attacks: Mapping[str, AttackSpec]
    expectations: Expectations
    field: FieldInfo | None = None


def score(
    scoring: Scoring, rows: Rows, observed: Observations, provenance: Provenance, scorer: Scorer | None = None
) -> Figures:
    """A `scorer` that has seen these rows already only saves time."""
    titles, outcomes = provenance.model.classes, rows.outcomes()
    scorer, clean = scorer or Scorer(outcomes, titles), _clean_result(outcomes, titles)
    attacks, unanswered = {}, int(rows.task.unanswered(outcomes.attacked).sum())
    for key, spec in scoring.attacks.items():
        attacked = rows.outcomes(key, spec.randomness == "shared", with_extras=True)
        attacks[key] = _attack_result(key, spec, attacked, scorer, rows, observed, titles)
        unanswered += int(rows.task.unanswered(attacked.attacked).sum())
    if scoring.field:
        attacks["field"] = expected_in_the_field(attacks["field"], scoring.field, clean)
    figures = Figures(
        task=rows.task.name,
        images=clean.images,
        findings=[],
        clean=clean,
        attacks=attacks,
        field=scoring.field,
        portraits=observed.portraits if len(observed.portraits) == clean.images else [],
        provenance=provenance,
    )
    findings = findings_in(figures, rows, scoring.expectations, observed.gray_images, unanswered)
    return figures.model_copy(update={"findings": [*observed.findings, *findings]})


def _clean_result(outcomes: Outcomes, titles: Sequence[str]) -> CleanResult:
    classes = outcomes.by_class()
    per_class = [ClassAccuracy(name=title_of(label, titles), **accuracy(part)) for label, part in classes]
    # Figures about change say nothing of the clean images.
    further = {name: each for name, each in further_figures(outcomes).items() if each.value > _NO_CHANGE}
    independent = outcomes.design.images.count
    return CleanResult(**accuracy(outcomes), independent=independent, per_class=per_class, further=further)


def _attack_result(
    key: str,
    spec: AttackSpec,
    with_extras: Outcomes,
    scorer: Scorer,
    rows: Rows,
    observed: Observations,
    titles: Sequence[str],
) -> AttackResult:
    measured, outcomes = scorer.measure(key, spec, with_extras), with_extras.without_extras()
    worst = measured.sweep.worst if measured.sweep else 0
    parts = split_into_conditions(spec, outcomes)
    shown = parts[worst]
    trials = [part for _, part in outcomes.split_by(outcomes.trials)]
    accuracies = [trial.score.value for trial in trials] if _has_trial_scores(outcomes, trials) else None
    flip_rates = [float(trial.flipped.mean()) for trial in trials]
    sweep = measured.sweep and _sweep_in_detail(measured.sweep, parts, _smallest_breaks(with_extras, rows))
    return AttackResult(
        **dict(_in_detail(measured, shown)) | {"sweep": sweep, "changes_colors": key in observed.changing},
        description=spec.description,
        about_color=spec.scope != "control",
        settings=spec.settings,
        randomness=spec.randomness,
        trials=accuracies,
        trial_flip_rates=flip_rates,
        spread=None if sweep else _spread(accuracies, flip_rates, outcomes),
        search=_search_result(outcomes, spec.query_budget) if spec.query_budget else None,
        per_class=[ClassScores(name=title_of(label, titles), **scores(part)) for label, part in shown.by_class()],
        flips_to=_destinations(shown, titles) if shown.has_one_class_each else [],
        confusion=_commonest_confusion(shown, titles) if shown.has_one_class_each else None,
        histogram_before=observed.histograms_before[key],
        histogram_after=observed.histograms_after[key][worst],
        examples=observed.examples[key],
    )


def _has_trial_scores(outcomes: Outcomes, trials: list[Outcomes]) -> bool:
    """mAP is higher on fewer images, so trials that divide the images among them have none that could be compared."""
    divides_the_images = outcomes.shared_draws and trials[0].image_count < outcomes.image_count
    return outcomes.labels is not None and not (outcomes.task.answer_shape and divides_the_images)


def _in_detail(part: Part, outcomes: Outcomes) -> Part:
    """Of the classes that lost nothing and only lack images, the least certain one stands for all."""
    harmed = [weak for weak in part.weak_classes if weak.harm[0] > 0]
    untried = sorted((weak for weak in part.weak_classes if weak.harm[0] <= 0), key=lambda weak: -weak.harm[1][1])
    return part.model_copy(update={"further": further_figures(outcomes), "weak_classes": [*harmed, *untried[:1]]})


def _sweep_in_detail(sweep: SweepResult, parts: list[Outcomes], breaks: list[Break]) -> SweepResult:
    levels = [_in_detail(level, part) for level, part in zip(sweep.levels, parts, strict=True)]
    return sweep.model_copy(update={"levels": levels, "smallest_breaks": breaks})


def _smallest_breaks(outcomes: Outcomes, rows: Rows) -> list[Break]:
    broken = outcomes.take(np.flatnonzero(np.isfinite(outcomes.distances)))
    mildest_first = broken.take(np.lexsort((broken.images, broken.distances)))
    firsts = mildest_first.take(np.sort(np.unique(mildest_first.images, return_index=True)[1]))
    return [
        Break(image_id=rows.image_ids[image], level=level, delta_e=round(distance, 3))
        for image, level, distance in zip(firsts.images, firsts.trials.tolist(), firsts.distances.tolist(), strict=True)
    ]


def _search_result(outcomes: Outcomes, budget: int) -> SearchResult:
    round_numbers = (digit * 10**power for power in range(9) for digit in (1, 2, 5))
    curve = []
    for queries in (*(number for number in round_numbers if number < budget), budget):
        so_far = np.where(outcomes.queries <= queries, outcomes.attacked.T, outcomes.clean.T).T
        curve.append(QueryScores(queries=queries, **scores(replace(outcomes, attacked=so_far))))
    return SearchResult(budget=budget, mean_queries=float(outcomes.queries.mean()), curve=curve)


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


def _commonest_confusion(outcomes: Outcomes, titles: Sequence[str]) -> Confusion | None:
    broken = outcomes.take(np.flatnonzero(outcomes.right_when_clean & ~outcomes.right))
    pairs = Counter(zip(broken.clean.tolist(), broken.attacked.tolist(), strict=True))
    for (before, after), times in pairs.most_common(1):
        return Confusion(before=title_of(before, titles), after=title_of(after, titles), times=times)
    return None


def _spread(accuracies: list[float] | None, flip_rates: list[float], outcomes: Outcomes) -> Spread | None:
    per_trial = accuracies or flip_rates
    if len(per_trial) < 2:
        return None
    deviation = float(np.std(per_trial, ddof=1))
    between = noise = None
    is_a_mean_over_images = not (accuracies and outcomes.task.answer_shape)
    if outcomes.shared_draws and is_a_mean_over_images:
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
