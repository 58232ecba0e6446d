"""What happens to a batch: predict on it clean, shift it, predict again, and write rows. And probes of the model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from tintproof.attacks import Attack
from tintproof.attacks.base import Proposal, TargetModel
from tintproof.attacks.search import MixSearch
from tintproof.auditing.pictures import LARGE_SIDE, ExampleSampler, Predicted, Tally, count_levels
from tintproof.auditing.spec import AuditSpec
from tintproof.batch import Batch
from tintproof.color.spaces import mean_difference, to_float
from tintproof.duplicates import signatures_of
from tintproof.errors import reason
from tintproof.models.engines import Engine
from tintproof.options import Running
from tintproof.report.schema import ShiftedView, SingleImage
from tintproof.runtime.devices import MicroBatches
from tintproof.runtime.randomness import Draws
from tintproof.stats.figures import Finding
from tintproof.stats.intervals import Indices
from tintproof.stats.rows import CLEAN, SCHEMA, new_rows
from tintproof.stats.sequential import Request
from tintproof.tasks import Answers

# Several batches are evaluated together, so that their close calls fill one, and the work around the model is spread.
BATCHES_AT_ONCE = 4
# A JPEG's rounding leaves about this much chroma in a gray photo.
_GRAY_LEVELS = 3
# Later rounds come back to the first images. So many bytes of those are kept, and others are decoded again.
_BYTES_KEPT = 2**29

PROBE_IMAGES = 16

_CALL_TOLERANCE = 1e-3
# Of the probe's images, how many queries alone must break, where gradients did not, to be more than luck.
_SUSPICIOUS_BREAKS = 3


def target_model(engine: Engine, has_gradients: bool, exact: bool = True) -> TargetModel:
    """The model as an attack gets to see it. Unless `exact`, only its answers are float32's, and not its margins."""
    size = engine.batches.size * (1 if exact else BATCHES_AT_ONCE)
    logits = engine.exact if exact else engine.screened
    return TargetModel(logits, size, has_gradients, MicroBatches(engine.batches.size), engine.model.task)


class _Kept(NamedTuple):
    pixels: Tensor
    label: Tensor | None
    outputs: Tensor


class CleanImages:
    """Decodes images and asks the model about them, unless it still has them from an earlier round."""

    def __init__(self, spec: AuditSpec, engine: Engine, workers: int | None, gallery: Tensor | None) -> None:
        """A `gallery` has all clean outputs."""
        self._spec, self._engine, self._workers, self._gallery = spec, engine, workers, gallery
        self._places = np.full(len(spec.images), len(spec.images))
        self._places[spec.order] = np.arange(len(spec.order))
        self._revisited = max(
            (plan.sample_sizes[-1] for plan in spec.plans.values() if len(plan.sample_sizes) > 1), default=0
        )
        self._kept: dict[int, _Kept] = {}

    def stream(self, pieces: Sequence[Indices]) -> Iterator[tuple[Batch, Predicted]]:
        """`pieces` are ascending positions, and all but the last are of one length."""
        are_kept = [all(position in self._kept for position in piece.tolist()) for piece in pieces]
        missing = [piece for piece, is_kept in zip(pieces, are_kept, strict=True) if not is_kept]
        decoded = self._spec.batches(np.concatenate(missing), len(missing[0]), self._workers) if missing else iter(())
        for piece, is_kept in zip(pieces, are_kept, strict=True):
            batch, outputs = self._recalled(piece) if is_kept else self._with_outputs(next(decoded), piece)
            task = self._engine.model.task
            pixels = batch.pixels.to(outputs.device)
            yield batch, _predicted(self._engine, pixels, outputs, task.targets(outputs, batch.labels, piece))

    @torch.no_grad()
    def _with_outputs(self, batch: Batch, positions: Indices) -> tuple[Batch, Tensor]:
        if self._gallery is None:
            outputs = self._engine.screened(to_float(batch.pixels.to(self._engine.model.device)))
        else:
            outputs = self._gallery[positions]
        room = _BYTES_KEPT // (batch.pixels[0].nbytes + outputs[0].nbytes)
        for row in np.flatnonzero(self._places[positions] < min(room, self._revisited)).tolist():
            label = None if batch.labels is None else batch.labels[row]
            self._kept[positions[row]] = _Kept(batch.pixels[row].clone(), label, outputs[row].clone())
        return batch, outputs

    def _recalled(self, positions: Indices) -> tuple[Batch, Tensor]:
        pixels, labels, outputs = zip(*(self._kept[position] for position in positions.tolist()), strict=True)
        ids = [self._spec.images.ids[position] for position in positions.tolist()]
        return Batch(torch.stack(pixels), None if labels[0] is None else torch.stack(labels), ids), torch.stack(outputs)


