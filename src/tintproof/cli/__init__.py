"""The command line: arguments, progress and exit codes, over the Python API."""

import typer

from tintproof.cli import demo, fixing, gating, measuring
from tintproof.cli.console import with_exit_codes
from tintproof.cli.options import Version

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode="markdown"
)


@app.callback()
def _root(version: Version = False) -> None:
    """Find out whether an image classifier breaks when colors shift, see where, and fix it."""


app.command()(with_exit_codes(demo.demo))
app.command()(with_exit_codes(measuring.audit))
app.command()(with_exit_codes(fixing.harden))
app.command()(with_exit_codes(measuring.compare))
app.command()(with_exit_codes(gating.gate))
app.command()(with_exit_codes(measuring.attacks))
app.command()(with_exit_codes(fixing.train))
app.command()(with_exit_codes(measuring.perturb))
app.command()(with_exit_codes(fixing.export))


def main() -> None:
    app(prog_name="tintproof")
