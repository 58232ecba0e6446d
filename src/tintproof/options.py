"""Every option, declared once. A field is a keyword in Python and, with its help text, an option on the command line.

Nothing here needs torch, so that `--help` is quick. A group that needs more to act on has a subclass in that layer.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args, get_type_hints

from tintproof.errors import InputError, require_at_least, require_at_most
from tintproof.runtime.progress import SILENT, Progress

if TYPE_CHECKING:
    from tintproof.attacks.catalog import AttackChoice
    from tintproof.conditions import Conditions, ConditionsChoice
    from tintproof.data.opening import Data
    from tintproof.models.classes import Classes
    from tintproof.models.engines import EngineChoice
    from tintproof.models.task_choice import Thresholds
    from tintproof.runtime.files import PathLike
    from tintproof.tasks.base import Outputs
    from tintproof.training.recipe import RecipeChoice

Options = TypeVar("Options")
Percentage = float | str  # As 0.05 or "5%".
LimitChoice = Percentage | Sequence[Percentage] | Mapping[str, Percentage] | None
Format = Literal["class-folders", "split-folders", "table", "parquet", "webdataset"]
LabelOrder = Literal["index", "text", "natural"]
Method = Literal["auto", "shield", "finetune", "both"]
_REPEATED = list[str]
MOST_IN_A_BATCH, _MOST_TRIALS = 65_536, 1000


def option(
    panel: str | None, text: str, metavar: str = "", kind: Any = str, default: Any = None, flag: str = ""
) -> Any:
    """`kind` is its type on the command line, and `flag` its name there, if that is not the field's."""
    return field(
        default=default, metadata={"panel": panel, "text": text, "metavar": metavar, "kind": kind, "flag": flag}
    )


def switch(panel: str | None, text: str) -> Any:
    return option(panel, text, kind=bool, default=False)


@dataclass(frozen=True)
class ModelOptions:
    """What the user says about a model. It overrides what the model carries."""

    weights: PathLike | None = option("Model", "A checkpoint for the architecture.", "FILE", Path)
    config: PathLike | None = option("Model", "A TOML file of these options, and of conditions.", "FILE", Path)
    classes: Classes | None = option("Model", "Class names in output order: a file, a,b,c, or imagenet.", "NAMES")
    task: str | None = option("Model", "classification, multi-label, embedding, detection or segmentation.", "NAME")
    outputs: Outputs | None = option("Model", "logits or probabilities, if told apart wrongly.", "KIND")
    output_name: str | None = option("Model", "Which of several outputs has the scores.", "NAME")
    weights_key: str | None = option("Model", "Which of a checkpoint's weights, as state_dict_ema.", "KEY")
    transform_input: bool | None = option(
        "Model", "What torchvision's GoogLeNet or Inception was built with.", "", bool
    )
    thresholds: Thresholds | None = option("Model", "Where a multi-label model's labels count, or 0.5.", "P,P,P")
    prompt: str | None = option("Model", "For CLIP and its like, as 'a photo of a {}'.", "TEXT")


@dataclass(frozen=True)
class PreprocessingOptions:
    """In Python, these are the keys of `preprocessing=`."""

    size: str | None = option("Model", "Input size: 224, or height x width.", "N")
    mean: str | None = option("Model", "Subtracted from the pixels.", "R,G,B")
    std: str | None = option("Model", "Divides them after that.", "R,G,B")
    resize: str | None = option("Model", "The side before the crop, in pixels, as 256.", "N")
    crop_fraction: float | None = option("Model", "Share kept by the center crop, as 0.875.", "X", float)
    crop_mode: str | None = option("Model", "center (the default), squash, border, fit, letterbox or yolo.", "NAME")
    interpolation: str | None = option("Model", "bilinear (the default), bicubic, nearest...", "NAME")
    input_range: int | None = option("Model", "What white is before the mean: 1 or 255.", "N", int)
    channels: str | None = option("Model", "The order that the model takes: rgb or bgr.", "ORDER")


@dataclass(frozen=True)
class Layout:
    """How data is read. Whatever is None is worked out from the data, as long as only one reading is possible."""

    labeled: bool = option("Data", "Ignore the data's labels.", kind=bool, default=True, flag="--no-labels")
    format: Format | None = option("Data", "class-folders, split-folders, table, parquet or webdataset.", "NAME")
    image_column: str | None = option("Data", "Where a table names its images.", "NAME")
    label_column: str | None = option("Data", "Where a table has its labels, or FIRST..LAST for one-hot ones.", "NAME")
    split_column: str | None = option("Data", "Where a table has its splits.", "NAME")
    group_column: str | None = option("Data", "Where a table has the patient, scene or the like.", "NAME")
    bit_depth: int | None = option("Data", "How many bits of a 16-bit file are used, as 12.", "N", int)

    def __post_init__(self) -> None:
        require_among("format", self.format, Format)
        if self.bit_depth not in (None, *range(8, 17)):
            raise InputError(f"--bit-depth is between 8 and 16, not {self.bit_depth}.")

    def allows(self, *formats: Format) -> bool:
        return self.format is None or self.format in formats

    @property
    def named_columns(self) -> list[str]:
        """The options that were given and that only a table can honor."""
        return [flag_of(name) for name in given_in(self) if name.endswith("_column")]


