"""Doubts about an audit that its rows show. A wrong label order or preprocessing looks just like a color weakness."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from tintproof.duplicates import among
from tintproof.report.figures import count, percent, span
from tintproof.report.outcomes import Outcomes
from tintproof.report.record import AttackResult, CleanResult, Finding
from tintproof.report.rows import CLEAN, RowReader
from tintproof.report.spec import ScoringSpec
from tintproof.tasks import NO_ANSWER

_CHECK_THE_SETUP = "Check the weights, the preprocessing and the order of the class names."
_EXPECTATION_SLACK = 0.005
_HOPELESS = 0.001
# A few chance matches among thousands of images change no figure, and are not worth a word.
_NOTABLE_SHARE = 0.01


def findings_in(
    spec: ScoringSpec, rows: RowReader, clean: CleanResult, attacks: Mapping[str, AttackResult], gray_images: int
) -> Iterator[Finding]:
    if unanswered := sum(int(spec.task.unanswered(rows.outcomes(key).attacked).sum()) for key in (CLEAN, *attacks)):
        yield Finding(
            code="nan-outputs",
            serious=True,
            message=f"The model's outputs were NaN or infinite {count(unanswered, 'time')}. Each counts as wrong.",
            remedy="Look for NaN weights, and for divisions that a blank or gray image makes zero.",
        )
    yield from _about_accuracy(rows.outcomes(), clean, spec.expected_accuracy)
    if any(each.name == "bgr" and each.drop_ci95 and each.drop_ci95[1] < 0 for each in attacks.values()):
        yield Finding(
            code="better-in-bgr",
            serious=True,
            message="The model does better with red and blue swapped, so it probably expects BGR.",
            remedy="Pass --channels bgr.",
        )
    if spec.field and (differences := spec.field.other_differences):
        yield Finding(
            code="field-content",
            serious=False,
            message=f"The field photos differ in more than color: {'; '.join(differences)}.",
            remedy="Give field photos of the same kinds of things, framed alike. Or label some, and audit on those.",
        )
    yield from _about_the_images(spec, rows, clean, gray_images)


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
    if not outcomes.has_one_class_each:
        return replace(outcomes, attacked=np.random.default_rng(0).permutation(outcomes.clean)).score.value
    classes, sizes = np.unique(outcomes.classes, return_counts=True)
    answers = np.bincount(outcomes.clean - NO_ANSWER, minlength=classes.max() - NO_ANSWER + 1)
    by_luck = float(sizes @ answers[classes - NO_ANSWER]) / len(outcomes.clean) ** 2
    # Answers that mostly fall outside the data's classes would make any accuracy look better than chance.
    return max(by_luck, 1 / len(classes)) if len(classes) > 1 / _NOTABLE_SHARE else by_luck


def _about_the_images(spec: ScoringSpec, rows: RowReader, clean: CleanResult, gray_images: int) -> Iterator[Finding]:
    images = count(clean.images, "image")
    if gray_images > clean.images / 2:
        yield Finding(
            code="mostly-gray",
            serious=False,
            message=f"{gray_images:,} of {images} are gray, with no color to shift.",
            remedy="If the model will see color images, audit on those.",
        )
    if len(clean.per_class) == 1 < clean.images and not spec.task.answer_shape:
        subject = "are of the class" if clean.score is not None else "get the answer"
        yield Finding(
            code="one-class",
            serious=False,
            message=f"All {images} {subject} '{clean.per_class[0].name}', so a model that ignored them would pass.",
            remedy="Audit on images of two classes or more.",
        )
    if clean.independent and clean.independent < (1 - _NOTABLE_SHARE) * clean.images:
        yield Finding(
            code="related-images",
            serious=False,
            message=f"The {images} count as {clean.independent:,}, since copies, and images of one group, count once.",
            remedy="Only different images narrow the intervals.",
        )
    if spec.training_images is not None and rows.signatures is not None:
        seen = int(among(rows.signatures, spec.training_images).sum())
        if seen > _NOTABLE_SHARE * clean.images:
            yield Finding(
                code="seen-in-training",
                serious=False,
                message=f"The model was trained or hardened on {seen:,} of these {images}, which flatters it.",
                remedy="Audit on images that it has not seen.",
            )
