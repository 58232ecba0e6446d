"""Works through an audit's stages on every rank, saving as it goes."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tintproof.auditing.examiner import Examiner
from tintproof.auditing.journal import Journal, State
from tintproof.auditing.schedule import Stage
from tintproof.batch import Batch
from tintproof.data.imageset import ImageSet
from tintproof.runtime.progress import Progress
from tintproof.runtime.ranks import Ranks

SECONDS_BETWEEN_SAVES = 15

Stream = Callable[[ImageSet, int], Iterator[Batch]]


@dataclass(frozen=True)
class Loop:
    images: ImageSet
    stream: Stream
    examiner: Examiner
    ranks: Ranks
    journal: Journal
    state: State  # Only the leader's stays up to date.
    progress: Progress

    def run(self, stages: Sequence[Stage], is_enough: Callable[[int], bool]) -> int:
        """Return how many images were audited. After each stage, `is_enough` may end the audit early."""
        done = frozenset(self.state.tally.units)
        total = sum(stage.passes_in(stage.units) for stage in stages)
        self.progress.start("Auditing", total, sum(stage.passes_in(done) for stage in stages))
        for stage in stages:
            self._work_through(stage, [unit for unit in stage.units if unit not in done])
            passed_before = max(done, default=0) >= stage.units.stop
            if not passed_before and is_enough(stage.images_so_far):
                break
        return stage.images_so_far

    def _work_through(self, stage: Stage, units: list[int]) -> None:
        mine = self.ranks.share(units)
        batches = self.stream(self.images.take(stage.positions_of(mine)), stage.unit_size)
        waiting, finished = zip(mine.tolist(), batches, strict=True), False
        while not finished:
            deadline, finished = time.monotonic() + SECONDS_BETWEEN_SAVES, True
            for unit, batch in waiting:
                self.examiner.examine(unit, batch, stage.attacks)
                if time.monotonic() >= deadline:
                    finished = False
                    break
            results = self.ranks.collect(self.examiner.hand_over())
            self.journal.record(self.state, results)
            # The leader's own work has moved the bar already.
            self.progress.advance(stage.passes_in({unit for tally, _ in results[1:] for unit in tally.units}))
            finished = all(self.ranks.gather(finished))