@dataclass(frozen=True)
class Selection:
    """Which images to use."""

    split: str | None = option("Data", "The split to use.", "NAME")
    limit: int | None = option("Data", "Use a seeded sample of this many images.", "N", int)
    skip_unreadable: bool = switch("Data", "List damaged images and leave them out.")


@dataclass(frozen=True)
class LabelOptions:
    """How the data's classes are matched to the model's."""

    label_map: Mapping[str, str] | None = option(
        "Data", "Match a class of the data to one of the model. Repeatable.", "A=B", _REPEATED
    )
    label_order: LabelOrder | None = option(
        "Data", "Match classes by position: index, text (1, 10, 2) or natural (1, 2, 10).", "ORDER"
    )


@dataclass(frozen=True)
class ShiftOptions:
    """Which attacks to run."""

    attacks: AttackChoice | None = option(
        "Attacks",
        "One from `tintproof attacks`, as in 'ccp-fixed:scale=1,bias=30'. Repeatable.",
        "NAME",
        _REPEATED,
        flag="--attack",
    )
    suite: str | None = option("Attacks", "standard (the default), camera, quick, paper or full.", "NAME")
    conditions: ConditionsChoice | Conditions | None = option(
        None,
        "What your cameras will see: everyday (the default), phone, indoor, outdoor, night or microscope, "
        "ranges such as kelvin=3000..6500,stops=-1..1, or both.",
        "TEXT",
    )
    trials: int | None = option("Attacks", "Full passes for each random attack. The paper makes 30.", "N", int)
    scale: float | None = option("Attacks", "CCP's scale. The default is 2.", "X", float)
    bias: float | None = option("Attacks", "CCP's bias, in 0..255 levels. The default is 0.", "X", float)
    full_budget: bool = switch("Attacks", "Never stop a suite's attacks early.")

    def __post_init__(self) -> None:
        require_at_least(1, trials=self.trials)
        require_at_most(_MOST_TRIALS, trials=self.trials)


@dataclass(frozen=True)
class LimitOptions:
    """What a run is held to. In Python, a limit for some attacks is a mapping, as in `{"pipeline": "10%"}`."""

    max_drop: LimitChoice = option(
        "Gate",
        "The largest drop in accuracy, and the verdict's line. "
        "For the camera, the field and named attacks, or as ATTACK=5% or pipeline=5%. Repeatable.",
        "5%",
        _REPEATED,
    )
    min_accuracy: LimitChoice = option("Gate", "The lowest accuracy, or task's own score. Likewise.", "80%", _REPEATED)
    max_flip_rate: LimitChoice = option("Gate", "The highest flip rate. Likewise.", "10%", _REPEATED)


@dataclass(frozen=True)
class BaselineOptions:
    baseline: PathLike | None = option("Gate", "An earlier run that this one must keep up with.", "RUN", Path)
    max_regression: Percentage | None = option("Gate", "How far behind it may fall. The default is 2%.", "2%")


@dataclass(frozen=True)
class Measuring:
    """The options that only an audit has."""

    task: str | None = None
    field: Data | None = option(None, "Photos from where the model will run. They need no labels.", "PHOTOS")
    precision_target: Percentage | None = option("Data", "Stop once the intervals are within ± this much.", "1%")
    restrict_classes: bool = switch("Data", "Predict only among the data's classes.")
    expect_accuracy: Percentage | None = option("Gate", "The clean accuracy that the model should have.", "93%")
    engine: EngineChoice = option(
        "Running", "auto, plain, fused or bfloat16. All give float32's answers.", "NAME", default="auto"
    )
    resume: bool = switch(None, "Go on with an interrupted audit.")

    def __post_init__(self) -> None:
        _ = self.expected_accuracy  # Checks it.
        if self.half_width == 0:
            raise InputError("--precision-target must be above 0, such as 1% for intervals of ±1 point.")

    @property
    def expected_accuracy(self) -> float | None:
        return None if self.expect_accuracy is None else read_percentage("--expect-accuracy", self.expect_accuracy)

    @property
    def half_width(self) -> float | None:
        given = self.precision_target
        return None if given is None else read_percentage("--precision-target", given, ceiling=True)


