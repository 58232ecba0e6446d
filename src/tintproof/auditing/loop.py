"""The judging loop: classify clean, attack, classify again, record."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tintproof.attacks import Attack, Search, Sweep
from tintproof.auditing.gallery import Gallery, Seen, as_histogram, count_levels
from tintproof.auditing.judge import Answers, Judge
from tintproof.auditing.plan import Plan
from tintproof.batch import Batch
from tintproof.color.difference import mean_difference
from tintproof.color.pixels import to_float
from tintproof.data.imageset import ImageSet
from tintproof.report.record import AttackResult, CleanResult
from tintproof.report.rows import CLEAN, RowReader, RowWriter
from tintproof.report.scoring import score_clean, score_search, score_sweep, score_trials
from tintproof.report.statistics import Indices
from tintproof.runtime.progress import Progress
from tintproof.runtime.randomness import Draws

# A JPEG's rounding leaves about this much chroma in a gray photo.
_GRAY_LEVELS = 3


class Proposal(NamedTuple):
    """Parameters for these rows of a batch, and what a search spent on finding them."""

    rows: Indices
    trials: Indices
    parameters: Tensor
    queries: Indices | None = None


class Measured(NamedTuple):
    clean: CleanResult
    attacks: dict[str, AttackResult]
    gray_images: int


@dataclass(frozen=True)
class Loop:
    judge: Judge
    stream: Callable[[ImageSet], Iterator[Batch]]
    batch_size: int
    seed: int
    progress: Progress

    def measure(self, images: ImageSet, plans: Mapping[str, Plan], path: Path) -> Measured:
        """Write every prediction to `path`, and score them.

        Attacks on the whole set share one pass over it. Those on a sample get a pass of their own, so that
        their batches are full too.
        """
        self.progress.start("Auditing", len(images) + sum(map(self._cost, plans.values())))
        runs = {key: _AttackRun(self, key, plan, self._ready(plan, images)) for key, plan in plans.items()}
        clean = Answers(np.empty(len(images), np.int64), np.empty(len(images), np.float32))
        gray_images, order = 0, images.sample_order(self.seed)

        with closing(RowWriter(path)) as writer:
            for size in sorted({len(images), *(plan.images for plan in plans.values())}, reverse=True):
                positions, done = np.sort(order[:size]), 0
                for batch in self.stream(images.take(positions)):
                    at = positions[done : done + len(batch)]
                    done += len(batch)
                    if size == len(images):
                        clean.predictions[at], clean.confidences[at] = self.judge(batch.pixels)
                        writer.add(CLEAN, batch.ids, _labels(batch), *clean.at(at))
                        gray_images += _count_gray(batch.pixels)
                        self.progress.advance(len(batch))
                    for run in runs.values():
                        if run.plan.images == size:
                            run.attack_batch(batch, clean.at(at), writer)

        rows = RowReader(path)
        results = {key: run.result(rows) for key, run in runs.items()}
        return Measured(score_clean(rows.outcomes(), self.judge.class_titles), results, gray_images)

    def _cost(self, plan: Plan) -> int:
        if isinstance(plan.attack, Search):
            return plan.images * plan.attack.budget(self.judge.oracle(self.batch_size))
        return plan.images * plan.passes

    def _ready(self, plan: Plan, images: ImageSet) -> Attack:
        attack = plan.attack
        if not isinstance(attack, Search):
            return attack
        attack.require_usable(self.judge.oracle(self.batch_size))
        if not attack.fit_size:
            return attack
        others = self.stream(plan.fit_images(images, attack.fit_size, self.seed))
        draws = Draws.keyed(self.seed, attack.name, 0, ["fit"])
        return attack.fitted(list(others), self.judge.oracle(self.batch_size), draws)


class _AttackRun:
    """One attack's part in the loop, and what it gathers besides rows."""

    def __init__(self, loop: Loop, key: str, plan: Plan, attack: Attack) -> None:
        self.plan, self._loop, self._key, self._attack = plan, loop, key, attack
        self._levels = attack.levels() if isinstance(attack, Sweep) else []
        self._gallery = Gallery(loop.seed, key, loop.judge.class_titles)
        self._before = torch.tensor(0)
        self._after: dict[int, Tensor] = defaultdict(lambda: torch.tensor(0))

    def attack_batch(self, batch: Batch, clean: Answers, writer: RowWriter) -> None:
        labels = _labels(batch)
        targets = clean.predictions if labels is None else labels
        right = (clean.predictions == targets) & (targets >= 0)
        self._before = self._before + count_levels(batch.pixels)

        for number, (rows, trials, parameters, queries) in enumerate(self._proposals(batch, targets, right)):
            ids, original = [batch.ids[row] for row in rows], Seen(batch.pixels[rows], clean.at(rows))
            attacked = original
            if queries is None or queries.any():
                shifted = self._attack.render(original.pixels, parameters)
                attacked = Seen(shifted, self._loop.judge(shifted))
            broken = right[rows] & (attacked.answers.predictions != targets[rows])
            distances = np.full(len(rows), np.nan, np.float32)
            distances[broken] = mean_difference(*(to_float(each.pixels[broken]) for each in (original, attacked))).cpu()

            known = None if labels is None else labels[rows]
            writer.add(self._key, ids, known, *attacked.answers, trials, parameters.float().numpy(), queries, distances)
            self._gallery.offer(ids, trials, distances, original, attacked)
            level = number if self._levels else 0
            self._after[level] = self._after[level] + count_levels(attacked.pixels)

    def _proposals(self, batch: Batch, targets: Indices, right: np.ndarray) -> Iterator[Proposal]:
        attack, seed = self._attack, self._loop.seed
        if isinstance(attack, Search):
            yield from self._searched(attack, batch, targets, right)
            return
        for number in range(self.plan.passes):
            trials = self.plan.trials(seed, number, batch.ids)
            if isinstance(attack, Sweep):
                # The same draws at every level, so that only the strength differs.
                parameters = attack.at(self._levels[number], Draws.keyed(seed, attack.name, 0, batch.ids))
            else:
                parameters = attack.draw(Draws.keyed(seed, attack.name, trials, batch.ids))
            yield Proposal(np.arange(len(batch)), trials, parameters)
            self._loop.progress.advance(len(batch))

    def _searched(self, search: Search, batch: Batch, targets: Indices, right: np.ndarray) -> Iterator[Proposal]:
        """An image counts only if it is right when clean, so the others are recorded as they are."""
        oracle = self._loop.judge.oracle(self._loop.batch_size, self._loop.progress.advance)
        if len(rows := np.flatnonzero(right)):
            draws = Draws.keyed(self._loop.seed, self.plan.attack.name, 0, batch.ids)[rows]
            hunt = search.run(batch.pixels[rows], torch.from_numpy(targets[rows]), oracle, draws)
            yield Proposal(rows, np.zeros_like(rows), hunt.worst, hunt.queries)
        if len(rows := np.flatnonzero(~right)):
            yield Proposal(rows, np.zeros_like(rows), torch.empty(0), np.zeros_like(rows))
        self._loop.progress.advance(len(batch) * search.budget(oracle) - oracle.queries)

    def result(self, rows: RowReader) -> AttackResult:
        attack, titles = self.plan.attack, self._loop.judge.class_titles
        outcomes = rows.outcomes(self._key, attack.randomness == "shared")
        if isinstance(attack, Sweep):
            levels = [(level.label, level.position) for level in self._levels]
            scores = score_sweep(outcomes, titles, levels, attack.neutral, rows.image_ids)
        elif isinstance(attack, Search):
            scores = score_search(outcomes, titles, attack.budget(self._loop.judge.oracle(self._loop.batch_size)))
        else:
            scores = score_trials(outcomes, titles)
        shown = scores["sweep"].worst if self._levels else 0
        return AttackResult(
            name=attack.name,
            description=attack.description(),
            kind=attack.kind,
            about_color=attack.about_color,
            settings=json.loads(json.dumps(attack.settings, default=repr)),
            randomness=attack.randomness,
            histogram_before=as_histogram(self._before),
            histogram_after=as_histogram(self._after[shown]),
            examples=self._gallery.examples,
            **scores,
        )


def _labels(batch: Batch) -> Indices | None:
    return None if batch.labels is None else batch.labels.cpu().numpy()


def _count_gray(pixels: Tensor) -> int:
    return int(((pixels.amax(1) - pixels.amin(1)).flatten(1).amax(1) <= _GRAY_LEVELS).sum())
