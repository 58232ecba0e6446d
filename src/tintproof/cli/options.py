"""The arguments and options that commands share."""

from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"tintproof {version('tintproof')}")
        raise typer.Exit


def option(panel: str, text: str, *names: str, metavar: str | None = None) -> Any:
    return Option(*names, help=text, metavar=metavar, rich_help_panel=panel)


Version = Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier result.")]

Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A timm name (resnet18.a1_in1k), a hub id, torchvision:NAME, a model folder, an ONNX file, "
        "or an architecture or module:factory with --weights.",
    ),
]
Weights = Annotated[Path | None, option("Model", "A checkpoint for the architecture.", metavar="FILE")]
Classes = Annotated[
    str | None, option("Model", "Class names in output order: a file, a,b,c, or imagenet.", metavar="NAMES")
]
Size = Annotated[str | None, option("Model", "Input size: 224, or height x width.", metavar="N")]
Mean = Annotated[str | None, option("Model", "Subtracted from the pixels.", metavar="R,G,B")]
Std = Annotated[str | None, option("Model", "Divides them after that.", metavar="R,G,B")]
CropFraction = Annotated[float | None, option("Model", "Share kept by the center crop, as 0.875.", metavar="X")]
CropMode = Annotated[
    str | None, option("Model", "center (the default), squash, border, fit, letterbox or yolo.", metavar="NAME")
]
Interpolation = Annotated[str | None, option("Model", "bilinear (the default), bicubic, nearest...", metavar="NAME")]
InputRange = Annotated[int | None, option("Model", "What white is before the mean: 1 or 255.", metavar="N")]
Channels = Annotated[str | None, option("Model", "The order that the model takes: rgb or bgr.", metavar="ORDER")]
Outputs = Annotated[str | None, option("Model", "logits or probabilities, if told apart wrongly.", metavar="KIND")]
Resize = Annotated[str | None, option("Model", "The side before the crop, in pixels, as 256.", metavar="N")]
OutputName = Annotated[str | None, option("Model", "Which of several outputs has the scores.", metavar="NAME")]
WeightsKey = Annotated[
    str | None, option("Model", "Which of a checkpoint's weights, as state_dict_ema.", metavar="KEY")
]
TransformInput = Annotated[bool | None, option("Model", "What torchvision's GoogLeNet or Inception was built with.")]
Task = Annotated[
    str | None, option("Model", "classification, multi-label, embedding, detection or segmentation.", metavar="NAME")
]
Prompt = Annotated[str | None, option("Model", "For CLIP and its like, as 'a photo of a {}'.", metavar="TEXT")]
Thresholds = Annotated[
    str | None, option("Model", "Where a multi-label model's labels count. The default is 0.5.", metavar="P,P,P")
]
Config = Annotated[
    Path | None, option("Model", "A TOML file of preprocessing, classes, outputs and conditions.", metavar="FILE")
]

Data = Annotated[
    str,
    Argument(
        metavar="DATA",
        help="A folder, a table, an archive, parquet, COCO or YOLO data, an image, "
        "a hub id, cifar10, caltech256 or tiny-imagenet.",
    ),
]
Field = Annotated[
    str | None,
    option("Data", "Photos from where the model will run. They need no labels.", metavar="PHOTOS"),
]
Split = Annotated[str | None, option("Data", "The split to use.", metavar="NAME")]
Limit = Annotated[int | None, option("Data", "Use a seeded sample of this many images.", metavar="N")]
NoLabels = Annotated[bool, option("Data", "Ignore the data's labels.", "--no-labels")]
LabelColumn = Annotated[
    str | None, option("Data", "Where a table has its labels, or FIRST..LAST for one-hot ones.", metavar="NAME")
]
Format = Annotated[
    str | None, option("Data", "class-folders, split-folders, table, parquet or webdataset.", metavar="NAME")
]
ImageColumn = Annotated[str | None, option("Data", "Where a table names its images.", metavar="NAME")]
SplitColumn = Annotated[str | None, option("Data", "Where a table has its splits.", metavar="NAME")]
GroupColumn = Annotated[str | None, option("Data", "Where a table has the patient, scene or the like.", metavar="NAME")]
BitDepth = Annotated[int | None, option("Data", "How many bits of a 16-bit file are used, as 12.", metavar="N")]
SkipUnreadable = Annotated[bool, option("Data", "List damaged images and leave them out.", "--skip-unreadable")]
LabelOrder = Annotated[
    Literal["index", "text", "natural"] | None,
    option("Data", "Match classes by position: index, text (1, 10, 2) or natural (1, 2, 10).", metavar="ORDER"),
]
LabelMap = Annotated[
    list[str] | None, option("Data", "Match a class of the data to one of the model. Repeatable.", metavar="A=B")
]

Attacks = Annotated[
    list[str] | None,
    option(
        "Attacks",
        "One from `tintproof attacks`, as in 'ccp-fixed:scale=1,bias=30'. Repeatable.",
        "--attack",
        metavar="NAME",
    ),
]
Conditions = Annotated[
    str | None,
    Option(
        metavar="TEXT",
        help="What your cameras will see: everyday (the default), phone, indoor, outdoor, night or microscope, "
        "ranges such as kelvin=3000..6500,stops=-1..1, or both.",
    ),
]
Suite = Annotated[
    str | None, option("Attacks", "standard (the default), camera, quick, paper or full.", metavar="NAME")
]
Trials = Annotated[
    int | None,
    option("Attacks", "Full passes for each random attack. The paper makes 30; the default is about one.", metavar="N"),
]
FullBudget = Annotated[bool, option("Attacks", "Never stop a suite's attacks early.", "--full-budget")]
Scale = Annotated[float | None, option("Attacks", "CCP's scale. The default is 2.", metavar="X")]
Bias = Annotated[float | None, option("Attacks", "CCP's bias, in 0..255 levels. The default is 0.", metavar="X")]

Recipe = Annotated[Path | None, option("Training", "A TOML file of training settings.", metavar="FILE")]
Epochs = Annotated[int | None, option("Training", "Passes over the training images.", metavar="N")]
Augment = Annotated[list[str] | None, option("Training", "An attack to train against. Repeatable.", metavar="NAME")]

_SCOPED = "For the camera, the field and named attacks, or as ATTACK=5% or pipeline=5%. Repeatable."
MaxDrop = Annotated[
    list[str] | None, option("Gate", f"The largest drop in accuracy, and the verdict's line. {_SCOPED}", metavar="5%")
]
MinAccuracy = Annotated[
    list[str] | None, option("Gate", "The lowest accuracy, or the task's own score. Likewise.", metavar="80%")
]
MaxFlipRate = Annotated[list[str] | None, option("Gate", "The highest flip rate. Likewise.", metavar="10%")]
Baseline = Annotated[Path | None, option("Gate", "An earlier run that this one must keep up with.", metavar="RUN")]
MaxRegression = Annotated[str | None, option("Gate", "How far behind it may fall. The default is 2%.", metavar="2%")]

Seed = Annotated[int, option("Running", "Decides every random draw.", metavar="N")]
BatchSize = Annotated[int | None, option("Running", "Images in each batch.", metavar="N")]
Workers = Annotated[int | None, option("Running", "Threads that decode images.", metavar="N")]
Device = Annotated[str, option("Running", "cpu, cuda, cuda:1, mps, or auto.", metavar="NAME")]