class Evaluator:
    """One rank's worker. It keeps what it finds until `hand_over`."""

    def __init__(
        self, spec: AuditSpec, engine: Engine, attacks: Mapping[str, Attack], has_gradients: bool, running: Running
    ) -> None:
        """`attacks` are the plans', fitted if they learn from other images."""
        self._spec, self._engine, self._attacks, self._progress = spec, engine, attacks, running.progress
        self._targets = {key: target_model(engine, has_gradients, each.adaptive) for key, each in attacks.items()}
        self._samplers = {key: ExampleSampler(spec.seed, key, engine.model.task, spec.classes) for key in attacks}
        self._tally, self._rows = Tally(), list[pa.RecordBatch]()

    def cost(self, request: Request) -> int:
        """The most forward passes that a request spends on an image."""
        if request.key == CLEAN:
            return 1
        return len(request.passes) * max(1, self._attacks[request.key].budget(self._targets[request.key]))

    def evaluate(self, batch: Batch, clean: Predicted, positions: Indices, requests: Sequence[Request]) -> None:
        """`positions` are those of the batch's images among all of the audit's."""
        levels = count_levels(batch.pixels)
        for key in dict.fromkeys(request.key for request in requests if request.key != CLEAN):
            self._tally.count_before(key, levels)
        for request in requests:
            if request.key == CLEAN:
                self._record_clean(batch, clean, positions)
            for number in request.passes:
                self._attack(request, number, batch, clean)
            self._progress.advance(len(batch) * self.cost(request))

    def hand_over(self, round_number: int) -> tuple[Tally, pa.Table]:
        tally, rows = self._tally, pa.Table.from_batches(self._rows, SCHEMA)
        rows = rows.set_column(
            SCHEMA.names.index("round"), "round", pa.array(np.full(len(rows), round_number, np.int32))
        )
        tally.counts.update(self._engine.counts)
        tally.examples = {key: sampler.kept for key, sampler in self._samplers.items()}
        self._engine.counts.clear()
        self._tally, self._rows = Tally(), []
        return tally, rows

    def single_image(
        self, image: Batch, clean: Predicted, passes: Iterable[tuple[str, int]], is_large: bool
    ) -> SingleImage:
        """One image under each of these passes. It leaves no rows. If `is_large`, so is the picture of the first."""
        task, titles, steps = self._engine.model.task, self._spec.classes, list[ShiftedView]()
        large = {"side": LARGE_SIDE} if is_large else {}
        views = []
        for key, number in passes:
            attacked, _ = self._shifted(key, number, image.ids, clean, exact=False)
            view = attacked.view(0, clean, task, titles, **({} if steps else large))
            levels = self._spec.plans[key].attack.levels()
            steps.append(
                ShiftedView(
                    **dict(view),
                    attack=key,
                    strength=levels[number].label if levels else None,
                    delta_e=float(mean_difference(clean.pixels, attacked.pixels)),
                    changed=not task.keeps(attacked.predictions, clean.predictions)[0],
                )
            )
            views.append(attacked)
        label = None if (labels := _classes_of(image)) is None else titles[labels[0]]
        as_it_is = clean.view(0, views[0] if is_large else clean, task, titles, **large)
        return SingleImage(image_id=image.ids[0], label=label, clean=as_it_is, steps=steps)

    def _record_clean(self, batch: Batch, clean: Predicted, positions: Indices) -> None:
        groups = self._spec.images.groups
        rows = new_rows(
            CLEAN,
            batch.ids,
            label=_classes_of(batch),
            truth=self._truths(batch, clean, positions),
            prediction=clean.predictions,
            confidence=clean.confidences,
            margin=clean.margins,
            group=[groups[position] or None for position in positions.tolist()] if groups else None,
            signature=list(map(bytes, signatures_of(batch.pixels))),
            digest=self._spec.fingerprint.of_images[positions],
        )
        self._rows.append(rows)
        self._tally.counts["gray images"] += _count_gray(batch.pixels)

    def _truths(self, batch: Batch, clean: Predicted, positions: Indices) -> list[Answers] | None:
        reduced = None if batch.labels is None else self._engine.model.task.truths(clean.predictions)
        return reduced or self._spec.annotations(positions)

    def _attack(self, request: Request, number: int, batch: Batch, clean: Predicted) -> None:
        key, task, labels = request.key, self._engine.model.task, _classes_of(batch)
        plan = self._spec.plans[key]
        targets, trials = clean.targets.cpu().numpy(), plan.trials(self._spec.seed, number, batch.ids)
        right = task.keeps(clean.predictions, targets) & ~task.unanswered(clean.predictions)

        def record(rows: Indices, attacked: Predicted, parameters: Tensor | None, queries: Indices | None) -> None:
            ids, original = [batch.ids[row] for row in rows], clean.at(rows)
            distances = np.full(len(rows), np.nan, np.float32)
            if len(broken := np.flatnonzero(right[rows] & ~task.keeps(attacked.predictions, targets[rows]))):
                distances[broken] = mean_difference(original.pixels[broken], attacked.pixels[broken]).cpu()
                self._samplers[key].offer(ids, trials[rows], distances, original, attacked)
            columns = {
                "trial": trials[rows],
                "strength": [plan.levels[number].label] * len(rows) if plan.levels else None,
                "label": None if labels is None else labels[rows],
                "prediction": attacked.predictions,
                "confidence": attacked.confidences,
                "margin": attacked.margins,
                "extra": np.full(len(rows), request.are_extra),
                "queries": queries,
                "delta_e": distances,
                "parameters": None if parameters is None else parameters.float().numpy(),
            }
            self._rows.append(new_rows(key, ids, **columns))
            self._tally.count_after(key, number if plan.levels else 0, count_levels(attacked.pixels))
            if not torch.equal(attacked.pixels, original.pixels):
                self._tally.changing.add(key)

        # An image counts against a search only if it is right when clean, so the others are recorded as they are.
        worth_attacking = right if plan.attack.queries_model else np.ones_like(right)
        if len(rows := np.flatnonzero(worth_attacking)):
            ids = [batch.ids[row] for row in rows.tolist()]
            attacked, proposal = self._shifted(key, number, ids, clean.at(rows), exact=request.is_screening)
            record(rows, attacked, *proposal)
        if len(rows := np.flatnonzero(~worth_attacking)):
            record(rows, clean.at(rows), None, np.zeros_like(rows))

    def _shifted(
        self, key: str, number: int, ids: Sequence[str], clean: Predicted, exact: bool
    ) -> tuple[Predicted, Proposal]:
        plan, attack = self._spec.plans[key], self._attacks[key]
        level = plan.levels[number] if plan.levels else None
        # Every strength gets the same draws, so that only the strength differs.
        trials = 0 if level else plan.trials(self._spec.seed, number, ids)
        draws = Draws.keyed(self._spec.seed, plan.attack.name, trials, ids)
        proposal = attack.propose(clean.pixels, clean.targets, self._targets[key], draws, level)
        pixels = attack.render(clean.pixels, proposal.parameters)
        with torch.no_grad():
            outputs = (self._engine.exact if exact else self._engine.screened)(to_float(pixels))
        return _predicted(self._engine, pixels, outputs, clean.targets), proposal


def _predicted(engine: Engine, pixels: Tensor, outputs: Tensor, targets: Tensor) -> Predicted:
    task = engine.model.task
    answers, confidences, margins = (
        read(outputs, targets).cpu().numpy() for read in (task.predict, task.confidence, task.margin)
    )
    return Predicted(pixels, answers, confidences, margins, targets, outputs)


def _classes_of(batch: Batch) -> Indices | None:
    """Other labels than a single class are only in the clean rows."""
    return batch.labels.numpy() if batch.labels is not None and batch.labels.ndim == 1 else None


def _count_gray(pixels: Tensor) -> int:
    return int(((pixels.amax(1) - pixels.amin(1)).flatten(1).amax(1) <= _GRAY_LEVELS).sum())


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
