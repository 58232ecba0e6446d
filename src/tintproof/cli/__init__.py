"""The command line: arguments, progress and exit codes, over the Python API."""

import atexit
import gc
from collections.abc import Callable

import typer

from tintproof.cli import demo, fixing, gating, measuring, studying
from tintproof.cli.console import with_exit_codes
from tintproof.cli.groups import with_groups
from tintproof.cli.options import Version

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode="markdown"
)


@app.callback()
def _root(version: Version = False) -> None:
    """Find out whether a vision model breaks when colors shift, see where, and fix it."""


_COMMANDS: tuple[Callable[..., None], ...] = (
    demo.demo,
    measuring.audit,
    fixing.calibrate,
    fixing.harden,
    measuring.compare,
    gating.gate,
    measuring.attacks,
    fixing.train,
    measuring.perturb,
    fixing.export,
    studying.reproduce,
)
for _command in _COMMANDS:
    app.command()(with_groups(with_exit_codes(_command)))


def main() -> None:
    # torch's import makes millions of objects that live to the end. Collecting among them costs over a second.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    app(prog_name="tintproof")
