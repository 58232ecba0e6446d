"""The saved state of an unfinished audit."""

import json
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
from pydantic import BaseModel, ValidationError

from tintproof.auditing.engine import Tuning
from tintproof.auditing.tally import Tally
from tintproof.errors import InputError, differences, reason
from tintproof.report.rows import join_rows, write_rows
from tintproof.report.run_folder import RUN_FOLDER
from tintproof.runtime.files import atomic_file
from tintproof.runtime.reading import read_json
from tintproof.runtime.versions import require_known_format

FORMAT_VERSION = 1
FOLDER, STATE = ".progress", "state.json"


class State(BaseModel):
    """A file of rows counts only once `parts` includes it, so a kill between two writes loses nothing else."""

    format_version: Literal[1] = 1
    settings: dict[str, Any]
    batch_size: int
    tuning: Tuning
    seconds: float = 0
    parts: int = 0
    tally: Tally = Tally()


def may_replace(out: Path, overwrite: bool, resume: bool) -> bool:
    """Refuse a folder that is in use. An audit that was started over a finished one may resume over it too."""
    unfinished = (out / FOLDER / STATE).exists()
    if unfinished and not (overwrite or resume):
        raise InputError(f"{out} holds an unfinished audit. Pass --resume to go on, or --overwrite to start over.")
    RUN_FOLDER.require_writable(out, overwrite or unfinished)
    return overwrite or unfinished


class Journal:
    """Kept by the leader, in the run's folder, until the report is written."""

    def __init__(self, out: Path, started: float) -> None:
        self._folder, self._clock = out / FOLDER, started

    def earlier(self, settings: Mapping[str, Any]) -> State | None:
        """The state that an interrupted audit left, which must have had these settings."""
        if not (path := self._folder / STATE).exists():
            return None
        stored = read_json(path)
        require_known_format(path, stored.get("format_version"), FORMAT_VERSION)
        try:
            state = State.model_validate(stored)
        except ValidationError as error:
            raise InputError(f"{path} is damaged ({reason(error)}). Start over with --overwrite alone.") from error
        if changes := differences(state.settings, json.loads(json.dumps(settings))):
            raise InputError(
                f"{self._folder.parent} holds an unfinished audit with other settings ({changes}). "
                "Repeat the earlier command with --resume, or start over with --overwrite alone."
            )
        return state

    def record(self, state: State, results: Sequence[tuple[Tally, pa.Table]]) -> None:
        if not any(tally.units for tally, _ in results):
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

    def copy_rows(self, state: State, path: Path) -> None:
        join_rows([self._part(number) for number in range(state.parts)], path)

    def discard(self) -> None:
        (self._folder / STATE).unlink(missing_ok=True)  # First, so that a kill leaves no state without its rows.
        shutil.rmtree(self._folder, ignore_errors=True)

    def _part(self, number: int) -> Path:
        return self._folder / f"rows-{number}.parquet"
