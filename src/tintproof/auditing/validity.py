"""Checks on the audit itself. A wrong label order or preprocessing step looks just like a color weakness."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import torch

from tintproof.attacks import Attack, Search
from tintproof.attacks.color_searches import MixSearch
from tintproof.auditing.judge import Judge
from tintproof.batch import Batch
from tintproof.color.pixels import to_float
from tintproof.report.figures import count, percent, span
from tintproof.report.record import AttackResult, CleanResult, Finding
from tintproof.runtime.randomness import Draws

PROBE_IMAGES = 32

_CALL_TOLERANCE = 1e-3
_EXPECTATION_SLACK = 0.005
# Of the probe's images, how many queries alone must break, where gradients did not, to be more than luck.
_SUSPICIOUS_BREAKS = 3


def check_model(judge: Judge, probe: list[Batch], attacks: Sequence[Attack], seed: int) -> Iterator[Finding]:
    """What a few images show about the model."""
    with torch.no_grad():
        first, second = (judge.logits(to_float(probe[0].pixels)) for _ in range(2))
    if not torch.allclose(first, second, _CALL_TOLERANCE, _CALL_TOLERANCE, equal_nan=True):
        yield Finding(
            code="unsteady-outputs",
            serious=True,
            message="The model gave different outputs for the same images, so some flips are not from color.",
            remedy="Turn off what is random in evaluation mode, such as dropout called with training=True.",
        )
    if not any(isinstance(attack, Search) for attack in attacks):
        return
    if judge.gradient_size == 0:
        yield Finding(
            code="zero-gradients",
            serious=False,
            message="The model's gradients are all zero, so searches used queries alone.",
            remedy="For stronger searches, audit a version without rounding, argmax or saturated outputs.",
        )
    elif judge.gradient_size and _rely_on_gradients(attacks) and _queries_win(judge, probe, seed):
        yield Finding(
            code="misleading-gradients",
            serious=False,
            message="Queries broke images that gradients did not, so searches by gradient overstate this model.",
            remedy="Search by queries too, with --attack 'mix-search:steps=0'.",
        )


def check_results(
    clean: CleanResult, attacks: Iterable[AttackResult], counts: Counter[str], expected: float | None
) -> Iterator[Finding]:
    setup = "Check the weights, the preprocessing and the order of the class names."
    if unanswered := counts["unanswered"]:
        yield Finding(
            code="nan-outputs",
            serious=True,
            message=f"The model's outputs were NaN or infinite {count(unanswered, 'time')}. Each counts as wrong.",
            remedy="Look for NaN weights, and for divisions that a blank or gray image makes zero.",
        )
    if clean.accuracy is not None and clean.ci95:
        (low, high), measurement = clean.ci95, f"Clean accuracy is {percent(clean.accuracy)} ({span(clean.ci95)})"
        if clean.accuracy == 0 or high < min(1.5 / len(clean.per_class), 0.6):
            yield Finding(code="near-chance", serious=True, message=f"{measurement}, near a guess's.", remedy=setup)
        if expected is not None and not low - _EXPECTATION_SLACK <= expected <= high + _EXPECTATION_SLACK:
            message = f"{measurement}, and you expected {percent(expected)}."
            yield Finding(code="unexpected-accuracy", serious=True, message=message, remedy=setup)
    for result in attacks:
        if result.name == "bgr" and result.drop_ci95 and result.drop_ci95[1] < 0:
            yield Finding(
                code="better-in-bgr",
                serious=True,
                message="The model does better with red and blue swapped, so it probably expects BGR.",
                remedy="Pass --channels bgr.",
            )
    if (gray := counts["gray images"]) > clean.images / 2:
        yield Finding(
            code="mostly-gray",
            serious=False,
            message=f"{gray:,} of {count(clean.images, 'image')} are gray, with no color to shift.",
            remedy="If the model will see color images, audit on those.",
        )


def _rely_on_gradients(attacks: Iterable[Attack]) -> bool:
    return any(
        isinstance(attack, Search) and (attack.needs_gradients or (isinstance(attack, MixSearch) and attack.steps))
        for attack in attacks
    )


def _queries_win(judge: Judge, probe: list[Batch], seed: int) -> bool:
    """With honest gradients, 8 steps find nearly all that 19 blind queries can."""
    missed = 0
    for batch in probe:
        with torch.no_grad():
            targets = judge.logits(to_float(batch.pixels)).argmax(1)
        draws, oracle = Draws.keyed(seed, "probe", 0, batch.ids), judge.oracle()
        by_gradient, by_queries = (
            MixSearch(0.2, steps, 19).run(batch.pixels, targets, oracle, draws).broken for steps in (8, 0)
        )
        missed += int(by_queries.sum()) - int(by_gradient.sum())
    return missed >= _SUSPICIOUS_BREAKS
