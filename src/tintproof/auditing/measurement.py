"""An audit whose inputs are settled: tune or resume, work through the images, and score."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from tintproof.attacks import Search
from tintproof.attacks.ccp import CCPVariable
from tintproof.auditing.engine import CALIBRATION_IMAGES, EngineChoice, tune
from tintproof.auditing.examiner import Examiner
from tintproof.auditing.journal import Journal, State
from tintproof.auditing.judge import Judge
from tintproof.auditing.loop import Loop, Stream
from tintproof.auditing.plan import Plan
from tintproof.auditing.results import attack_result
from tintproof.auditing.schedule import stages
from tintproof.auditing.stopping import PrecisionTarget
from tintproof.auditing.validity import PROBE_IMAGES, check_model, check_results
from tintproof.color.pixels import to_float
from tintproof.data.imageset import ImageSet
from tintproof.report.record import AttackResult, CleanResult, Finding
from tintproof.report.rows import CLEAN, RowReader
from tintproof.report.scoring import score_clean
from tintproof.runtime.progress import Progress
from tintproof.runtime.randomness import Draws
from tintproof.runtime.ranks import Ranks


class Measured(NamedTuple):
    clean: CleanResult
    attacks: dict[str, AttackResult]
    findings: list[Finding]


@dataclass(frozen=True)
class Measurement:
    judge: Judge
    images: ImageSet
    stream: Stream
    plans: Mapping[str, Plan]
    titles: list[str]
    seed: int
    ranks: Ranks
    journal: Journal
    rows_path: Path
    progress: Progress

    @cached_property
    def passes(self) -> dict[str, int]:
        """The most forward passes that each attack spends on an image."""
        return {
            key: plan.attack.budget(self.judge.oracle()) if isinstance(plan.attack, Search) else plan.passes
            for key, plan in self.plans.items()
        }

    def start(self, identity: dict[str, Any], resume: bool, engine: EngineChoice, batch_size: int) -> State:
        """`identity` is all that decides the result, which an audit that resumes must share."""
        if resume and (earlier := self.journal.earlier(identity)):
            self.progress.note("Resuming the interrupted audit.")
            return earlier
        total = len(self.images) + sum(plan.images * self.passes[key] for key, plan in self.plans.items())
        samples = self._calibration(batch_size)
        tuning = tune(self.judge.model, self.judge.build_engine, samples, total // self.ranks.count, engine)
        self.journal.discard()
        return State(settings=identity, batch_size=batch_size, tuning=tuning)

    def run(self, state: State, target: PrecisionTarget | None) -> ImageSet:
        """Return the images that were audited."""
        self.judge.engine = self.judge.build_engine(state.tuning.engine, state.tuning.close_margin)
        sampled = [plan.images for plan in self.plans.values() if plan.attack.sample_size]
        looks = target.looks(max(sampled, default=0), len(self.images)) if target else []

        def is_enough(count: int) -> bool:
            return bool(target and count in looks and self.ranks.from_leader(lambda: self._meets(target, state)))

        work = {key: (plan.images, self.passes[key]) for key, plan in self.plans.items()}
        order = self.images.sample_order(self.seed)
        schedule = stages(order, work, looks, state.batch_size, state.tuning.seconds_per_image)
        examiner = Examiner(
            self.judge, self.plans, dict(self._fitted(state.batch_size)), self.titles, self.seed, self.progress
        )
        loop = Loop(self.images, self.stream, examiner, self.ranks, self.journal, state, self.progress)
        return self.images.sample(loop.run(schedule, is_enough), self.seed)

    def scored(self, state: State, expected_accuracy: float | None) -> Measured:
        rows = self._rows(state)
        results = {
            key: attack_result(key, plan, self.passes[key], rows, state.tally, self.titles)
            for key, plan in self.plans.items()
        }
        clean = score_clean(rows.outcomes(), self.titles)
        probe = list(self.stream(self.images.sample(PROBE_IMAGES, self.seed), state.batch_size))
        findings = list(check_model(self.judge, probe, [plan.attack for plan in self.plans.values()], self.seed))
        findings += check_results(clean, results.values(), state.tally.counts, expected_accuracy)
        self.journal.count_time(state)
        return Measured(clean, results, findings)

    def _calibration(self, batch_size: int) -> Iterator[Tensor]:
        """Attacked images without end. They are harder on bfloat16 than clean ones, and have more close calls."""
        attack, sample = CCPVariable(), self.images.sample(CALIBRATION_IMAGES, self.seed)
        for trial in itertools.count():
            for batch in self.stream(sample, batch_size):
                yield to_float(
                    attack.render(batch.pixels, attack.draw(Draws.keyed(self.seed, "calibration", trial, batch.ids)))
                )

    def _fitted(self, batch_size: int) -> Iterator[tuple[str, Search]]:
        for key, plan in self.plans.items():
            if isinstance(search := plan.attack, Search) and search.fit_size:
                others = self.stream(plan.fit_images(self.images, search.fit_size, self.seed), batch_size)
                draws = Draws.keyed(self.seed, search.name, 0, ["fit"])
                yield key, search.fitted(list(others), self.judge.oracle(), draws)

    def _meets(self, target: PrecisionTarget, state: State) -> bool:
        """Attacks on a sample have had all of their images, so their intervals cannot count."""
        rows = self._rows(state)
        growing = {key: plan.attack.randomness for key, plan in self.plans.items() if not plan.attack.sample_size}
        return target.is_met(rows.outcomes(key, growing.get(key) == "shared") for key in (CLEAN, *growing))

    def _rows(self, state: State) -> RowReader:
        self.journal.copy_rows(state, self.rows_path)
        return RowReader(self.rows_path)
