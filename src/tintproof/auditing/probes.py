"""Doubts about an audit that a few extra calls to the model show."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from tintproof.attacks import Attack
from tintproof.attacks.color_searches import MixSearch
from tintproof.auditing.evaluator import target_model
from tintproof.batch import Batch
from tintproof.color.pixels import to_float
from tintproof.errors import reason
from tintproof.models.engines import Engine
from tintproof.runtime.randomness import Draws
from tintproof.stats.figures import Finding

PROBE_IMAGES = 16

_CALL_TOLERANCE = 1e-3
# Of the probe's images, how many queries alone must break, where gradients did not, to be more than luck.
_SUSPICIOUS_BREAKS = 3


class Gradients(NamedTuple):
    usable: bool = False
    finding: Finding | None = None


def probe_gradients(engine: Engine) -> Gradients:
    """Many models have none by design. One whose backward pass fails has a fault, and the report names it."""
    images = engine.model.sample_images().requires_grad_()
    with torch.enable_grad():
        try:
            outputs = engine.plain(images)
        except RuntimeError as error:
            if "requires grad" not in str(error):  # It leaves torch, as for NumPy.
                raise
            return Gradients()
        if not outputs.requires_grad:
            return Gradients()
        task, targets = engine.model.task.on_their_own(outputs)
        try:
            (gradient,) = torch.autograd.grad(task.margin(outputs, targets).sum(), images)
        except RuntimeError as error:
            message = f"The model's backward pass failed ({reason(error):.160}), so searches used queries alone."
            remedy = "Mend that for faster searches, and before fine-tuning."
            return Gradients(finding=Finding(code="failed-gradients", serious=False, message=message, remedy=remedy))
    if gradient.nan_to_num().any():
        return Gradients(usable=True)
    message = "The model's gradients are all zero, so searches used queries alone."
    remedy = "For stronger searches, audit a version without rounding, argmax or saturated outputs."
    return Gradients(finding=Finding(code="zero-gradients", serious=False, message=message, remedy=remedy))


def probe_model(
    engine: Engine, probe: list[Batch], attacks: Sequence[Attack], gradients: Gradients, seed: int
) -> Iterator[Finding]:
    with torch.no_grad():
        first, second = (engine.plain(to_float(probe[0].pixels)) for _ in range(2))
    if not torch.allclose(first, second, _CALL_TOLERANCE, _CALL_TOLERANCE, equal_nan=True):
        yield Finding(
            code="unsteady-outputs",
            serious=True,
            message="The model gave different outputs for the same images, so some flips are not from color.",
            remedy="Turn off what is random in evaluation mode, such as dropout called with training=True.",
        )
    if engine.depends_on_batch:
        yield Finding(
            code="depends-on-batch",
            serious=False,
            message="The model's answer depends on the other images in its batch, so it was given one at a time.",
            remedy="If you serve it in batches, expect answers to vary for that reason too.",
        )
    if gradients.finding:
        yield gradients.finding
    model = target_model(engine, gradients.usable)
    if any(attack.uses_gradients(model) for attack in attacks) and _queries_win(engine, probe, seed):
        yield Finding(
            code="misleading-gradients",
            serious=False,
            message="Queries broke images that gradients did not, so searches by gradient overstate this model.",
            remedy="Search by queries too, with --attack 'mix-search:steps=0'.",
        )


def _queries_win(engine: Engine, probe: list[Batch], seed: int) -> bool:
    """With honest gradients, 8 steps find nearly all that 19 blind queries can."""
    missed, model = 0, target_model(engine, has_gradients=True)
    for batch in probe:
        with torch.no_grad():
            model.task, targets = model.task.on_their_own(model(to_float(batch.pixels)))
        draws = Draws.keyed(seed, "probe", 0, batch.ids)
        by_gradient, by_queries = (
            MixSearch(0.2, steps, 19).run(batch.pixels, targets, model, draws).broken for steps in (8, 0)
        )
        missed += int(by_queries.sum()) - int(by_gradient.sum())
    return missed >= _SUSPICIOUS_BREAKS
