"""What happens to a batch: predict on it clean, shift it, predict again, and write rows."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from tintproof.attacks import Attack
from tintproof.attacks.target import TargetModel
from tintproof.auditing.spec import AuditSpec, Conditions
from tintproof.auditing.tally import Gallery, Seen, Tally, count_levels
from tintproof.batch import Batch
from tintproof.color.difference import mean_difference
from tintproof.color.pixels import to_float
from tintproof.color.signatures import signatures_of
from tintproof.models.engines import Engine
from tintproof.report.portraits import MOST_PORTRAITS
from tintproof.report.record import Portrait, Step
from tintproof.report.rows import CLEAN, SCHEMA, new_rows
from tintproof.report.statistics import Indices
from tintproof.runtime.memory import MicroBatches
from tintproof.runtime.progress import Progress
from tintproof.runtime.randomness import Draws
from tintproof.tasks import Answers

# Several batches are evaluated together, so that their close calls fill one, and the work around the model is spread.
BATCHES_AT_ONCE = 4
# A JPEG's rounding leaves about this much chroma in a gray photo.
_GRAY_LEVELS = 3


def target_model(engine: Engine, has_gradients: bool, exact: bool = True) -> TargetModel:
    """The model as an attack gets to see it. Unless `exact`, only its answers are float32's, and not its margins."""
    size = engine.batches.size * (1 if exact else BATCHES_AT_ONCE)
    logits = engine.exact if exact else engine.screened
    return TargetModel(logits, size, has_gradients, MicroBatches(engine.batches.size), engine.model.task)


