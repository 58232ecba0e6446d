"""Options that travel together."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, is_dataclass
from typing import TYPE_CHECKING, Any

from typer import Context

import tintproof
from tintproof.cli import options as o
from tintproof.errors import InputError
from tintproof.runtime.progress import Progress

if TYPE_CHECKING:
    from tintproof.data.layout import Layout
    from tintproof.data.source import Source


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take a dataclass as one parameter, while Typer sees its fields as options."""
    own = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {each.name: each.annotation for each in own if is_dataclass(each.annotation)}
    flat = [
        part.replace(kind=part.KEYWORD_ONLY)
        for each in own
        for part in (inspect.signature(each.annotation).parameters.values() if each.name in groups else [each])
    ]

    @functools.wraps(command)
    def expanded(**given: Any) -> None:
        built = {
            name: group(**{each.name: given.pop(each.name) for each in fields(group)}) for name, group in groups.items()
        }
        command(**given, **built)

    expanded.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    expanded.__annotations__ = {each.name: each.annotation for each in flat}
    return expanded


def as_typed(context: Context, changes: Mapping[str, str]) -> list[str]:
    """The running command's own arguments, with some options changed."""
    words = [str(context.info_name)]
    for parameter in context.command.params:
        value, option = context.params.get(str(parameter.name)), parameter.opts[0]
        if value in (None, parameter.default) or option in changes:
            continue
        if isinstance(value, bool):
            words.append(option if value else parameter.secondary_opts[0])
            continue
        for each in value if isinstance(value, list | tuple) else [value]:
            words += [option, str(each)] if option.startswith("--") else [str(each)]
    return [*words, *(word for change in changes.items() for word in change)]


@dataclass(frozen=True)
class PreprocessingOptions:
    size: o.Size = None
    mean: o.Mean = None
    std: o.Std = None
    resize: o.Resize = None
    crop_fraction: o.CropFraction = None
    crop_mode: o.CropMode = None
    interpolation: o.Interpolation = None
    input_range: o.InputRange = None
    channels: o.Channels = None

    def preprocessing(self) -> dict[str, Any]:
        given = {field.name: getattr(self, field.name) for field in fields(PreprocessingOptions)}
        return {name: value for name, value in given.items() if value is not None}


@dataclass(frozen=True)
class ModelOptions(PreprocessingOptions):
    weights: o.Weights = None
    classes: o.Classes = None
    outputs: o.Outputs = None
    output_name: o.OutputName = None
    weights_key: o.WeightsKey = None
    transform_input: o.TransformInput = None
    task: o.Task = None
    thresholds: o.Thresholds = None
    prompt: o.Prompt = None
    config: o.Config = None

    def load(self, model: str) -> "tintproof.Classifier":
        own = {field.name for field in fields(self)} - {field.name for field in fields(PreprocessingOptions)}
        told = {name: getattr(self, name) for name in own}
        return tintproof.load_model(model, preprocessing=self.preprocessing(), **told)


@dataclass(frozen=True)
class DataOptions:
    split: o.Split = None
    limit: o.Limit = None
    no_labels: o.NoLabels = False
    format: o.Format = None
    image_column: o.ImageColumn = None
    label_column: o.LabelColumn = None
    split_column: o.SplitColumn = None
    group_column: o.GroupColumn = None
    bit_depth: o.BitDepth = None
    skip_unreadable: o.SkipUnreadable = False

    def layout(self) -> "Layout":
        from tintproof.data.layout import Layout

        told = {field.name: getattr(self, field.name) for field in fields(Layout) if field.name != "labeled"}
        return Layout(labeled=not self.no_labels, **told)

    def open(self, data: str, progress: Progress) -> "Source":
        from tintproof.data.opening import open_data

        return open_data(data, self.layout(), progress=progress)

    def keywords(self) -> dict[str, Any]:
        return {"split": self.split, "limit": self.limit, "skip_unreadable": self.skip_unreadable}


@dataclass(frozen=True)
class LabelOptions:
    label_map: o.LabelMap = None
    label_order: o.LabelOrder = None

    def keywords(self) -> dict[str, Any]:
        pairs = [text.rpartition("=") for text in self.label_map or ()]
        for ours, equals, theirs in pairs:
            if not ours or not theirs:
                raise InputError(f"--label-map takes DATA_NAME=MODEL_NAME, not '{ours}{equals}{theirs}'.")
        return {
            "label_map": {ours.strip(): theirs.strip() for ours, _, theirs in pairs},
            "label_order": self.label_order,
        }

    def arguments(self) -> list[str]:
        from tintproof.data.labels import LabelRules

        return LabelRules(**self.keywords()).arguments


class _Keywords:
    """A group whose fields are keywords of the Python API."""

    def keywords(self: Any) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class AttackOptions(_Keywords):
    attacks: o.Attacks = None
    suite: o.Suite = None
    conditions: o.Conditions = None
    trials: o.Trials = None
    scale: o.Scale = None
    bias: o.Bias = None


@dataclass(frozen=True)
class RunningOptions(_Keywords):
    seed: o.Seed = 0
    batch_size: o.BatchSize = None
    workers: o.Workers = None
    device: o.Device = "auto"


@dataclass(frozen=True)
class GateOptions(_Keywords):
    max_drop: o.MaxDrop = None
    min_accuracy: o.MinAccuracy = None
    max_flip_rate: o.MaxFlipRate = None
    baseline: o.Baseline = None
    max_regression: o.MaxRegression = None

    def __bool__(self) -> bool:
        return any(asdict(self).values())

    def limits(self) -> dict[str, Any]:
        return {"max_drop": self.max_drop, "min_accuracy": self.min_accuracy, "max_flip_rate": self.max_flip_rate}
