"""The commands that make a model: harden, train and export."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import tintproof
from tintproof.cli import options as o
from tintproof.cli.console import TerminalProgress, say, show
from tintproof.cli.groups import (
    AttackOptions,
    DataOptions,
    LabelOptions,
    ModelOptions,
    PreprocessingOptions,
    RunningOptions,
)

Out = Annotated[Path, Option(metavar="FOLDER", help="The model folder to write. The same command resumes.")]


def harden(
    model: o.Model,
    data: Annotated[
        str | None, Argument(metavar="[DATA]", help="Training images. Without them, use the shipped shield.")
    ] = None,
    *,
    out: Out,
    method: Annotated[
        Literal["shield", "finetune", "both"],
        Option(help="A color corrector in front of the untouched model, a fine-tune, or both."),
    ] = "shield",
    overwrite: o.Overwrite = False,
    loading: ModelOptions,
    reading: DataOptions,
    labels: LabelOptions,
    eval_data: Annotated[str | None, o.option("Data", "Images to audit on, before and after.", metavar="DATA")] = None,
    eval_limit: Annotated[int | None, o.option("Data", "Audit on a sample of this many.", metavar="N")] = None,
    recipe: o.Recipe = None,
    epochs: o.Epochs = None,
    augment: o.Augment = None,
    attacking: AttackOptions,
    running: RunningOptions,
) -> None:
    """Make a model withstand color shifts, and audit it before and after."""
    from tintproof.report.terminal import comparison_view

    with TerminalProgress() as progress:
        result = tintproof.harden(
            loading.load(model),
            None if data is None else reading.open(data, progress),
            out=out,
            method=method,
            augment=augment,
            recipe=recipe,
            epochs=epochs,
            eval_data=None if eval_data is None else reading.open(eval_data, progress),
            eval_limit=eval_limit,
            overwrite=overwrite,
            progress=progress,
            **reading.keywords() | labels.keywords() | attacking.keywords() | running.keywords(),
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
    *,
    out: Out,
    defense: Annotated[
        Literal["none", "ccp", "adversarial"],
        Option(help="ccp recolors a share of the images. adversarial attacks them with fgsm, or with --augment."),
    ] = "ccp",
    overwrite: o.Overwrite = False,
    preparing: PreprocessingOptions,
    reading: DataOptions,
    recipe: o.Recipe = None,
    epochs: o.Epochs = None,
    augment: o.Augment = None,
    scale: o.Scale = None,
    bias: o.Bias = None,
    running: RunningOptions,
) -> None:
    """Train a classifier, with or without the paper's defense."""
    with TerminalProgress() as progress:
        tintproof.train(
            architecture,
            reading.open(data, progress),
            out,
            defense=defense,
            augment=augment or (),
            scale=scale,
            bias=bias,
            recipe=recipe,
            epochs=epochs,
            preprocessing=preparing.preprocessing(),
            overwrite=overwrite,
            progress=progress,
            **reading.keywords() | running.keywords(),
        )
    say(f"Model: {out}")
    say(f"Measure it with: tintproof audit {out} DATA --out RUN")


def export(
    model: o.Model,
    file: Annotated[Path, Argument(metavar="FILE.onnx", help="The file to write.")],
    *,
    overwrite: o.Overwrite = False,
    loading: ModelOptions,
) -> None:
    """Write one ONNX file, with the shield and the normalization inside."""
    classifier = loading.load(model)
    tintproof.export(classifier, file, overwrite=overwrite)
    height, width = classifier.preprocessing.size
    say(f"Wrote {file}, and checked its answers with ONNX Runtime.")
    say(f"Input 'images': float32 RGB in 0..1, (N, 3, {height}, {width}).")
