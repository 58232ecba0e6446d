"""Works through an audit's rounds on every rank. It only produces rows, and saves them so that it can resume."""

import itertools
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from pydantic import BaseModel
from torch import Tensor

from tintproof.attacks import Attack
from tintproof.attacks.ccp import CCPVariable
from tintproof.auditing.evaluator import (
    BATCHES_AT_ONCE,
    PROBE_IMAGES,
    CleanImages,
    Evaluator,
    Gradients,
    probe_gradients,
    probe_model,
    target_model,
)
from tintproof.auditing.pictures import Tally
from tintproof.auditing.spec import AuditSpec, Plan
from tintproof.batch import Batch
from tintproof.color.spaces import to_float
from tintproof.data.labels import model_labels
from tintproof.errors import InputError, differences
from tintproof.models.engines import CALIBRATION_IMAGES, Engine, EngineChoice, Tuning
from tintproof.options import Running
from tintproof.report.schema import SingleImage
from tintproof.report.store import RUN_FOLDER
from tintproof.report.wording import duration
from tintproof.runtime.files import atomic_file, draft_of, in_the_way, is_signed, read_json, read_stored
from tintproof.runtime.progress import Progress
from tintproof.runtime.randomness import Draws
from tintproof.runtime.ranks import Ranks
from tintproof.stats.figures import Finding
from tintproof.stats.intervals import Indices
from tintproof.stats.rows import read_rows, write_rows
from tintproof.stats.sequential import Request, Round, Schedule

FORMAT_VERSION = 4
_PROGRESS, _STATE = ".progress", "state.json"

SECONDS_BETWEEN_SAVES = 15

# An interruption loses the images in hand, and what has been done since the last save.
_SECONDS_IN_HAND = 30
_SECONDS_WORTH_A_WARNING = 120


class State(BaseModel):
    """A file of rows counts only once `parts` includes it, so a kill between two writes loses nothing else."""

    format_version: Literal[4]
    settings: dict[str, Any]
    batch_size: int
    tuning: Tuning
    seconds: float = 0
    parts: int = 0
    round: int = 0  # The latest that has begun. Its rows may be incomplete.
    tally: Tally = Tally()


class Journal:
    """Kept by the leader, in the run's folder, until the report is written."""

    def __init__(self, out: Path) -> None:
        self._out, self._folder, self._clock = out, out / _PROGRESS, time.monotonic()

    def may_replace(self, overwrite: bool, resume: bool) -> bool:
        """Refuse a folder that is in use. An audit that was started over a finished one may resume over it too."""
        unfinished = (self._folder / _STATE).exists()
        is_ours = is_signed(self._folder / _STATE, b'"tuning":') or self._part(0).exists()
        if self._folder.is_file() or (unfinished and not is_ours):
            raise in_the_way(self._folder / _STATE if unfinished else self._folder)
        if unfinished and not (overwrite or resume):
            raise InputError(
                f"{self._out} holds an unfinished audit. Pass --resume to go on, or --overwrite to start over."
            )
        RUN_FOLDER.require_writable(self._out, overwrite or unfinished)
        return overwrite or unfinished

    def earlier(self, progress: Progress) -> State | None:
        """The state that an interrupted audit left."""
        if not (path := self._folder / _STATE).exists():
            return None
        remedy = "Start over with --overwrite alone."
        if read_json(path, remedy).get("format_version") in range(1, FORMAT_VERSION):
            progress.note("The interrupted audit is from an earlier release, so it starts again.")
            return None
        state = read_stored(path, State, remedy, FORMAT_VERSION)
        for part in self.parts(state):
            read_rows([part])
        return state

    def require_same(self, state: State, settings: Mapping[str, Any]) -> None:
        if changes := differences(state.settings, json.loads(json.dumps(settings))):
            raise InputError(
                f"{self._out} holds an unfinished audit with other settings ({changes}). "
                "Repeat the earlier command with --resume, or start over with --overwrite alone."
            )

    def record(self, state: State, results: Sequence[tuple[Tally, pa.Table]]) -> None:
        if not any(len(rows) for _, rows in results):
            return
        with atomic_file(self._part(state.parts)) as draft:
            write_rows(pa.concat_tables(rows for _, rows in results), draft)
        state.parts += 1
        for tally, _ in results:
            state.tally.add(tally)
        self.count_time(state)
        with atomic_file(self._folder / _STATE) as draft:
            draft.write_text(state.model_dump_json(), "utf-8")

    def count_time(self, state: State) -> None:
        now = time.monotonic()
        state.seconds, self._clock = state.seconds + now - self._clock, now

    def parts(self, state: State) -> list[Path]:
        return [self._part(number) for number in range(state.parts)]

    def discard(self) -> None:
        """Remove the journal's own files, and nothing else that lies in a folder of this name."""
        parts = [path for path in self._folder.glob("rows-*.parquet") if path.stem[5:].isdecimal()]
        # The state goes first, so that a kill leaves none without its rows.
        for path in (self._folder / _STATE, *parts, self._part(len(parts))):
            path.unlink(missing_ok=True)
            draft_of(path).unlink(missing_ok=True)
        with suppress(OSError):
            self._folder.rmdir()

    def _part(self, number: int) -> Path:
        return self._folder / f"rows-{number}.parquet"


