"""Turns the options that `tintproof.options` declares into Typer's, and opens the model and the data that they name."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

import tintproof
from tintproof.errors import InputError
from tintproof.options import DECLARED, Layout, ModelOptions, PreprocessingOptions, as_arguments, flag_of, keywords_for
from tintproof.runtime.progress import Progress

if TYPE_CHECKING:
    from tintproof.data.source import Source

Command = Callable[..., None]
Keywords = dict[str, Any]
ModelArgument = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A timm name (resnet18.a1_in1k), a hub id, torchvision:NAME, a model folder, an ONNX or TFLite file, "
        "or an architecture or module:factory with --weights.",
    ),
]
DataArgument = Annotated[
    str,
    Argument(
        metavar="DATA",
        help="A folder, a table, an archive, parquet, COCO, YOLO or VOC data, an image, "
        "a hub id, cifar10, caltech256 or tiny-imagenet.",
    ),
]


def with_options(*wanted: Any, without: str = "") -> Callable[[Command], Command]:
    """Give a command whole groups of options, or single ones by name. They arrive in its `**options`."""
    groups = (
        [each] if isinstance(each, str) else [part.name for part in fields(each) if part.metadata] for each in wanted
    )
    names = [name for group in groups for name in group if name != without]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def expanded(**given: Any) -> None:
            if pairs := given.get("label_map"):
                given["label_map"] = dict(map(_renaming, pairs))
            command(**given)

        *own, _ = inspect.signature(command).parameters.values()
        parameters = [*own, *map(_parameter, names)]
        expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        expanded.__annotations__ = {each.name: each.annotation for each in parameters}
        return expanded

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    default, about = DECLARED[name].default, DECLARED[name].metadata
    # Typer writes a switch that can only be turned off as " /--no-name", and gives one without a default both forms.
    flags = (
        []
        if about["kind"] is bool and default is None
        else [f" /{flag_of(name)}" if default is True else flag_of(name)]
    )
    option = Option(
        *flags,
        help=about["text"],
        metavar=about["metavar"] or None,
        rich_help_panel=about["panel"],
        show_default=about["kind"] is not bool,
    )
    kind = about["kind"] | None if default is None else about["kind"]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


def _renaming(text: str) -> tuple[str, str]:
    ours, _, theirs = text.rpartition("=")
    if not ours or not theirs:
        raise InputError(f"--label-map takes DATA_NAME=MODEL_NAME, not '{text}'.")
    return ours.strip(), theirs.strip()


def take(options: Keywords, group: Any) -> Keywords:
    """Remove a group's options, and return those that were given."""
    taken = keywords_for(group, options)
    for each in fields(group):
        options.pop(each.name, None)
    return taken


def take_model(model: str, options: Keywords) -> "tintproof.Classifier":
    preprocessing = take(options, PreprocessingOptions)
    return tintproof.load_model(model, preprocessing=preprocessing, **take(options, ModelOptions))


def take_layout(options: Keywords) -> Layout:
    return Layout(**take(options, Layout))


def opened(data: str, layout: Layout, progress: Progress) -> "Source":
    from tintproof.data.opening import open_data

    return open_data(data, layout, progress=progress)


def as_typed(context: Context, changes: Mapping[str, str]) -> list[str]:
    """The running command's own arguments, with some options changed."""
    positional, keywords = [], {}
    for parameter in context.command.params:
        name = str(parameter.name)
        if (value := context.params.get(name)) in (None, parameter.default) or flag_of(name) in changes:
            continue
        if parameter.param_type_name == "argument":
            positional.append(str(value))
        else:
            keywords[name] = value
    changed = [word for change in changes.items() for word in change]
    return [str(context.info_name), *positional, *as_arguments(keywords), *changed]
