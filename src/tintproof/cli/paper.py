"""The commands for the paper's attack, defense and study: attacks, perturb, train and reproduce."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import tintproof
from tintproof.cli.console import TerminalProgress, heading, say, show
from tintproof.cli.harden import ModelFolder
from tintproof.cli.options import DataArgument, opened, take, take_layout, with_options
from tintproof.errors import typed
from tintproof.options import Layout, PreprocessingOptions, RecipeOptions, Running, Selection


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


@with_options("scale", "bias", Layout, Selection, "seed", "workers", "overwrite")
def perturb(
    data: DataArgument,
    out: Annotated[Path, Argument(metavar="OUT", help="The folder for the images and manifest.json.")],
    *,
    attack: Annotated[str, Option(metavar="NAME", help="The attack, with any settings.")] = "ccp-variable",
    broken_in: Annotated[
        Path | None, Option(metavar="RUN", help="Write only the images that --attack broke in this run.")
    ] = None,
    strength: Annotated[str | None, Option(metavar="TEXT", help="Only those broken at this one, as '3000 K'.")] = None,
    trial: Annotated[int, Option(metavar="N", help="Use the draws of this trial of an audit.")] = 0,
    **options: Any,
) -> None:
    """Write attacked copies of images, with a manifest of their matrices."""
    with TerminalProgress() as progress:
        images = opened(data, take_layout(options), progress)
        manifest = tintproof.perturb(
            images, out, attack, trial=trial, broken_in=broken_in, strength=strength, progress=progress, **options
        )
    say(f"Images: {out}")
    say(f"Manifest: {manifest}")


@with_options(PreprocessingOptions, Layout, Selection, "label_map", RecipeOptions, "scale", "bias", Running)
def train(
    architecture: Annotated[str, Argument(metavar="ARCH", help="cifar_quicknet, cifar_resnet56, or any timm name.")],
    data: DataArgument,
    *,
    out: ModelFolder,
    defense: Annotated[
        Literal["none", "ccp", "adversarial"],
        Option(help="ccp recolors a share of the images. adversarial attacks them with fgsm, or with --augment."),
    ] = "ccp",
    **options: Any,
) -> None:
    """Train a classifier, with or without the paper's defense."""
    with TerminalProgress() as progress:
        images, preprocessing = opened(data, take_layout(options), progress), take(options, PreprocessingOptions)
        tintproof.train(
            architecture, images, out, defense=defense, preprocessing=preprocessing, progress=progress, **options
        )
    say(f"Model: {out}")
    say(f"Measure it with: tintproof audit {out} DATA --out RUN")


@with_options("seed", "device")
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
    **options: Any,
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
            progress=progress,
            **options,
        )
    if page:
        say(f"Tables and figures: {page}")
