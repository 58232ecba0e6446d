"""Works through an audit's images on every rank. It only produces rows, and saves them as it goes."""

import itertools
import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tintproof.attacks import Attack
from tintproof.attacks.ccp import CCPVariable
from tintproof.auditing.evaluator import BATCHES_AT_ONCE, Evaluator, target_model
from tintproof.auditing.journal import FORMAT_VERSION, Journal, State
from tintproof.auditing.probes import PROBE_IMAGES, Gradients, probe_gradients, probe_model
from tintproof.auditing.spec import AuditSpec, Conditions, Plan
from tintproof.auditing.stopping import has_seen_every_class, still_open
from tintproof.batch import Batch
from tintproof.color.pixels import to_float
from tintproof.data.labels import model_labels
from tintproof.models.engines import CALIBRATION_IMAGES, Engine, EngineChoice
from tintproof.options import Running
from tintproof.report.figures import duration
from tintproof.report.measures import measure
from tintproof.report.record import Finding
from tintproof.report.rows import CLEAN, RowReader
from tintproof.report.statistics import Indices
from tintproof.runtime.randomness import Draws
from tintproof.runtime.ranks import Ranks

SECONDS_BETWEEN_SAVES = 15

# An interruption loses the images in hand, and what has been done since the last save.
_SECONDS_IN_HAND = 30
_SECONDS_WORTH_A_WARNING = 120


