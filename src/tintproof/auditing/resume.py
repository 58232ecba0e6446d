"""The saved state of an unfinished audit."""

import json
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
from pydantic import BaseModel

from tintproof.auditing.pictures import Tally
from tintproof.errors import InputError, differences
from tintproof.models.engines import Tuning
from tintproof.report.store import RUN_FOLDER
from tintproof.runtime.files import atomic_file, draft_of, in_the_way, is_signed
from tintproof.runtime.progress import Progress
from tintproof.runtime.reading import read_json, read_stored
from tintproof.stats.rows import read_rows, write_rows

FORMAT_VERSION = 3
FOLDER, STATE = ".progress", "state.json"


class State(BaseModel):
    """A file of rows counts only once `parts` includes it, so a kill between two writes loses nothing else."""

    format_version: Literal[3]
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
        self._out, self._folder, self._clock = out, out / FOLDER, time.monotonic()

    def may_replace(self, overwrite: bool, resume: bool) -> bool:
        """Refuse a folder that is in use. An audit that was started over a finished one may resume over it too."""
        unfinished = (self._folder / STATE).exists()
        is_ours = is_signed(self._folder / STATE, b'"tuning":') or self._part(0).exists()
        if self._folder.is_file() or (unfinished and not is_ours):
            raise in_the_way(self._folder / STATE if unfinished else self._folder)
        if unfinished and not (overwrite or resume):
            raise InputError(
                f"{self._out} holds an unfinished audit. Pass --resume to go on, or --overwrite to start over."
            )
        RUN_FOLDER.require_writable(self._out, overwrite or unfinished)
        return overwrite or unfinished

    def earlier(self, progress: Progress) -> State | None:
        """The state that an interrupted audit left."""
        if not (path := self._folder / STATE).exists():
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
        with atomic_file(self._folder / STATE) as draft:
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
        for path in (self._folder / STATE, *parts, self._part(len(parts))):
            path.unlink(missing_ok=True)
            draft_of(path).unlink(missing_ok=True)
        with suppress(OSError):
            self._folder.rmdir()

    def _part(self, number: int) -> Path:
        return self._folder / f"rows-{number}.parquet"
