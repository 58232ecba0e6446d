"""Doubts about an audit that its rows show. A wrong label order or preprocessing looks just like a color weakness."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tintproof.duplicates import Signatures, among
from tintproof.report.field import PHOTOS_TO_LABEL
from tintproof.report.schema import CleanResult, Figures
from tintproof.report.wording import count, percent, span
from tintproof.stats.figures import Finding
from tintproof.stats.outcomes import Outcomes
from tintproof.stats.rows import Rows
from tintproof.tasks import NO_ANSWER

_CHECK_THE_SETUP = "Check the weights, the preprocessing and the order of the class names."
_EXPECTATION_SLACK = 0.005
_WITHOUT_A_LABEL, _LARGE_SHARE = {"no label", "not in the table"}, 0.1
_HOPELESS = 0.001
# A few chance matches among thousands of images change no figure, and are not worth a word.
NOTABLE_SHARE = 0.01


class Expectations(NamedTuple):
    """What is known of the model and the images beforehand."""

    accuracy: float | None = None
    training_images: Signatures | None = None
    is_training_split: bool = False
    without_a_match: int = 0  # Images that an embedding's score leaves out.


def findings_in(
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
