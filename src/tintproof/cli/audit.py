"""The commands that measure and judge: audit, gate and compare."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import tintproof
from tintproof.cli.console import FAILED, UNDECIDED, TerminalProgress, is_leader, say, show
from tintproof.cli.options import (
    DataArgument,
    Keywords,
    ModelArgument,
    opened,
    take,
    take_layout,
    take_model,
    with_options,
)
from tintproof.errors import InputError
from tintproof.options import (
    BaselineOptions,
    LabelOptions,
    Layout,
    LimitOptions,
    Measuring,
    ModelOptions,
    PreprocessingOptions,
    Running,
    Selection,
    ShiftOptions,
    keywords_for,
)
from tintproof.runtime.files import atomic_file, require_apart, require_replaceable


@with_options(
    *(ModelOptions, PreprocessingOptions, Layout, Selection, LabelOptions),
    *(ShiftOptions, LimitOptions, BaselineOptions, Measuring, Running),
)
def audit(
    model: ModelArgument,
    data: DataArgument,
    *,
    out: Annotated[Path, Option(metavar="RUN", help="The folder for report.html, report.json and the rows.")],
    table: Annotated[bool, Option("--table", help="Print every attack's figures, as the page has them.")] = False,
    **options: Any,
) -> None:
    """Measure how a model's answers change when colors shift."""
    from tintproof.report.gate import allowed_regression
    from tintproof.report.store import PAGE
    from tintproof.report.terminal import report_view

    limits = keywords_for(LimitOptions, options) | take(options, BaselineOptions)
    allowed_regression(limits.get("baseline"), limits.get("max_regression"))  # Fails now, and not after the audit.
    if "baseline" in limits:
        require_apart(out, limits["baseline"])
        options["full_budget"] = True
    with TerminalProgress(settings_last=True) as progress:
        images = opened(data, take_layout(options), progress)
        classifier = take_model(model, options)
        report = tintproof.audit(classifier, images, out, progress=progress, **options)
        progress.finish(report_view(report, report.verdict, table))
    say(f"Report: {out / PAGE}")
    if limits and is_leader():
        _decide(out, limits, None, brief=True)


@with_options(LimitOptions, BaselineOptions)
def gate(
    run: Annotated[Path, Argument(metavar="RUN", help="A folder that audit wrote.")],
    conditions: Annotated[
        str | None, Option(metavar="TEXT", help="Refuse a run that was audited under narrower conditions.")
    ] = None,
    summary: Annotated[
        Path | None, Option(metavar="FILE", help="The Markdown summary. The default is RUN/gate.md.")
    ] = None,
    **options: Any,
) -> None:
    """Pass or fail a finished run. Exits with 0 if it passes, 1 if it fails, 3 if the evidence does not decide."""
    _decide(run, options | {"conditions": conditions}, summary)


def _decide(run: Path, keywords: Keywords, summary: Path | None, brief: bool = False) -> None:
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
    raise Exit({"passed": 0, "failed": FAILED, "undecided": UNDECIDED}[decision.outcome])


@with_options("overwrite")
def compare(
    before: Annotated[Path, Argument(metavar="RUN_A", help="The run before.")],
    after: Annotated[Path, Argument(metavar="RUN_B", help="The run after, on the same images and draws.")],
    out: Annotated[Path | None, Option(metavar="FILE", help="The page. The default is RUN_B/compare.html.")] = None,
    **options: Any,
) -> None:
    """Show the paired differences between two runs."""
    from tintproof.report.html import comparison_page
    from tintproof.report.store import COMPARISON_PAGE, PAGE, REPORT, ROWS, is_comparison_page, run_folder
    from tintproof.report.terminal import comparison_view

    comparison = tintproof.compare(before, after)
    page = out or run_folder(after) / COMPARISON_PAGE
    require_apart(page, *(run_folder(run) / name for run in (before, after) for name in (REPORT, ROWS, PAGE)))
    require_replaceable(page, is_comparison_page, options["overwrite"] or out is None)
    show(comparison_view(comparison))
    with atomic_file(page) as draft:
        draft.write_text(comparison_page(comparison), "utf-8")
    say(f"Comparison: {page}")