@dataclass(frozen=True)
class Hardening:
    """The options that only `harden` has."""

    from_run: PathLike | None = option(
        None, "An audit, whose conditions and field to take over.", "RUN", Path, flag="--from"
    )
    method: Method = option(
        None,
        "auto tries both of these: shield corrects colors in front of the untouched model, and finetune trains it.",
        "NAME",
        default="auto",
    )
    max_clean_drop: Percentage = option(None, "The clean accuracy that the result may cost.", "1%", default="1%")
    eval_data: Data | None = option("Data", "Images to audit on, before and after.", "DATA")
    eval_limit: int | None = option("Data", "Audit on a sample of this many.", "N", int)
    task: str | None = None
    field: Data | None = None
    labeled: bool = True

    def __post_init__(self) -> None:
        require_among("method", self.method, Method)
        require_at_least(1, eval_limit=self.eval_limit)
        _ = self.allowed_drop  # Checks it.

    @property
    def allowed_drop(self) -> float:
        return read_percentage("--max-clean-drop", self.max_clean_drop, ceiling=True)


@dataclass(frozen=True)
class RecipeOptions:
    """The recipe is laid over the built-in one, and the other options over that."""

    augment: AttackChoice | None = option("Training", "An attack to train against. Repeatable.", "NAME", _REPEATED)
    recipe: RecipeChoice | None = option("Training", "A TOML file of training settings.", "FILE", Path)
    epochs: int | None = option("Training", "Passes over the training images.", "N", int)
    batch_size: int | None = None
    scale: float | None = None
    bias: float | None = None


@dataclass(frozen=True)
class Running:
    """How a job runs."""

    seed: int = option("Running", "Decides every random draw.", "N", int, default=0)
    batch_size: int | None = option("Running", "Images in each batch.", "N", int)
    workers: int | None = option("Running", "Threads that decode images.", "N", int)
    device: str = option("Running", "cpu, cuda, cuda:1, mps, or auto.", "NAME", default="auto")
    overwrite: bool = switch(None, "Replace an earlier result.")
    # Under torchrun the ranks share the work, unless the program has a process group of its own.
    distributed: bool | None = None
    progress: Progress = SILENT

    def __post_init__(self) -> None:
        require_at_least(1, batch_size=self.batch_size)
        require_at_most(MOST_IN_A_BATCH, batch_size=self.batch_size)


_GROUPS = (
    *(ModelOptions, PreprocessingOptions, Layout, Selection, LabelOptions, ShiftOptions),
    *(LimitOptions, BaselineOptions, Measuring, Hardening, RecipeOptions, Running),
)
DECLARED: dict[str, Field[Any]] = {each.name: each for group in _GROUPS for each in fields(group) if each.metadata}


def read_options(kind: type[Options], function: str, given: Mapping[str, Any]) -> Options:
    """Deal a function's keywords out among the groups that are the fields of `kind`. None is the default."""
    groups = get_type_hints(kind)
    require_known_keywords(function, given, *groups.values())
    return kind(**{name: group(**keywords_for(group, given)) for name, group in groups.items()})


def require_known_keywords(function: str, given: Mapping[str, Any], *groups: Any) -> None:
    known = dict.fromkeys(each.name for group in groups for each in fields(group))
    if strays := [key for key in given if key not in known]:
        raise TypeError(f"{function}() has no keyword '{strays[0]}'. It takes: {', '.join(known)}.")


def keywords_for(group: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    return {each.name: given[each.name] for each in fields(group) if given.get(each.name) is not None}


def given_in(group: Any) -> dict[str, Any]:
    """The options of a group that are not at their default."""
    return {each.name: value for each in fields(group) if (value := getattr(group, each.name)) != each.default}


def flag_of(name: str) -> str:
    return (DECLARED[name].metadata["flag"] if name in DECLARED else "") or f"--{name.replace('_', '-')}"


def as_arguments(keywords: Mapping[str, Any]) -> list[str]:
    """Keywords of the Python API, as they are typed on the command line."""
    words = []
    for name, value in keywords.items():
        flag, is_repeated = flag_of(name), name in DECLARED and DECLARED[name].metadata["kind"] == _REPEATED
        if isinstance(value, Mapping):
            value = [f"{key}={each}" for key, each in value.items()]
        values = list(map(str, value)) if isinstance(value, list | tuple) else [str(value)]
        if isinstance(value, bool):
            words.append(flag if value or flag.startswith("--no-") else flag.replace("--", "--no-"))
        elif value is not None:
            words += [word for each in (values if is_repeated else [",".join(values)]) for word in (flag, each)]
    return words


def require_among(noun: str, given: str | None, choices: Any) -> None:
    if given not in (None, *get_args(choices)):
        raise InputError(f"There is no {noun} '{given}'. Choose from: {', '.join(get_args(choices))}.")


def read_percentage(option: str, given: Percentage, ceiling: bool = False) -> float:
    """Read `5%`, `0.05`, or a bare number above 1 as a percentage."""
    text = str(given).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = float("nan")
    if not 0 <= number <= 100:
        raise InputError(f"{option} takes a share such as 5% or 0.05, not '{given}'.")
    if text.endswith("%") or number > 1:
        return number / 100
    # As a fraction, such a ceiling would pass nearly any model, when a small one was probably meant.
    if ceiling and number >= 0.5:
        raise InputError(f"{option} {text} is ambiguous. Write {number:g}% or {number * 100:g}%.")
    return number
