"""The commands that measure: audit, compare and perturb, and the list of attacks."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import tintproof
from tintproof.cli import options as o
from tintproof.cli.console import TerminalProgress, say, show
from tintproof.cli.gating import enforce
from tintproof.errors import typed
from tintproof.runtime.files import atomic_file, require_apart, require_free


def audit(
    model: o.Model,
    data: o.Data,
    out: Annotated[Path, Option(metavar="RUN", help="The folder for report.html, report.json and the rows.")],
    overwrite: o.Overwrite = False,
    weights: o.Weights = None,
    classes: o.Classes = None,
    size: o.Size = None,
    mean: o.Mean = None,
    std: o.Std = None,
    crop_fraction: o.CropFraction = None,
    split: o.Split = None,
    limit: o.Limit = None,
    no_labels: o.NoLabels = False,
    label_map: o.LabelMap = None,
    restrict_classes: Annotated[
        bool, o.option("Data", "Predict only among the data's classes.", "--restrict-classes")
    ] = False,
    attacks: o.Attacks = None,
    suite: o.Suite = None,
    trials: o.Trials = None,
    scale: o.Scale = None,
    bias: o.Bias = None,
    expect_accuracy: Annotated[
        str | None, o.option("Gate", "The clean accuracy that the model should have.", metavar="93%")
    ] = None,
    max_drop: o.MaxDrop = None,
    min_accuracy: o.MinAccuracy = None,
    max_flip_rate: o.MaxFlipRate = None,
    baseline: o.Baseline = None,
    max_regression: o.MaxRegression = None,
    seed: o.Seed = 0,
    batch_size: o.BatchSize = None,
    workers: o.Workers = None,
    device: o.Device = "auto",
) -> None:
    """Measure how a model's answers change when colors shift."""
    from tintproof.attacks import resolve_attacks
    from tintproof.report.gate import Gate
    from tintproof.report.run_folder import PAGE, RUN_FOLDER
    from tintproof.report.terminal import report_view

    RUN_FOLDER.require_writable(out, overwrite)
    images = tintproof.load_data(data, split, labeled=not no_labels)
    limits = Gate.read(max_drop, min_accuracy, max_flip_rate, baseline, max_regression)
    chosen = resolve_attacks(attacks, suite, scale, bias).items()
    limits.require_applicable(((key, each.name, each.kind) for key, each in chosen), images.labels is not None)
    if baseline:
        require_apart(out, baseline)
    given = o.preprocessing(size, mean, std, crop_fraction)
    with TerminalProgress() as progress:
        report = tintproof.audit(
            tintproof.load_model(model, weights, preprocessing=given, classes=classes),
            images,
            out,
            attacks=attacks,
            suite=suite,
            trials=trials,
            scale=scale,
            bias=bias,
            limit=limit,
            label_map=o.label_pairs(label_map),
            restrict_classes=restrict_classes,
            expect_accuracy=expect_accuracy,
            seed=seed,
            batch_size=batch_size,
            workers=workers,
            device=device,
            overwrite=overwrite,
            progress=progress,
        )
    show(report_view(report))
    say(f"Report: {out / PAGE}")
    if limits:
        enforce(limits, out)


def compare(
    before: Annotated[Path, Argument(metavar="RUN_A", help="The run before.")],
    after: Annotated[Path, Argument(metavar="RUN_B", help="The run after, on the same images and draws.")],
    out: Annotated[Path | None, Option(metavar="FILE", help="The page. The default is RUN_B/compare.html.")] = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Show the paired differences between two runs."""
    from tintproof.report.page import comparison_page
    from tintproof.report.run_folder import COMPARISON_PAGE, run_folder
    from tintproof.report.terminal import comparison_view

    if out is not None:
        require_free(out, overwrite)
    comparison = tintproof.compare(before, after)
    show(comparison_view(comparison))
    page = out or run_folder(after) / COMPARISON_PAGE
    with atomic_file(page) as draft:
        draft.write_text(comparison_page(comparison), "utf-8")
    say(f"Comparison: {page}")


def perturb(
    data: o.Data,
    out: Annotated[Path, Argument(metavar="OUT", help="The folder for the images and manifest.json.")],
    overwrite: o.Overwrite = False,
    attack: Annotated[str, o.option("Attacks", "The attack, with any settings.", metavar="NAME")] = "ccp-variable",
    scale: o.Scale = None,
    bias: o.Bias = None,
    trial: Annotated[int, o.option("Attacks", "Use the draws of this trial of an audit.", metavar="N")] = 0,
    split: o.Split = None,
    limit: o.Limit = None,
    no_labels: o.NoLabels = False,
    seed: o.Seed = 0,
    workers: o.Workers = None,
) -> None:
    """Write attacked copies of images, with a manifest of their matrices."""
    with TerminalProgress() as progress:
        manifest = tintproof.perturb(
            tintproof.load_data(data, split, labeled=not no_labels),
            out,
            attack,
            scale=scale,
            bias=bias,
            trial=trial,
            limit=limit,
            seed=seed,
            workers=workers,
            overwrite=overwrite,
            progress=progress,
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
        say(f"\n--suite {suite}", "bold")
        show(", ".join(names))
