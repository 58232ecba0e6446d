"""The gate, as a command of its own and as the end of an audit."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tintproof.cli.console import FAILED, UNDECIDED, say, show
from tintproof.cli.groups import GateOptions
from tintproof.runtime.files import atomic_file

if TYPE_CHECKING:
    from tintproof.report.gate import Gate


def gate(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A folder that audit wrote.")], limits: GateOptions
) -> None:
    """Pass or fail a finished run. Exits with 0 if it passes, 1 if it fails, 3 if it needs more images."""
    enforce(limits.read(), run)


def enforce(limits: "Gate", run: Path) -> None:
    from tintproof.report.gate_summary import markdown
    from tintproof.report.run_folder import GATE_SUMMARY, run_folder
    from tintproof.report.terminal import gate_view

    decision = limits.decide(run)
    show(gate_view(decision))
    with atomic_file(summary := run_folder(run) / GATE_SUMMARY) as draft:
        draft.write_text(markdown(decision), "utf-8")
    say(f"Summary: {summary}")
    raise typer.Exit({"passed": 0, "failed": FAILED, "undecided": UNDECIDED}[decision.outcome])