class Run:
    """The leader's `schedule` says what each round holds, and all ranks share its images."""

    def __init__(self, spec: AuditSpec, engine: Engine, journal: Journal, ranks: Ranks, running: Running) -> None:
        self.spec, self._engine, self._journal, self.ranks = spec, engine, journal, ranks
        self._running, self._progress, self.device = running, running.progress, engine.model.device
        attacks = [plan.attack for plan in spec.plans.values()]
        self._gradients = probe_gradients(engine) if any(each.queries_model for each in attacks) else Gradients()
        model = target_model(engine, self._gradients.usable)
        for attack in attacks:
            attack.uses_gradients(model)  # Refuses now what could not run later.
        self.attack_specs = {key: plan.for_scoring(model) for key, plan in spec.plans.items()}
        targeted = [key for key, plan in spec.plans.items() if spec.target and not plan.attack.sample_size]
        order = [spec.images.ids[position] for position in spec.order]
        self.schedule = Schedule(
            self.attack_specs, order, engine.model.task, spec.classes, spec.limits, spec.target, targeted
        )
        self._unsaved: list[tuple[Tally, pa.Table]] = []
        self._saved_at = time.monotonic()

    def new_state(self, batch_size: int, engine: EngineChoice) -> State:
        usual, clearing = (passes // self.ranks.count for passes in self.schedule.expected_passes())
        tuning = self._engine.tune(self._calibration(batch_size), usual, engine)
        self._announce(usual * tuning.seconds_per_image, clearing * tuning.seconds_per_image)
        self._journal.discard()
        return State(format_version=FORMAT_VERSION, settings=self.spec.identity, batch_size=batch_size, tuning=tuning)

    def work(self, state: State) -> None:
        """Only the leader's `state` stays up to date."""
        spec, ranks = self.spec, self.ranks
        self._engine.use(state.tuning)
        attacks = {key: self._fitted(plan, state.batch_size) for key, plan in spec.plans.items()}
        self._clean = CleanImages(spec, self._engine, self._running.workers, self._gallery(state))
        self._evaluator = Evaluator(spec, self._engine, attacks, self._gradients.usable, self._running)
        current, finished = ranks.from_leader(lambda: self._resumed(state))
        while current:
            self._work_through(current, finished, state)
            state.round += 1
            current, finished = ranks.from_leader(self.schedule.next_round), set()
        self._journal.record(state, self._unsaved)

    def single_image(self, image_id: str, passes: Sequence[tuple[str, int]], is_large: bool = False) -> SingleImage:
        """After `work`."""
        ((image, clean),) = self._clean.stream([np.array([self.spec.images.ids.index(image_id)])])
        return self._evaluator.single_image(image, clean, passes, is_large)

    def findings(self, batch_size: int) -> list[Finding]:
        probe = list(self._batches(self.spec.order[:PROBE_IMAGES], batch_size))
        # A search of a few images out of many is only a glance, and not worth checking at half of its own cost.
        least = min(len(self.spec.images), 3 * PROBE_IMAGES)
        attacks = [plan.attack for plan in self.spec.plans.values() if plan.sample_sizes[-1] >= least]
        return list(probe_model(self._engine, probe, attacks, self._gradients, self.spec.seed))

    def _announce(self, usual_seconds: float, clearing_seconds: float) -> None:
        if max(usual_seconds, clearing_seconds) <= _SECONDS_WORTH_A_WARNING:
            return
        longer = f", or {duration(clearing_seconds)} if it holds" if clearing_seconds > usual_seconds else ""
        remedy = "--suite camera, --limit or a smaller --size shorten it."
        self._progress.note(f"This takes about {duration(usual_seconds)}{longer}. {remedy}")

    def _resumed(self, state: State) -> tuple[Round | None, set[str]]:
        """The round to go on with, as the rounds before it decided it, and the images that it has finished."""
        parts = self._journal.parts(state)
        for part in parts:
            self.schedule.add(read_rows([part]).filter(pc.field("round") < state.round))
        current, finished = self.schedule.next_round(), set()
        for part in parts:
            rows = read_rows([part]).filter(pc.field("round") == state.round)
            self.schedule.add(rows)
            finished.update(rows["image_id"].to_pylist())
        return current, finished

    def _work_through(self, current: Round, finished: set[str], state: State) -> None:
        spec, cost = self.spec, self._evaluator.cost
        is_finished = np.array([image_id in finished for image_id in spec.images.ids]) if finished else None
        stages, total, done = [], 0, 0
        for places, requests in _alike(current.requests):
            positions = np.sort(spec.order[places])
            pending = positions if is_finished is None else positions[~is_finished[positions]]
            stages.append((pending, requests))
            total += len(positions) * sum(map(cost, requests))
            done += (len(positions) - len(pending)) * sum(map(cost, requests))
        self._progress.start(current.title, total, done)
        for positions, requests in stages:
            self._evaluate(positions, requests, state)

    def _evaluate(self, positions: Indices, requests: Sequence[Request], state: State) -> None:
        """The images are cut into the same pieces at any number of ranks, and whether or not it was interrupted."""
        cost, size = sum(map(self._evaluator.cost, requests)), state.batch_size * BATCHES_AT_ONCE
        if self.spec.model.preprocessing.keeps_shape:
            size = 1
        while size > 1 and size * cost * state.tuning.seconds_per_image > _SECONDS_IN_HAND:
            size //= 2
        pieces = [positions[start : start + size] for start in range(0, len(positions), size)]
        mine = [pieces[number] for number in self.ranks.portion(range(len(pieces)))]
        waiting, is_done = zip(mine, self._clean.stream(mine), strict=True), not pieces
        while not is_done:
            deadline, is_done = time.monotonic() + SECONDS_BETWEEN_SAVES, True
            for piece, (batch, clean) in waiting:
                self._evaluator.evaluate(batch, clean, piece, requests)
                if time.monotonic() >= deadline:
                    is_done = False
                    break
            results = self.ranks.collect(self._evaluator.hand_over(state.round))
            self._take_in(results, state)
            # The leader's own work has moved the bar already.
            self._progress.advance(cost * sum(len(pc.unique(rows["image_id"])) for _, rows in results[1:]))
            is_done = all(self.ranks.gather(is_done))

    def _take_in(self, results: Sequence[tuple[Tally, pa.Table]], state: State) -> None:
        for _, rows in results:
            self.schedule.add(rows)
        self._unsaved += results
        if time.monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES:
            self._journal.record(state, self._unsaved)
            self._unsaved, self._saved_at = [], time.monotonic()

    @torch.no_grad()
    def _gallery(self, state: State) -> Tensor | None:
        """Every clean output, for a task whose answers depend on them. The model's task is then told of them."""
        model, images = self._engine.model, self.spec.images
        if not model.task.needs_gallery:
            return None
        # Whole batches, so that the outputs are the same at any number of ranks.
        batch_of = np.arange(len(images)) // state.batch_size
        mine, outputs = np.flatnonzero(np.isin(batch_of, self.ranks.portion(range(batch_of[-1] + 1)))), []
        self._progress.start("Embedding the clean images", len(mine))
        for batch in self._batches(mine, state.batch_size):
            outputs.append(self._engine.exact(to_float(batch.pixels)).cpu())
            self._progress.advance(len(batch))
        gallery = torch.cat([each for part in self.ranks.gather(outputs) for each in part]).to(model.device)
        model.task = model.task.among(gallery, model_labels(images, self.spec.sample.matches), self.spec.sample.related)
        return gallery

    def _fitted(self, plan: Plan, batch_size: int) -> Attack:
        """It learns from images that it is not scored on."""
        if not (count := plan.attack.fit_size):
            return plan.attack
        others = list(self._batches(self.spec.order[plan.sample_sizes[-1] :][:count], batch_size))
        draws = Draws.keyed(self.spec.seed, plan.attack.name, 0, ["fit"])
        return plan.attack.fitted(others, target_model(self._engine, self._gradients.usable), draws)

    def _calibration(self, batch_size: int) -> Iterator[Tensor]:
        """Attacked images without end. They are harder on bfloat16 than clean ones, and have more close calls."""
        attack = CCPVariable()
        for trial in itertools.count():
            for batch in self._batches(self.spec.order[:CALIBRATION_IMAGES], batch_size):
                draws = Draws.keyed(self.spec.seed, "calibration", trial, batch.ids)
                yield to_float(attack.render(batch.pixels, attack.draw(draws)))

    def _batches(self, positions: Indices, size: int) -> Iterator[Batch]:
        return (batch.to(self.device) for batch in self.spec.batches(positions, size, self._running.workers))


def _alike(requests: Sequence[Request]) -> Iterator[tuple[Indices, list[Request]]]:
    """The places that have the same requests, so that each image is decoded once a round. The first come first."""
    places = np.unique(np.concatenate([request.places for request in requests]))
    members = [np.isin(places, request.places) for request in requests]
    groups = np.zeros(len(places), np.int64)
    for is_member in members:
        groups = np.unique(2 * groups + is_member, return_inverse=True)[1]
    for first in np.sort(np.unique(groups, return_index=True)[1]):
        own = [request for request, is_member in zip(requests, members, strict=True) if is_member[first]]
        yield places[groups == groups[first]], own
