"""What happens to a batch: classify clean, attack, classify again, record."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from tintproof.attacks import Search, Sweep
from tintproof.auditing.gallery import Gallery, Seen, count_levels
from tintproof.auditing.judge import Answers, Judge
from tintproof.auditing.plan import Plan
from tintproof.auditing.tally import Tally
from tintproof.batch import Batch
from tintproof.color.difference import mean_difference
from tintproof.color.pixels import to_float
from tintproof.report.rows import CLEAN, Rows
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
    strength: int = 0


class Examiner:
    """One rank's worker. It keeps what it finds until `hand_over`."""

    def __init__(
        self,
        judge: Judge,
        plans: Mapping[str, Plan],
        fitted: Mapping[str, Search],
        titles: list[str],
        seed: int,
        progress: Progress,
    ) -> None:
        """`fitted` holds the searches that have learned from other images, in place of their plans' attacks."""
        self._judge, self._plans, self._seed, self._progress = judge, plans, seed, progress
        self._attacks = {key: fitted.get(key, plan.attack) for key, plan in plans.items()}
        self._galleries = {key: Gallery(seed, key, titles) for key in plans}
        self._start_afresh()

    def examine(self, unit: int, batch: Batch, attacks: Iterable[str]) -> None:
        clean, levels = self._judge(batch.pixels), count_levels(batch.pixels)
        self._rows.add(CLEAN, batch.ids, _labels(batch), *clean)
        self._tally.counts["gray images"] += _count_gray(batch.pixels)
        self._progress.advance(len(batch))
        for key in attacks:
            self._before[key] = self._before[key] + levels
            self._attack(key, batch, clean)
        self._tally.units.add(unit)

    def hand_over(self) -> tuple[Tally, pa.Table]:
        tally, rows = self._tally, self._rows.table()
        tally.counts.update(self._judge.take_counts())
        tally.before = {key: levels.tolist() for key, levels in self._before.items()}
        for (key, strength), levels in self._after.items():
            tally.after.setdefault(key, {})[strength] = levels.tolist()
        tally.examples = {key: gallery.kept for key, gallery in self._galleries.items()}
        self._start_afresh()
        return tally, rows

    def _start_afresh(self) -> None:
        self._tally, self._rows = Tally(), Rows()
        self._before: dict[str, Tensor] = defaultdict(lambda: torch.tensor(0))
        self._after: dict[tuple[str, int], Tensor] = defaultdict(lambda: torch.tensor(0))

    def _attack(self, key: str, batch: Batch, clean: Answers) -> None:
        attack, labels = self._attacks[key], _labels(batch)
        targets = clean.predictions if labels is None else labels
        right = (clean.predictions == targets) & (targets >= 0)
        proposals = (
            self._searched(key, attack, batch, targets, right)
            if isinstance(attack, Search)
            else self._drawn(key, batch)
        )
        for rows, trials, parameters, queries, strength in proposals:
            ids, original = [batch.ids[row] for row in rows], Seen(batch.pixels[rows], clean.at(rows))
            attacked = original
            if queries is None or queries.any():
                shifted = attack.render(original.pixels, parameters)
                attacked = Seen(shifted, self._judge(shifted))
            broken = right[rows] & (attacked.answers.predictions != targets[rows])
            distances = np.full(len(rows), np.nan, np.float32)
            if broken.any():
                distances[broken] = mean_difference(
                    *(to_float(each.pixels[broken]) for each in (original, attacked))
                ).cpu()
                self._galleries[key].offer(ids, trials, distances, original, attacked)
            known = None if labels is None else labels[rows]
            self._rows.add(key, ids, known, *attacked.answers, trials, parameters.float().numpy(), queries, distances)
            self._after[key, strength] = self._after[key, strength] + count_levels(attacked.pixels)

    def _drawn(self, key: str, batch: Batch) -> Iterator[Proposal]:
        plan, rows = self._plans[key], np.arange(len(batch))
        attack = plan.attack
        for number in range(plan.passes):
            trials = plan.trials(self._seed, number, batch.ids)
            if isinstance(attack, Sweep):
                # The same draws at every level, so that only the strength differs.
                draws = Draws.keyed(self._seed, attack.name, 0, batch.ids)
                yield Proposal(rows, trials, attack.at(plan.levels[number], draws), strength=number)
            else:
                yield Proposal(rows, trials, attack.draw(Draws.keyed(self._seed, attack.name, trials, batch.ids)))
            self._progress.advance(len(batch))

    def _searched(
        self, key: str, search: Search, batch: Batch, targets: Indices, right: np.ndarray
    ) -> Iterator[Proposal]:
        """An image counts only if it is right when clean, so the others are recorded as they are."""
        oracle = self._judge.oracle(not search.adaptive, self._progress.advance)
        if len(rows := np.flatnonzero(right)):
            draws = Draws.keyed(self._seed, self._plans[key].attack.name, 0, batch.ids)[rows]
            hunt = search.run(batch.pixels[rows], torch.from_numpy(targets[rows]), oracle, draws)
            yield Proposal(rows, np.zeros_like(rows), hunt.worst, hunt.queries)
        if len(rows := np.flatnonzero(~right)):
            yield Proposal(rows, np.zeros_like(rows), torch.empty(0), np.zeros_like(rows))
        self._progress.advance(len(batch) * search.budget(oracle) - oracle.queries)


def _labels(batch: Batch) -> Indices | None:
    return None if batch.labels is None else batch.labels.cpu().numpy()


def _count_gray(pixels: Tensor) -> int:
    return int(((pixels.amax(1) - pixels.amin(1)).flatten(1).amax(1) <= _GRAY_LEVELS).sum())
