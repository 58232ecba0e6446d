"""A first look: a real model, bundled photos, before and after the shipped shield."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import tintproof
from tintproof.cli import options as o
from tintproof.cli.console import TerminalProgress, heading, say, show

MODEL = "resnet18.a1_in1k"
PHOTOS = Path(__file__).parent.parent / "assets" / "photos"
TRIALS = 20


def demo(
    out: Annotated[Path, Option(metavar="FOLDER", help="Where the shielded model and the pages go.")] = Path(
        "runs/demo"
    ),
    overwrite: o.Overwrite = False,
    device: o.Device = "auto",
) -> None:
    """Audit a real model on bundled photos, then shield it and audit again."""
    from tintproof.report.run_folder import PAGE
    from tintproof.report.terminal import comparison_view, report_view

    model, before = tintproof.load_model(MODEL), out / "before"
    options: dict[str, Any] = {"suite": "quick", "trials": TRIALS, "device": device, "overwrite": overwrite}
    with TerminalProgress() as progress:
        report = tintproof.audit(model, PHOTOS, before, progress=progress, **options)
        result = tintproof.harden(model, out=out / "shielded", eval_data=PHOTOS, progress=progress, **options)
    heading(f"{MODEL} as published")
    show(report_view(report))
    if result.comparison:
        heading("The same model behind tintproof's shield")
        show(comparison_view(result.comparison))
    heading("Four photos show what a report holds. A verdict takes a few hundred.")
    say(f"Report: {before / PAGE}")
    say(f"Before and after: {result.page}")
    say("Now try yours: tintproof audit MODEL DATA --out RUN")
