"""What the terminal shows while a command runs, and how the command ends."""

import functools
import io
import logging
import os
import sys
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import ParamSpec, Self

import typer
from rich import progress as bars
from rich.console import Console, Group, RenderableType

from tintproof.errors import InputError, LostRank, is_out_of_memory
from tintproof.runtime.progress import Progress
from tintproof.runtime.text import plain

# 1 is kept for a model that fails the gate or cannot be hardened, so that a script never takes a crash for a result.
FAILED, BAD_INPUT, UNDECIDED, CRASHED, INTERRUPTED = 1, 2, 3, 70, 130

_SECONDS_BETWEEN_LOG_LINES = 30
_HOW_TO_RESUME = "To go on, repeat the command; for an audit, add --resume."

Arguments = ParamSpec("Arguments")


def is_leader() -> bool:
    """Under torchrun only rank 0 speaks, except of errors."""
    return int(os.environ.get("WORLD_SIZE", 1)) == 1 or os.environ.get("RANK") == "0"


def show(result: RenderableType) -> None:
    Console(highlight=False, quiet=not is_leader()).print(result, crop=False)


def say(text: str, style: str = "", stderr: bool = False) -> None:
    """Print one line, unwrapped so that paths can be copied."""
    Console(stderr=stderr, quiet=not (stderr or is_leader())).print(plain(text, style), soft_wrap=True)


def heading(text: str) -> None:
    say("")
    say(text, "bold")


def with_exit_codes(command: Callable[Arguments, None]) -> Callable[Arguments, None]:
    @functools.wraps(command)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        # The hub client logs each retry. If they all fail, our one message says so.
        logging.getLogger("huggingface_hub.utils._http").setLevel(logging.ERROR)
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):  # A class may have a name that the console's code page lacks.
                stream.reconfigure(errors="backslashreplace")
        try:
            command(*args, **kwargs)
        except typer.Exit:
            raise
        except InputError as error:
            say(f"Error: {error}", "red", stderr=True)
            raise typer.Exit(BAD_INPUT) from error
        except OSError as error:
            say(f"Error: {error}. Check the path, its permissions and the free space.", "red", stderr=True)
            raise typer.Exit(BAD_INPUT) from error
        except LostRank as error:
            say(f"Error: {error} {_HOW_TO_RESUME}", "red", stderr=True)
            raise typer.Exit(CRASHED) from error
        except KeyboardInterrupt as error:
            say(f"Interrupted. Nothing was overwritten. {_HOW_TO_RESUME}", stderr=True)
            raise typer.Exit(INTERRUPTED) from error
        except Exception as error:
            if is_out_of_memory(error):
                say("Error: Memory ran out. Free some, or lower --size, --batch-size or --limit.", "red", stderr=True)
                raise typer.Exit(BAD_INPUT) from error
            traceback.print_exc()
            raise typer.Exit(CRASHED) from error

    return guarded


class _Bar(bars.Progress):
    settings: tuple[str, ...] = ()

    def get_renderable(self) -> RenderableType:
        return Group(*(plain(line, "dim") for line in self.settings), super().get_renderable())


class TerminalProgress(Progress):
    """A bar with the time left or, in a log file, a line now and then.

    With `settings_last`, the job's settings are shown beside the bar, and printed only after its result.
    """

    def __init__(self, stderr: bool = True, settings_last: bool = False) -> None:
        columns = bars.TextColumn("{task.description}"), bars.BarColumn(), bars.TaskProgressColumn()
        console = Console(stderr=stderr, quiet=not is_leader())
        self._settings_last = settings_last
        self._bar = _Bar(
            *columns,
            bars.TimeRemainingColumn(),
            "left",
            console=console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=600,  # A large model takes longer over one image than the default half minute.
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("", visible=False)
        self._logged_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.stop()
        for line in self._bar.settings:
            self.note(line)

    def finish(self, result: RenderableType) -> None:
        self._bar.stop()
        show(result)

    def setting(self, text: str) -> None:
        if self._settings_last:
            self._bar.settings += (text,)
        else:
            self.note(text)

    def note(self, text: str) -> None:
        self._bar.console.print(plain(text), soft_wrap=True)

    def start(self, stage: str, total: int, done: int = 0) -> None:
        # Not before, because a download shows a bar of its own.
        self._bar.start()
        self._bar.reset(self._task, total=total, completed=done, description=stage, visible=True)

    def advance(self, steps: int = 1) -> None:
        self._bar.advance(self._task, steps)
        if self._bar.disable and time.monotonic() - self._logged_at > _SECONDS_BETWEEN_LOG_LINES:
            (task,) = self._bar.tasks
            left = "" if task.time_remaining is None else f", {timedelta(seconds=task.time_remaining)} left"
            self.note(f"{task.description}: {task.percentage:.0f}%{left}")
            self._logged_at = time.monotonic()
