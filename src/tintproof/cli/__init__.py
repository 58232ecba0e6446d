"""The command line: arguments, progress and exit codes, over the Python API."""

import atexit
import gc
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from tintproof.cli import audit, demo, harden, paper
from tintproof.cli.console import with_exit_codes

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode="markdown"
)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"tintproof {version('tintproof')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Find out whether a vision model breaks when colors shift, see where, and fix it."""


_COMMANDS: tuple[Callable[..., None], ...] = (
    demo.demo,
    audit.audit,
    harden.calibrate,
    harden.harden,
    audit.compare,
    audit.gate,
    paper.attacks,
    paper.train,
    paper.perturb,
    harden.export,
    paper.reproduce,
)
for _command in _COMMANDS:
    app.command()(with_exit_codes(_command))


def main() -> None:
    # torch's import makes millions of objects that live to the end. Collecting among them costs over a second.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    app(prog_name="tintproof")
