"""The commands that make a model: harden, train and export."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import tintproof
from tintproof.cli import options as o
from tintproof.cli.console import TerminalProgress, say, show

Out = Annotated[Path, Option(metavar="FOLDER", help="The model folder to write. The same command resumes.")]


def harden(
    model: o.Model,
    out: Out,
    data: Annotated[
        Path | None, Argument(metavar="[DATA]", help="Training images. Without them, use the shipped shield.")
    ] = None,
    method: Annotated[
        Literal["shield", "finetune", "both"],
        Option(help="A color corrector in front of the untouched model, a fine-tune, or both."),
    ] = "shield",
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
    eval_data: Annotated[Path | None, o.option("Data", "Images to audit on, before and after.", metavar="DATA")] = None,
    eval_limit: Annotated[int | None, o.option("Data", "Audit on a sample of this many.", metavar="N")] = None,
    recipe: o.Recipe = None,
    epochs: o.Epochs = None,
    augment: o.Augment = None,
    attacks: o.Attacks = None,
    suite: o.Suite = None,
    trials: o.Trials = None,
    scale: o.Scale = None,
    bias: o.Bias = None,
    seed: o.Seed = 0,
    batch_size: o.BatchSize = None,
    workers: o.Workers = None,
    device: o.Device = "auto",
) -> None:
    """Make a model withstand color shifts, and audit it before and after."""
    from tintproof.report.terminal import comparison_view

    given = o.preprocessing(size, mean, std, crop_fraction)
    with TerminalProgress() as progress:
        result = tintproof.harden(
            tintproof.load_model(model, weights, preprocessing=given, classes=classes),
            data,
            out=out,
            method=method,
            augment=augment or "ccp-variable",
            scale=scale,
            bias=bias,
            recipe=recipe,
            epochs=epochs,
            batch_size=batch_size,
            split=split,
            limit=limit,
            labeled=not no_labels,
            label_map=o.label_pairs(label_map),
            eval_data=eval_data,
            eval_limit=eval_limit,
            attacks=attacks,
            suite=suite,
            trials=trials,
            seed=seed,
            workers=workers,
            device=device,
            overwrite=overwrite,
            progress=progress,
        )
    if result.comparison:
        show(comparison_view(result.comparison))
    say(result.note)
    say(f"Model: {out}")
    if result.page:
        say(f"Comparison: {result.page}")


def train(
    architecture: Annotated[str, Argument(metavar="ARCH", help="cifar_quicknet, cifar_resnet56, or any timm name.")],
    data: o.Data,
    out: Out,
    defense: Annotated[
        Literal["none", "ccp", "adversarial"],
        Option(help="ccp recolors a share of the images. adversarial attacks them with fgsm, or with --augment."),
    ] = "ccp",
    overwrite: o.Overwrite = False,
    size: o.Size = None,
    mean: o.Mean = None,
    std: o.Std = None,
    crop_fraction: o.CropFraction = None,
    split: o.Split = None,
    limit: o.Limit = None,
    recipe: o.Recipe = None,
    epochs: o.Epochs = None,
    augment: o.Augment = None,
    scale: o.Scale = None,
    bias: o.Bias = None,
    seed: o.Seed = 0,
    batch_size: o.BatchSize = None,
    workers: o.Workers = None,
    device: o.Device = "auto",
) -> None:
    """Train a classifier from scratch, with or without the paper's defense."""
    with TerminalProgress() as progress:
        tintproof.train(
            architecture,
            data,
            out,
            defense=defense,
            augment=augment or (),
            scale=scale,
            bias=bias,
            recipe=recipe,
            epochs=epochs,
            batch_size=batch_size,
            preprocessing=o.preprocessing(size, mean, std, crop_fraction),
            split=split,
            limit=limit,
            seed=seed,
            workers=workers,
            device=device,
            overwrite=overwrite,
            progress=progress,
        )
    say(f"Model: {out}")
    say(f"Measure it with: tintproof audit {out} DATA --out RUN")


def export(
    model: o.Model,
    file: Annotated[Path, Argument(metavar="FILE.onnx", help="The file to write.")],
    overwrite: o.Overwrite = False,
    weights: o.Weights = None,
    classes: o.Classes = None,
    size: o.Size = None,
    mean: o.Mean = None,
    std: o.Std = None,
    crop_fraction: o.CropFraction = None,
) -> None:
    """Write one ONNX file, with the shield and the normalization inside."""
    given = o.preprocessing(size, mean, std, crop_fraction)
    classifier = tintproof.load_model(model, weights, preprocessing=given, classes=classes)
    tintproof.export(classifier, file, overwrite=overwrite)
    height, width = classifier.preprocessing.size
    say(f"Wrote {file}, and checked it against PyTorch with ONNX Runtime.")
    say(f"Input 'images': float32 RGB in 0..1, (N, 3, {height}, {width}). Output: 'logits'.")
