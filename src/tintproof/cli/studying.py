"""The command that reproduces the paper."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import tintproof
from tintproof.cli import options as o
from tintproof.cli.console import TerminalProgress, say


def reproduce(
    dataset: Annotated[str, Argument(metavar="DATASET", help="cifar10, caltech256 or tiny-imagenet.")],
    data: Annotated[str | None, Option(metavar="PATH", help="Your copy of it. The default is to download it.")] = None,
    out: Annotated[Path | None, Option(metavar="FOLDER", help="The default is runs/DATASET-BUDGET.")] = None,
    budget: Annotated[
        Literal["brief", "quick", "paper"], Option(help="Minutes or hours on a laptop, or the full schedules.")
    ] = "quick",
    models: Annotated[list[str] | None, Option("--model", metavar="NAME", help="Only this model. Repeatable.")] = None,
    defenses: Annotated[
        list[str] | None, Option("--defense", metavar="NAME", help="Only none, ccp or adversarial. Repeatable.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan and its time, and stop.")] = False,
    seed: o.Seed = 0,
    device: o.Device = "auto",
) -> None:
    """Train and audit the paper's models, and set the results beside its tables. The same command resumes."""
    with TerminalProgress(stderr=not dry_run) as progress:
        page = tintproof.reproduce(
            dataset,
            data,
            out,
            budget=budget,
            models=models or (),
            defenses=defenses or (),
            dry_run=dry_run,
            seed=seed,
            device=device,
            progress=progress,
        )
    if page:
        say(f"Tables and figures: {page}")
