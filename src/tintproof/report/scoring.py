"""From an audit's rows to its report. It is a pure function, and every view of a run reads what it returns."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tintproof.report.findings import findings_in
from tintproof.report.measures import accuracy, conditions, further_figures, measure, scores
from tintproof.report.outcomes import Outcomes
from tintproof.report.record import (
    INTERVALS,
    AttackResult,
    Break,
    ClassAccuracy,
    ClassScores,
    CleanResult,
    Confusion,
    Destination,
    Figures,
    Provenance,
    QueryScores,
    SearchResult,
    Spread,
    SweepResult,
)
from tintproof.report.result import Report
from tintproof.report.rows import RowReader
from tintproof.report.spec import Observations, ScoringSpec
from tintproof.report.statistics import rate
from tintproof.tasks.base import title_of

_MOST_DESTINATIONS = 5
_NO_CHANGE = 1e-5


def score(spec: ScoringSpec, rows: RowReader, observed: Observations, provenance: Provenance) -> Report:
    clean = _clean_result(rows.outcomes(), spec.classes)
    attacks = {key: _attack_result(key, spec, rows, observed) for key in spec.attacks}
    if spec.field and spec.field.other_differences:
        attacks["field"] = _unknown(attacks["field"])
    findings = [*observed.findings, *findings_in(spec, rows, clean, attacks, observed.gray_images)]
    return Report.of(
        Figures(
            task=spec.task.name,
            images=clean.images,
            findings=findings,
            clean=clean,
            attacks=attacks,
            field=spec.field,
            portraits=observed.portraits if len(observed.portraits) == clean.images else [],
            provenance=provenance,
        )
    )


def _unknown(result: AttackResult) -> AttackResult:
    """With intervals that rule nothing out, so that neither a verdict nor a gate can lean on its figures."""
    widest = {name: (-1.0 if "drop" in name else 0.0, 1.0) for name in INTERVALS.values() if getattr(result, name)}
    return result.model_copy(update=widest | {"weakest_class": None})


def _clean_result(outcomes: Outcomes, titles: Sequence[str]) -> CleanResult:
    classes = outcomes.by_class()
    per_class = [ClassAccuracy(name=title_of(label, titles), **accuracy(part)) for label, part in classes]
    # Figures about change say nothing of the clean images.
    further = {name: each for name, each in further_figures(outcomes).items() if each.value > _NO_CHANGE}
    independent = outcomes.design.images.count
    return CleanResult(**accuracy(outcomes), independent=independent, per_class=per_class, further=further)


def _attack_result(key: str, spec: ScoringSpec, rows: RowReader, observed: Observations) -> AttackResult:
    attack, titles = spec.attacks[key], spec.classes
    outcomes = rows.outcomes(key, attack.randomness == "shared")
    measured = measure(attack, outcomes, titles)
    worst = measured.sweep.worst if measured.sweep else 0
    parts = conditions(attack, outcomes)
    shown = parts[worst]
    trials = [part for _, part in outcomes.split_by(outcomes.trials)]
    accuracies = [trial.score.value for trial in trials] if _has_trial_scores(outcomes, trials) else None
    flip_rates = [float(trial.flipped.mean()) for trial in trials]
    classes = shown.by_class()
    sweep = measured.sweep and _in_detail(measured.sweep, parts, _smallest_breaks(outcomes, rows))
    return AttackResult(
        **dict(measured) | {"sweep": sweep},
        description=attack.description,
        about_color=attack.scope != "control",
        settings=attack.settings,
        randomness=attack.randomness,
        further=further_figures(shown),
        trials=accuracies,
        trial_flip_rates=flip_rates,
        spread=None if sweep or attack.randomness == "estimated" else _spread(accuracies, flip_rates, outcomes),
        search=_search_result(outcomes, attack.query_budget) if attack.query_budget else None,
        per_class=[ClassScores(name=title_of(label, titles), **scores(part)) for label, part in classes],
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


def _in_detail(sweep: SweepResult, parts: list[Outcomes], breaks: list[Break]) -> SweepResult:
    pairs = zip(sweep.levels, parts, strict=True)
    levels = [level.model_copy(update={"further": further_figures(part)}) for level, part in pairs]
    return sweep.model_copy(update={"levels": levels, "smallest_breaks": breaks})


def _smallest_breaks(outcomes: Outcomes, rows: RowReader) -> list[Break]:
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
