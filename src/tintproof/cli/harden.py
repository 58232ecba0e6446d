"""The commands that fix things: calibrate, harden and export."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option

import tintproof
from tintproof.cli.console import FAILED, TerminalProgress, say
from tintproof.cli.options import ModelArgument, as_typed, opened, take_layout, take_model, with_options
from tintproof.errors import NoSafeModel
from tintproof.options import (
    Hardening,
    LabelOptions,
    Layout,
    ModelOptions,
    PreprocessingOptions,
    RecipeOptions,
    Running,
    Selection,
    ShiftOptions,
    as_arguments,
    given_in,
    keywords_for,
)

ModelFolder = Annotated[Path, Option(metavar="FOLDER", help="The model folder to write. The same command resumes.")]


@with_options(Layout, Selection, "seed", "workers", "overwrite", without="labeled")
def calibrate(
    data: Annotated[str, Argument(metavar="DATA", help="The images that the model was trained on.")],
    photos: Annotated[str, Argument(metavar="PHOTOS", help="At least 20 photos from the new camera.")],
    *,
    out: Annotated[Path, Option(metavar="FILE.cube", help="The lookup table to write.")],
    **options: Any,
) -> None:
    """Write a lookup table that makes a new camera's photos look like the training photos. It needs no model."""
    with TerminalProgress() as progress:
        images = opened(data, replace(take_layout(options), labeled=False), progress)
        calibration = tintproof.calibrate(images, photos, out, progress=progress, **options)
    if len(calibration.curves) > 1:
        say("A table would spoil photos from the other light. From Python, tintproof.calibrate picks for each photo.")
    say("Apply the table to photos from its light, before your model sees them. For example:")
    say(f"  {shlex.join(['ffmpeg', '-i', 'photo.jpg', '-vf', f'lut3d={out.as_posix()}', 'calibrated.png'])}")


@with_options(
    *(Hardening, "field", ModelOptions, PreprocessingOptions, Layout, Selection, LabelOptions),
    *(RecipeOptions, ShiftOptions, Running),
    without="full_budget",
)
def harden(
    context: Context,
    model: ModelArgument,
    data: Annotated[str | None, Argument(metavar="[DATA]", help="Training images, with or without labels.")] = None,
    *,
    out: ModelFolder,
    **options: Any,
) -> None:
    """Fix what an audit finds. Exits with 1, and writes no model, if nothing does better without harm."""
    from tintproof.models.store import read_manifest
    from tintproof.report.commands import shell_line
    from tintproof.report.terminal import comparison_view

    layout, eval_data = take_layout(options), options.pop("eval_data")
    try:
        with TerminalProgress(settings_last=True) as progress:
            classifier = take_model(model, options)
            own, other = (None if each is None else opened(each, layout, progress) for each in (data, eval_data))
            result = tintproof.harden(classifier, own, out=out, eval_data=other, progress=progress, **options)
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
    keywords = given_in(layout) | {"field": options["field"]} | keywords_for(LabelOptions, options)
    keywords |= {**result.audit_keywords, "out": f"{out}-audit"}
    say("Audit and gate it:")
    say(f"  {shell_line('audit', *reopening, eval_data or data or 'DATA', *as_arguments(keywords))}")


@with_options(ModelOptions, PreprocessingOptions, "overwrite")
def export(
    model: ModelArgument,
    file: Annotated[Path, Argument(metavar="FILE.onnx", help="The file to write.")],
    *,
    front_end: Annotated[
        bool, Option("--front-end", help="Write only a hardened model's color correction, as a detector needs.")
    ] = False,
    **options: Any,
) -> None:
    """Write one ONNX file, with the color correction and the normalization inside."""
    classifier = take_model(model, options)
    tintproof.export(classifier, file, front_end=front_end, **options)
    height, width = ("H", "W") if front_end else classifier.preprocessing.size
    say(f"Wrote {file}, and checked its answers with ONNX Runtime.")
    say(f"Input 'images': float32 RGB in 0..1, (N, 3, {height}, {width}).")
    if front_end:
        say("Run it after your resize, and before any padding and normalization.")