class Evaluator:
    """One rank's worker. It keeps what it finds until `hand_over`."""

    def __init__(
        self,
        spec: AuditSpec,
        engine: Engine,
        attacks: Mapping[str, Attack],
        has_gradients: bool,
        progress: Progress,
        gallery: Tensor | None,
    ) -> None:
        """`attacks` are the plans', fitted if they learn from other images. A `gallery` has all clean outputs."""
        self._gallery = gallery
        self._spec, self._engine, self._attacks, self._progress = spec, engine, attacks, progress
        self._targets = {key: target_model(engine, has_gradients, each.adaptive) for key, each in attacks.items()}
        self._galleries = {key: Gallery(spec.seed, key, engine.model.task, spec.classes) for key in attacks}
        self._tally, self._rows = Tally(), list[pa.RecordBatch]()

    def cost(self, key: str) -> int:
        """The most forward passes that one of the attack's passes spends on an image."""
        return max(1, self._attacks[key].budget(self._targets[key]))

    def evaluate(self, batch: Batch, positions: Indices, conditions: Conditions) -> None:
        """`positions` are those of the batch's images among all of the audit's."""
        labels, groups = None if batch.labels is None else batch.labels.numpy(), self._spec.images.groups
        pixels, task = batch.pixels.to(self._engine.model.mean.device), self._engine.model.task
        outputs = self._outputs(pixels) if self._gallery is None else self._gallery[positions]
        clean = self._seen(pixels, outputs, task.targets(outputs, batch.labels, positions))
        rows = new_rows(
            CLEAN,
            batch.ids,
            label=labels,
            prediction=clean.predictions,
            confidence=clean.confidences,
            group=[groups[position] or None for position in positions.tolist()] if groups else None,
            signature=list(map(bytes, signatures_of(batch.pixels))),
            digest=self._spec.fingerprint.of_images[positions],
        )
        self._rows.append(rows)
        self._tally.counts["gray images"] += _count_gray(batch.pixels)
        self._progress.advance(len(batch))
        if len(self._spec.images) <= MOST_PORTRAITS:
            self._begin_portraits(batch.ids, clean, labels)
        levels = count_levels(batch.pixels) if conditions else []
        for key, passes in conditions.items():
            self._tally.count_before(key, levels)
            for number in passes:
                self._attack(key, number, batch, clean, labels)
                self._progress.advance(len(batch) * self.cost(key))

    def hand_over(self) -> tuple[Tally, pa.Table]:
        tally, rows = self._tally, pa.Table.from_batches(self._rows, SCHEMA)
        tally.counts.update(self._engine.counts)
        tally.examples = {key: gallery.kept for key, gallery in self._galleries.items()}
        self._engine.counts.clear()
        self._tally, self._rows = Tally(), []
        return tally, rows

    @torch.no_grad()
    def _outputs(self, pixels: Tensor) -> Tensor:
        return self._engine.screened(to_float(pixels))

    def _seen(self, pixels: Tensor, outputs: Tensor, targets: Tensor) -> Seen:
        task = self._engine.model.task
        answers, confidences = task.predict(outputs, targets), task.confidence(outputs, targets)
        return Seen(pixels, answers.cpu().numpy(), confidences.cpu().numpy(), targets)

    def _begin_portraits(self, ids: Sequence[str], clean: Seen, labels: Answers | None) -> None:
        task, titles = self._engine.model.task, self._spec.classes
        for row, image_id in enumerate(ids):
            label = titles[labels[row]] if labels is not None and labels.ndim == 1 else None
            view = clean.view(row, clean, task, titles)
            self._tally.portraits[image_id] = Portrait(image_id=image_id, label=label, clean=view, steps=[])

    def _add_steps(self, key: str, strength: str | None, ids: Sequence[str], clean: Seen, attacked: Seen) -> None:
        task, distances = self._engine.model.task, mean_difference(clean.pixels, attacked.pixels).tolist()
        kept = task.keeps(attacked.predictions, clean.predictions).tolist()
        for row, image_id in enumerate(ids):
            view = attacked.view(row, clean, task, self._spec.classes)
            step = Step(**dict(view), attack=key, strength=strength, delta_e=distances[row], changed=not kept[row])
            self._tally.portraits[image_id].steps.append(step)

    def _attack(self, key: str, number: int, batch: Batch, clean: Seen, labels: Answers | None) -> None:
        plan, attack, task = self._spec.plans[key], self._attacks[key], self._engine.model.task
        level = plan.levels[number] if plan.levels else None
        targets = clean.targets.cpu().numpy()
        right = task.keeps(clean.predictions, targets) & ~task.unanswered(clean.predictions)
        trials = plan.trials(self._spec.seed, number, batch.ids)
        # Every strength gets the same draws, so that only the strength differs.
        draws = Draws.keyed(self._spec.seed, plan.attack.name, 0 if level else trials, batch.ids)

        def record(rows: Indices, attacked: Seen, parameters: Tensor | None, queries: Indices | None) -> None:
            ids, original = [batch.ids[row] for row in rows], clean.at(rows)
            distances = np.full(len(rows), np.nan, np.float32)
            if len(broken := np.flatnonzero(right[rows] & ~task.keeps(attacked.predictions, targets[rows]))):
                distances[broken] = mean_difference(original.pixels[broken], attacked.pixels[broken]).cpu()
                self._galleries[key].offer(ids, trials[rows], distances, original, attacked)
            columns = {
                "trial": trials[rows],
                "strength": level and [level.label] * len(rows),
                "label": None if labels is None or labels.ndim > 1 else labels[rows],
                "prediction": attacked.predictions,
                "confidence": attacked.confidences,
                "queries": queries,
                "delta_e": distances,
                "parameters": None if parameters is None else parameters.float().numpy(),
            }
            self._rows.append(new_rows(key, ids, **columns))
            if self._tally.portraits and (plan.attack.levels() or number == 0):
                self._add_steps(key, level.label if level and plan.attack.levels() else None, ids, original, attacked)
            self._tally.count_after(key, number if level else 0, count_levels(attacked.pixels))

        # An image counts against a search only if it is right when clean, so the others are recorded as they are.
        worth_attacking = right if attack.queries_model else np.ones_like(right)
        if len(rows := np.flatnonzero(worth_attacking)):
            pixels, _, _, goals = clean.at(rows)
            parameters, queries = attack.propose(pixels, goals, self._targets[key], draws[rows], level)
            shifted = attack.render(pixels, parameters)
            record(rows, self._seen(shifted, self._outputs(shifted), goals), parameters, queries)
        if len(rows := np.flatnonzero(~worth_attacking)):
            record(rows, clean.at(rows), None, np.zeros_like(rows))


def _count_gray(pixels: Tensor) -> int:
    return int(((pixels.amax(1) - pixels.amin(1)).flatten(1).amax(1) <= _GRAY_LEVELS).sum())
