"""The commands that measure: audit, compare and perturb, and the list of attacks."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import tintproof
from tintproof.cli import options as o
from tintproof.cli.console import TerminalProgress, heading, is_leader, say, show
from tintproof.cli.gating import decide
from tintproof.cli.groups import AttackOptions, DataOptions, GateOptions, LabelOptions, ModelOptions, RunningOptions
from tintproof.errors import typed
from tintproof.runtime.files import atomic_file, require_apart, require_replaceable


def audit(
    model: o.Model,
    data: o.Data,
    *,
    out: Annotated[Path, Option(metavar="RUN", help="The folder for report.html, report.json and the rows.")],
    overwrite: o.Overwrite = False,
    resume: Annotated[bool, Option("--resume", help="Go on with an interrupted audit.")] = False,
    table: Annotated[bool, Option("--table", help="Print every attack's figures, as the page has them.")] = False,
    loading: ModelOptions,
    reading: DataOptions,
    labels: LabelOptions,
    field: o.Field = None,
    restrict_classes: Annotated[
        bool, o.option("Data", "Predict only among the data's classes.", "--restrict-classes")
    ] = False,
    precision_target: Annotated[
        str | None, o.option("Data", "Stop once the intervals are within ± this much.", metavar="1%")
    ] = None,
    attacking: AttackOptions,
    full_budget: o.FullBudget = False,
    expect_accuracy: Annotated[
        str | None, o.option("Gate", "The clean accuracy that the model should have.", metavar="93%")
    ] = None,
    gating: GateOptions,
    running: RunningOptions,
    engine: Annotated[
        Literal["auto", "plain", "fused", "bfloat16"],
        o.option("Running", "auto, plain, fused or bfloat16. All give float32's answers.", metavar="NAME"),
    ] = "auto",
) -> None:
    """Measure how a model's answers change when colors shift."""
    from tintproof.report.gate import allowed_regression
    from tintproof.report.store import PAGE
    from tintproof.report.terminal import report_view

    allowed_regression(gating.baseline, gating.max_regression)  # Fails now, and not after the audit.
    if gating.baseline:
        require_apart(out, gating.baseline)
    with TerminalProgress(settings_last=True) as progress:
        images = reading.open(data, progress)
        report = tintproof.audit(
            loading.load(model),
            images,
            out,
            field=field,
            full_budget=full_budget or bool(gating.baseline),
            precision_target=precision_target,
            restrict_classes=restrict_classes,
            expect_accuracy=expect_accuracy,
            engine=engine,
            overwrite=overwrite,
            resume=resume,
            progress=progress,
            **reading.keywords() | labels.keywords() | attacking.keywords() | gating.limits() | running.keywords(),
        )
        progress.finish(report_view(report, report.verdict, table))
    say(f"Report: {out / PAGE}")
    if gating and is_leader():
        decide(out, gating.keywords(), None, brief=True)


def compare(
    before: Annotated[Path, Argument(metavar="RUN_A", help="The run before.")],
    after: Annotated[Path, Argument(metavar="RUN_B", help="The run after, on the same images and draws.")],
    out: Annotated[Path | None, Option(metavar="FILE", help="The page. The default is RUN_B/compare.html.")] = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Show the paired differences between two runs."""
    from tintproof.report.html import comparison_page
    from tintproof.report.store import COMPARISON_PAGE, PAGE, REPORT, ROWS, is_comparison_page, run_folder
    from tintproof.report.terminal import comparison_view

    comparison = tintproof.compare(before, after)
    page = out or run_folder(after) / COMPARISON_PAGE
    require_apart(page, *(run_folder(run) / name for run in (before, after) for name in (REPORT, ROWS, PAGE)))
    require_replaceable(page, is_comparison_page, overwrite or out is None)
    show(comparison_view(comparison))
    with atomic_file(page) as draft:
        draft.write_text(comparison_page(comparison), "utf-8")
    say(f"Comparison: {page}")


def perturb(
    data: o.Data,
    out: Annotated[Path, Argument(metavar="OUT", help="The folder for the images and manifest.json.")],
    *,
    overwrite: o.Overwrite = False,
    attack: Annotated[str, o.option("Attacks", "The attack, with any settings.", metavar="NAME")] = "ccp-variable",
    scale: o.Scale = None,
    bias: o.Bias = None,
    broken_in: Annotated[
        Path | None, o.option("Attacks", "Write only the images that --attack broke in this run.", metavar="RUN")
    ] = None,
    strength: Annotated[
        str | None, o.option("Attacks", "Only those broken at this one, as '3000 K'.", metavar="TEXT")
    ] = None,
    trial: Annotated[int, o.option("Attacks", "Use the draws of this trial of an audit.", metavar="N")] = 0,
    reading: DataOptions,
    seed: o.Seed = 0,
    workers: o.Workers = None,
) -> None:
    """Write attacked copies of images, with a manifest of their matrices."""
    with TerminalProgress() as progress:
        manifest = tintproof.perturb(
            reading.open(data, progress),
            out,
            attack,
            scale=scale,
            bias=bias,
            trial=trial,
            broken_in=broken_in,
            strength=strength,
            seed=seed,
            workers=workers,
            overwrite=overwrite,
            progress=progress,
            **reading.keywords(),
        )
    say(f"Images: {out}")
    say(f"Manifest: {manifest}")


def attacks() -> None:
    """List every attack with its default settings, and the suites."""
    from tintproof.attacks import ATTACKS, SUITES

    for name, attack in ATTACKS.items():
        say(f"{name} ({attack.kind})", "bold")
        say(f"    {attack.description()}")
        if settings := ",".join(f"{key}={typed(value)}" for key, value in attack().settings.items()):
            say(f"    {name}:{settings}", "dim")
    for suite, names in SUITES.items():
        heading(f"--suite {suite}")
        show(", ".join(names))
