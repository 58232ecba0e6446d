"""The commands that fix things: calibrate, harden, train and export."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Context, Exit, Option

import tintproof
from tintproof.cli import options as o
from tintproof.cli.console import FAILED, TerminalProgress, say
from tintproof.cli.groups import (
    AttackOptions,
    DataOptions,
    LabelOptions,
    ModelOptions,
    PreprocessingOptions,
    RunningOptions,
    as_typed,
)
from tintproof.errors import NoSafeModel

Out = Annotated[Path, Option(metavar="FOLDER", help="The model folder to write. The same command resumes.")]


def calibrate(
    data: Annotated[str, Argument(metavar="DATA", help="The images that the model was trained on.")],
    photos: Annotated[str, Argument(metavar="PHOTOS", help="At least 20 photos from the new camera.")],
    *,
    out: Annotated[Path, Option(metavar="FILE.cube", help="The lookup table to write.")],
    overwrite: o.Overwrite = False,
    reading: DataOptions,
    seed: o.Seed = 0,
    workers: o.Workers = None,
) -> None:
    """Write a lookup table that makes a new camera's photos look like the training photos. It needs no model."""
    with TerminalProgress() as progress:
        options = {"seed": seed, "workers": workers, "overwrite": overwrite, "progress": progress}
        tintproof.calibrate(
            replace(reading, no_labels=True).open(data, progress), photos, out, **reading.keywords() | options
        )
    say("Apply it to that camera's photos before your model sees them. For example:")
    say(f"  {shlex.join(['ffmpeg', '-i', 'photo.jpg', '-vf', f'lut3d={out.as_posix()}', 'calibrated.png'])}")


def harden(
    context: Context,
    model: o.Model,
    data: Annotated[str | None, Argument(metavar="[DATA]", help="Training images, with or without labels.")] = None,
    *,
    out: Out,
    from_run: Annotated[
        Path | None, Option("--from", metavar="RUN", help="An audit, whose conditions and field to take over.")
    ] = None,
    max_clean_drop: Annotated[str, Option(metavar="1%", help="The clean accuracy that the result may cost.")] = "1%",
    method: Annotated[
        Literal["auto", "shield", "finetune", "both"],
        Option(help="shield corrects colors in front of the untouched model. auto also tries a fine-tune."),
    ] = "auto",
    overwrite: o.Overwrite = False,
    loading: ModelOptions,
    reading: DataOptions,
    labels: LabelOptions,
    field: o.Field = None,
    eval_data: Annotated[str | None, o.option("Data", "Images to audit on, before and after.", metavar="DATA")] = None,
    eval_limit: Annotated[int | None, o.option("Data", "Audit on a sample of this many.", metavar="N")] = None,
    recipe: o.Recipe = None,
    epochs: o.Epochs = None,
    augment: o.Augment = None,
    attacking: AttackOptions,
    running: RunningOptions,
) -> None:
    """Fix what an audit finds. Exits with 1, and writes no model, if nothing does better without harm."""
    from tintproof.models.store import read_manifest
    from tintproof.report.commands import as_options, shell_line
    from tintproof.report.terminal import comparison_view

    try:
        with TerminalProgress(settings_last=True) as progress:
            result = tintproof.harden(
                loading.load(model),
                None if data is None else reading.open(data, progress),
                out=out,
                method=method,
                from_run=from_run,
                field=field,
                max_clean_drop=max_clean_drop,
                augment=augment,
                recipe=recipe,
                epochs=epochs,
                eval_data=None if eval_data is None else reading.open(eval_data, progress),
                eval_limit=eval_limit,
                overwrite=overwrite,
                progress=progress,
                **reading.keywords() | labels.keywords() | attacking.keywords() | running.keywords(),
            )
            progress.finish(comparison_view(result.comparison) if result.comparison else "")
    except NoSafeModel as refusal:
        say(f"No model was written. {refusal}", "bold yellow")
        if refusal.retry_with:
            say(f"  {shell_line(*as_typed(context, refusal.retry_with))}")
        raise Exit(FAILED) from refusal
    for line in (f"The result is {result.choice}.", result.note, *result.remarks, f"Model: {out}"):
        say(line)
    if result.page:
        say(f"Comparison: {result.page}")
    manifest = read_manifest(out)
    reopening = [model, "--weights", out] if manifest and manifest.base == "weights" else [out]
    images = [eval_data or data or "DATA", *reading.layout().arguments, *(["--field", field] if field else [])]
    options = as_options({**result.audit_keywords, "out": f"{out}-audit"})
    say("Audit and gate it:")
    say(f"  {shell_line('audit', *reopening, *images, *labels.arguments(), *options)}")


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
    label_map: o.LabelMap = None,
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
            label_map=LabelOptions(label_map).keywords()["label_map"],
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
    front_end: Annotated[
        bool, Option("--front-end", help="Write only a hardened model's color correction, as a detector needs.")
    ] = False,
    overwrite: o.Overwrite = False,
    loading: ModelOptions,
) -> None:
    """Write one ONNX file, with the shield and the normalization inside."""
    classifier = loading.load(model)
    tintproof.export(classifier, file, front_end=front_end, overwrite=overwrite)
    height, width = ("H", "W") if front_end else classifier.preprocessing.size
    say(f"Wrote {file}, and checked its answers with ONNX Runtime.")
    say(f"Input 'images': float32 RGB in 0..1, (N, 3, {height}, {width}).")
    if front_end:
        say("Run it after your resize, and before any padding and normalization.")
