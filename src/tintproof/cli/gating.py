"""The gate, as a command of its own and as the end of an audit."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

import tintproof
from tintproof.cli.console import FAILED, UNDECIDED, say, show
from tintproof.cli.groups import GateOptions
from tintproof.errors import InputError
from tintproof.runtime.files import atomic_file, require_replaceable


def gate(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A folder that audit wrote.")],
    limits: GateOptions,
    conditions: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Refuse a run that was audited under narrower conditions.")
    ] = None,
    summary: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The Markdown summary. The default is RUN/gate.md.")
    ] = None,
) -> None:
    """Pass or fail a finished run. Exits with 0 if it passes, 1 if it fails, 3 if the evidence does not decide."""
    decide(run, limits.keywords() | {"conditions": conditions}, summary)


def decide(run: Path, keywords: Mapping[str, Any], summary: Path | None, brief: bool = False) -> None:
    from tintproof.report.gate import gate_view, markdown
    from tintproof.report.store import GATE_SUMMARY, is_gate_summary, run_folder

    if summary and summary.exists() and summary.stat().st_size:
        require_replaceable(summary, is_gate_summary, overwrite=True)
    decision = tintproof.gate(run, **keywords)
    show(gate_view(decision, brief))
    file = summary or run_folder(run) / GATE_SUMMARY
    try:
        if not summary:
            require_replaceable(file, is_gate_summary, overwrite=True)
        with atomic_file(file) as draft:
            draft.write_text(markdown(decision), "utf-8")
        say(f"Summary: {file}")
    except (OSError, InputError) as error:  # The decision stands, and so does its exit code.
        why = error.strerror if isinstance(error, OSError) else "a file of yours is in the way"
        say(f"{file} was not written ({why}). Name another file with --summary.", "yellow", stderr=True)
    raise typer.Exit({"passed": 0, "failed": FAILED, "undecided": UNDECIDED}[decision.outcome])