class Run:
    """Images come in the spec's random order, in stages that end wherever some attack may stop."""

    def __init__(self, spec: AuditSpec, engine: Engine, journal: Journal, ranks: Ranks, running: Running) -> None:
        self._spec, self._engine, self._journal, self._ranks = spec, engine, journal, ranks
        self._workers, self._progress = running.workers, running.progress
        attacks = [plan.attack for plan in spec.plans.values()]
        self._gradients = probe_gradients(engine) if any(each.queries_model for each in attacks) else Gradients()
        model = target_model(engine, self._gradients.usable)
        for attack in attacks:
            attack.uses_gradients(model)  # Refuses now what could not run later.
        self.attack_specs = {key: plan.for_scoring(model) for key, plan in spec.plans.items()}
        self._everything: Conditions = {key: range(plan.passes) for key, plan in spec.plans.items()}

    def new_state(self, batch_size: int, engine: EngineChoice) -> State:
        passes = self._passes_promised(self._everything, 0) // self._ranks.count
        tuning = self._engine.tune(self._calibration(batch_size), passes, engine)
        self._announce(passes, tuning.seconds_per_image)
        self._journal.discard()
        return State(format_version=FORMAT_VERSION, settings=self._spec.identity, batch_size=batch_size, tuning=tuning)

    def work(self, state: State) -> int:
        """Return how many images were audited. Only the leader's `state` stays up to date."""
        spec, ranks = self._spec, self._ranks
        self._engine.use(state.tuning)
        attacks = {key: self._fitted(plan, state.batch_size) for key, plan in spec.plans.items()}
        evaluator = Evaluator(spec, self._engine, attacks, self._gradients.usable, self._progress, self._gallery(state))
        finished = ranks.from_leader(lambda: self._finished_images(state))
        precision_looks = self._precision_looks()
        ends = {len(spec.images), *precision_looks, *(look for plan in spec.plans.values() for look in plan.looks)}

        running, start, spent, shown_total = self._everything, 0, 0, None
        for end in sorted(ends):
            stage = np.sort(spec.order[start:end])
            pending, cost = stage[~finished[stage]], self._cost(running)
            total = spent + self._passes_promised(running, start)
            if len(pending) and total != shown_total:
                self._progress.start("Auditing", shown_total := total, spent + (len(stage) - len(pending)) * cost)
            self._work_through(pending, running, evaluator, state)
            running = ranks.from_leader(partial(self._still_running, running, end, state))
            start, spent = end, spent + len(stage) * cost
            if end in precision_looks and ranks.from_leader(partial(self._is_precise, running, end, state)):
                break
        return end

    def findings(self, batch_size: int) -> list[Finding]:
        probe = list(self._batches(self._spec.order[:PROBE_IMAGES], batch_size))
        # A search of a few images out of many is only a glance, and not worth checking at half of its own cost.
        least = min(len(self._spec.images), 3 * PROBE_IMAGES)
        attacks = [plan.attack for plan in self._spec.plans.values() if plan.looks[-1] >= least]
        return list(probe_model(self._engine, probe, attacks, self._gradients, self._spec.seed))

    def _announce(self, passes: int, seconds_each: float) -> None:
        if passes * seconds_each <= _SECONDS_WORTH_A_WARNING:
            return
        most = self._passes_promised(self._everything, 0, to_the_end=True) // self._ranks.count
        longest = f", or up to {duration(most * seconds_each)} if the verdict needs all images" if most > passes else ""
        self._progress.note(
            f"This takes about {duration(passes * seconds_each)} ({passes:,} passes through the model){longest}. "
            "--suite camera, --limit or a smaller --size shorten it."
        )

    def _work_through(self, positions: Indices, conditions: Conditions, evaluator: Evaluator, state: State) -> None:
        """The images are cut into the same pieces at any number of ranks, and whether or not it was interrupted."""
        cost, size = self._cost(conditions), state.batch_size * BATCHES_AT_ONCE
        if self._spec.model.preprocessing.keeps_shape:
            size = 1
        while size > 1 and size * cost * state.tuning.seconds_per_image > _SECONDS_IN_HAND:
            size //= 2
        pieces = [positions[start : start + size] for start in range(0, len(positions), size)]
        mine = [pieces[number] for number in self._ranks.share(range(len(pieces)))]
        batches = self._spec.batches(np.concatenate([positions[:0], *mine]), size, self._workers)
        waiting, is_done = zip(mine, batches, strict=True), not pieces
        while not is_done:
            deadline, is_done = time.monotonic() + SECONDS_BETWEEN_SAVES, True
            for piece, batch in waiting:
                evaluator.evaluate(batch, piece, conditions)
                if time.monotonic() >= deadline:
                    is_done = False
                    break
            results = self._ranks.collect(evaluator.hand_over())
            self._journal.record(state, results)
            # The leader's own work has moved the bar already.
            self._progress.advance(cost * sum(len(rows) - rows["digest"].null_count for _, rows in results[1:]))
            is_done = all(self._ranks.gather(is_done))

    @torch.no_grad()
    def _gallery(self, state: State) -> Tensor | None:
        """Every clean output, for a task whose answers depend on them. The model's task is then told of them."""
        model, images = self._engine.model, self._spec.images
        if not model.task.needs_gallery:
            return None
        # Whole batches, so that the outputs are the same at any number of ranks.
        batch_of = np.arange(len(images)) // state.batch_size
        mine, outputs = np.flatnonzero(np.isin(batch_of, self._ranks.share(range(batch_of[-1] + 1)))), []
        self._progress.start("Embedding the clean images", len(mine))
        for batch in self._batches(mine, state.batch_size):
            outputs.append(self._engine.exact(to_float(batch.pixels)).cpu())
            self._progress.advance(len(batch))
        gallery = torch.cat([each for part in self._ranks.gather(outputs) for each in part]).to(model.mean.device)
        model.task = model.task.among(gallery, model_labels(images, self._spec.matches))
        return gallery

    def _still_running(self, running: Conditions, images: int, state: State) -> Conditions:
        spec = self._spec
        running = {key: passes for key, passes in running.items() if images < spec.plans[key].looks[-1]}
        if deciding := {key: passes for key, passes in running.items() if images in spec.plans[key].looks}:
            rows = self._rows_of_the_first(images, state)
            results = {
                key: measure(attack, rows.outcomes(key, attack.randomness == "shared"), spec.classes)
                for key, attack in self.attack_specs.items()
                if len(attack.looks) > 1
            }
            classes_seen = has_seen_every_class(spec, images)
            running |= still_open(results, deciding, spec.limits, images, len(spec.images), classes_seen)
        return {key: passes for key, passes in running.items() if passes}

    def _precision_looks(self) -> list[int]:
        sampled = [plan.looks[0] for plan in self._spec.plans.values() if plan.attack.sample_size]
        return self._spec.target.looks(max(sampled, default=0), len(self._spec.images)) if self._spec.target else []

    def _is_precise(self, running: Conditions, images: int, state: State) -> bool:
        """Attacks on a sample of their own must have had it, and their intervals do not count."""
        if not self._spec.target or any(self._spec.plans[key].attack.sample_size for key in running):
            return False
        rows, shared = self._rows_of_the_first(images, state), {CLEAN: False}
        shared |= {key: self.attack_specs[key].randomness == "shared" for key in running}
        return self._spec.target.is_met(rows.outcomes(key, is_shared) for key, is_shared in shared.items())

    def _rows_of_the_first(self, images: int, state: State) -> RowReader:
        """A resumed audit has later rows too, and must decide as it did without them."""
        ids = [self._spec.images.ids[position] for position in self._spec.order[:images]]
        return RowReader(self._journal.parts(state), self._engine.model.task, ids)

    def _finished_images(self, state: State) -> np.ndarray:
        done = set(RowReader(self._journal.parts(state), self._engine.model.task).image_ids) if state.parts else set()
        return np.array([image_id in done for image_id in self._spec.images.ids])

    def _cost(self, conditions: Conditions) -> int:
        """The most forward passes that an image takes, its clean one included."""
        return 1 + sum(len(passes) * max(1, self.attack_specs[key].query_budget) for key, passes in conditions.items())

    def _passes_promised(self, running: Conditions, start: int, to_the_end: bool = False) -> int:
        """From this many images on, until each attack's next look, or its last."""
        passes = len(self._spec.images) - start
        for key, numbers in running.items():
            ahead = [look for look in self._spec.plans[key].looks if look > start]
            passes += (ahead[-1 if to_the_end else 0] - start) * (self._cost({key: numbers}) - 1)
        return passes

    def _fitted(self, plan: Plan, batch_size: int) -> Attack:
        """It learns from images that it is not scored on."""
        if not (count := plan.attack.fit_size):
            return plan.attack
        others = list(self._batches(self._spec.order[plan.looks[-1] :][:count], batch_size))
        draws = Draws.keyed(self._spec.seed, plan.attack.name, 0, ["fit"])
        return plan.attack.fitted(others, target_model(self._engine, self._gradients.usable), draws)

    def _calibration(self, batch_size: int) -> Iterator[Tensor]:
        """Attacked images without end. They are harder on bfloat16 than clean ones, and have more close calls."""
        attack = CCPVariable()
        for trial in itertools.count():
            for batch in self._batches(self._spec.order[:CALIBRATION_IMAGES], batch_size):
                draws = Draws.keyed(self._spec.seed, "calibration", trial, batch.ids)
                yield to_float(attack.render(batch.pixels, attack.draw(draws)))

    def _batches(self, positions: Indices, size: int) -> Iterator[Batch]:
        return (
            batch.to(self._engine.model.mean.device) for batch in self._spec.batches(positions, size, self._workers)
        )
