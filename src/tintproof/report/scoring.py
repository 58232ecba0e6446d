"""From an audit's rows to its figures, and to doubts about the audit itself. It is a pure function."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from tintproof.duplicates import Signatures, among
from tintproof.report.field import PHOTOS_TO_LABEL, expected_in_the_field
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
    Provenance,
    QueryScores,
    SearchResult,
    SingleImage,
    Spread,
)
from tintproof.report.wording import count, percent, span
from tintproof.stats.figures import (
    AttackSpec,
    Break,
    ClassScores,
    ConditionScores,
    Finding,
    SweepResult,
)
from tintproof.stats.intervals import rate
from tintproof.stats.rows import Outcomes, Rows
from tintproof.stats.scores import Scorer, accuracy, further_figures, scores, split_into_conditions
from tintproof.tasks import NO_ANSWER
from tintproof.tasks.base import title_of

_CHECK_THE_SETUP = "Check the weights, the preprocessing and the order of the class names."
_EXPECTATION_SLACK = 0.005
_WITHOUT_A_LABEL, _LARGE_SHARE = {"no label", "not in the table"}, 0.1
_HOPELESS = 0.001
# A few chance matches among thousands of images change no figure, and are not worth a word.
NOTABLE_SHARE = 0.01

Part = TypeVar("Part", bound=ConditionScores)

_MOST_DESTINATIONS = 5
_NO_CHANGE = 1e-5


class Expectations(NamedTuple):
    """What is known of the model and the images beforehand."""

    accuracy: float | None = None
    training_images: Signatures | None = None
    is_training_split: bool = False
    without_a_match: int = 0  # Images that an embedding's score leaves out.


def _findings_in(
    figures: Figures, rows: Rows, expected: Expectations, gray_images: int, unanswered: int
) -> Iterator[Finding]:
    clean, attacks, outcomes = figures.clean, figures.attacks, rows.outcomes()
    if unanswered:
        yield Finding(
            code="nan-outputs",
            serious=True,
            message=f"The model's outputs were NaN or infinite {count(unanswered, 'time')}. Each counts as wrong.",
            remedy="Look for NaN weights, and for divisions that a blank or gray image makes zero.",
        )
    yield from _about_accuracy(outcomes, clean, expected.accuracy)
    if any(each.name == "bgr" and each.drop_ci95 and each.drop_ci95[1] < 0 for each in attacks.values()):
        yield Finding(
            code="better-in-bgr",
            serious=True,
            message="The model does better with red and blue swapped, so it probably expects BGR.",
            remedy="Pass --channels bgr.",
        )
    if figures.field and figures.field.is_unknown:
        yield Finding(
            code="field-content",
            serious=False,
            message=f"The field photos differ in more than color: {'; '.join(figures.field.other_differences)}.",
            remedy=f"Label about {PHOTOS_TO_LABEL} of them, as your data is labeled, and pass those as --field.",
        )
    passed_over = figures.provenance.data.passed_over
    for why in sorted(passed_over.keys() & _WITHOUT_A_LABEL):
        if passed_over[why] > _LARGE_SHARE * (figures.provenance.data.available or clean.images):
            message = f"{count(passed_over[why], 'image')} were left out ({why}), so the figures are for the others."
            remedy = "Label them. If having no label is an answer, pass --task multi-label."
            yield Finding(code="images-left-out", serious=False, message=message, remedy=remedy)
    yield from _about_variety(outcomes, clean)
    yield from _about_the_images(rows, clean, expected, gray_images)


def _about_accuracy(outcomes: Outcomes, clean: CleanResult, expected: float | None) -> Iterator[Finding]:
    if clean.score is None or clean.ci95 is None:
        return
    (low, high), chance = clean.ci95, _chance(outcomes)
    measurement = f"Clean {outcomes.task.score_name} is {percent(clean.score)} ({span(clean.ci95)})"
    has_classes = len(clean.per_class) > 1
    if has_classes and len(np.unique(outcomes.clean, axis=0)) == 1:
        message = f"The model gives the same answer for every image, though they are of {len(clean.per_class)} classes."
        yield Finding(code="near-chance", serious=True, message=message, remedy=_CHECK_THE_SETUP)
    elif clean.score < _HOPELESS or (has_classes and high < chance + min(chance / 2, (1 - chance) / 5)):
        message = f"{measurement}, near a guess's."
        yield Finding(code="near-chance", serious=True, message=message, remedy=_CHECK_THE_SETUP)
    if expected is not None and not low - _EXPECTATION_SLACK <= expected <= high + _EXPECTATION_SLACK:
        message = f"{measurement}, and you expected {percent(expected)}."
        yield Finding(code="unexpected-accuracy", serious=True, message=message, remedy=_CHECK_THE_SETUP)


def _chance(outcomes: Outcomes) -> float:
    """The score of the model's own answers if they were dealt out at random, as in Cohen's kappa."""
    if outcomes.task.label_kind == "masks":
        areas = outcomes.mistakes[0].expected.sum(0)
        shares = areas[areas > 0] / areas.sum()
        return float(np.mean(shares / (2 - shares)))
    if not outcomes.has_one_class_each:
        return replace(outcomes, attacked=np.random.default_rng(0).permutation(outcomes.clean)).score.value
    classes, sizes = np.unique(outcomes.classes, return_counts=True)
    answers = np.bincount(outcomes.clean - NO_ANSWER, minlength=classes.max() - NO_ANSWER + 1)
    by_luck = float(sizes @ answers[classes - NO_ANSWER]) / len(outcomes.clean) ** 2
    # Answers that mostly fall outside the data's classes would make any accuracy look better than chance.
    return max(by_luck, 1 / len(classes)) if len(classes) > 1 / NOTABLE_SHARE else by_luck


def _about_variety(outcomes: Outcomes, clean: CleanResult) -> Iterator[Finding]:
    """An answer that never varies cannot be lost, so it would pass whatever the colors."""
    images, task = count(clean.images, "image"), outcomes.task
    if clean.images == 1:
        return
    if outcomes.labels is not None and outcomes.has_one_class_each:
        message = f"All {images} are of the class '{clean.per_class[0].name}', so a model that ignored them would pass."
        if len(clean.per_class) == 1:
            yield Finding(code="one-class", serious=False, message=message, remedy="Audit on two classes or more.")
    elif task.keeps(outcomes.clean, outcomes.clean[np.zeros(clean.images, int)]).all():
        answer = (
            f"the answer '{clean.per_class[0].name}'" if outcomes.has_one_class_each else "the same answer, or none"
        )
        message = f"All {images} get {answer}, so a model that ignored them would pass."
        remedy = f"{_CHECK_THE_SETUP} Or audit on images that differ."
        yield Finding(code="one-class", serious=False, message=message, remedy=remedy)


def _about_the_images(rows: Rows, clean: CleanResult, expected: Expectations, gray_images: int) -> Iterator[Finding]:
    images = count(clean.images, "image")
    if gray_images > clean.images / 2:
        yield Finding(
            code="mostly-gray",
            serious=False,
            message=f"{gray_images:,} of {images} are gray, with no color to shift.",
            remedy="If the model will see color images, audit on those.",
        )
    if clean.independent and clean.independent < (1 - NOTABLE_SHARE) * clean.images:
        yield Finding(
            code="related-images",
            serious=False,
            message=f"The {images} count as {clean.independent:,}, since copies, and images of one group, count once.",
            remedy="Only different images narrow the intervals.",
        )
    if expected.without_a_match:
        yield Finding(
            code="no-match",
            serious=False,
            message=f"{count(expected.without_a_match, 'image')} had no match to find, and served as distractors only.",
            remedy="To score them, give each class two images that are not copies or of one group.",
        )
    trained_on, remedy = expected.training_images, "Audit on images that it has not seen."
    seen = 0 if trained_on is None or rows.signatures is None else int(among(rows.signatures, trained_on).sum())
    if seen > NOTABLE_SHARE * clean.images:
        message = f"The model was trained or hardened on {seen:,} of these {images}, which flatters it."
        yield Finding(code="seen-in-training", serious=False, message=message, remedy=remedy)
    elif expected.is_training_split:
        message = "These are the data's training images, which flatter a model that learned from them."
        yield Finding(code="seen-in-training", serious=False, message=message, remedy=remedy)


@dataclass(frozen=True)
class Observations:
    """What a run saw of the pixels and of the model, which rows do not hold."""

    findings: list[Finding]
    gray_images: int
    changing: Collection[str]  # The attacks that changed some pixel.
    examples: Mapping[str, list[Example]]
    single_images: list[SingleImage]
    histograms_before: Mapping[str, Histogram]
    histograms_after: Mapping[str, Mapping[int, Histogram]]  # For each strength.


def score(
    specs: Mapping[str, AttackSpec],
    rows: Rows,
    observed: Observations,
    expected: Expectations,
    field: FieldInfo | None,
    provenance: Provenance,
    scorer: Scorer | None = None,
) -> Figures:
    """A `scorer` that has seen these rows already only saves time."""
    titles, outcomes = provenance.model.classes, rows.outcomes()
    scorer, clean = scorer or Scorer(outcomes, titles), _clean_result(outcomes, titles)
    attacks, unanswered = {}, int(rows.task.unanswered(outcomes.attacked).sum())
    for key, spec in specs.items():
        attacked = rows.outcomes(key, spec.randomness == "shared", with_extras=True)
        attacks[key] = _attack_result(key, spec, attacked, scorer, rows, observed, titles)
        unanswered += int(rows.task.unanswered(attacked.attacked).sum())
    if field:
        attacks["field"] = expected_in_the_field(attacks["field"], field, clean)
    figures = Figures(
        task=rows.task.name,
        images=clean.images,
        findings=[],
        clean=clean,
        attacks=attacks,
        field=field,
        portraits=observed.single_images if len(observed.single_images) == clean.images else [],
        provenance=provenance,
    )
    findings = _findings_in(figures, rows, expected, observed.gray_images, unanswered)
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
