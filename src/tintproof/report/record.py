"""What report.json holds. Rates are fractions, and whatever needs labels is null without them."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

SCHEMA_VERSION = 1

Interval = tuple[float, float]
Kind = Literal["plausible", "extreme", "search"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Accuracy(Record):
    images: int
    accuracy: float | None = None
    ci95: Interval | None = None


class ClassAccuracy(Accuracy):
    name: str


class CleanResult(Accuracy):
    per_class: list[ClassAccuracy] = Field(repr=False)


class Scores(Accuracy):
    """Drops are paired: clean minus attacked, on the same images. A flip is a changed prediction."""

    drop: float | None = None
    drop_ci95: Interval | None = None
    relative_drop: float | None = None
    relative_drop_ci95: Interval | None = None
    flip_rate: float
    flip_rate_ci95: Interval

    @property
    def harm(self) -> tuple[float, Interval]:
        """The drop or, without labels, the flip rate."""
        if self.drop is None or self.drop_ci95 is None:
            return self.flip_rate, self.flip_rate_ci95
        return self.drop, self.drop_ci95


class ClassScores(Scores):
    """Without labels, an image's class is its clean prediction."""

    name: str


class Spread(Record):
    """How accuracy or, without labels, the flip rate varies over trials."""

    mean: float
    deviation: float
    minimum: float
    maximum: float
    images_per_trial: float
    # Where images share a matrix, the deviation splits into these two: its square is the sum of theirs.
    between_matrices: float | None = None
    sampling_noise: float | None = None


class View(Record):
    """A thumbnail, and what the model made of the image."""

    prediction: str
    confidence: float
    jpeg_base64: str = Field(repr=False, pattern=r"^[A-Za-z0-9+/=]*$")


class Example(Record):
    """An image that an attack broke."""

    image_id: str
    trial: int
    delta_e: float
    original: View
    attacked: View


class Destination(Record):
    """A class that changed answers became, and its share of all `flips`."""

    name: str
    flips: int
    share: float
    ci95: Interval


class Histogram(Record):
    """The share of each channel's values in equal ranges of levels."""

    red: list[float]
    green: list[float]
    blue: list[float]


class LevelScores(Scores):
    label: str
    position: dict[str, Any]


class Break(Record):
    """The level that broke an image with the least change in color, as mean CIEDE2000."""

    image_id: str
    level: int
    delta_e: float


class SweepResult(Record):
    levels: list[LevelScores]
    worst: int
    neutral: dict[str, float]
    smallest_breaks: list[Break]

    @property
    def worst_level(self) -> LevelScores:
        return self.levels[self.worst]


class QueryScores(Scores):
    queries: int


class SearchResult(Record):
    budget: int
    mean_queries: float
    curve: list[QueryScores]


class AttackResult(Scores):
    """A sweep's trials are its levels, and its other figures are those of its worst level."""

    name: str
    description: str
    kind: Kind
    about_color: bool
    settings: dict[str, Any]
    randomness: Literal["none", "per-image", "shared"]
    trials: list[float] | None = Field(repr=False)
    trial_flip_rates: list[float] = Field(repr=False)
    spread: Spread | None = None
    sweep: SweepResult | None = Field(None, repr=False)
    search: SearchResult | None = Field(None, repr=False)
    per_class: list[ClassScores] = Field(repr=False)
    flips_to: list[Destination] = Field(repr=False)
    histogram_before: Histogram = Field(repr=False)
    histogram_after: Histogram = Field(repr=False)
    examples: list[Example] = Field(repr=False)


class Finding(Record):
    """A doubt about the audit itself. After a serious one, its figures say little about color."""

    code: str
    serious: bool
    message: str
    remedy: str


class ModelInfo(Record):
    name: str
    fingerprint: str
    preprocessing: dict[str, Any]
    preprocessing_text: str
    shield: bool
    classes: list[str] = Field(repr=False)


class DataInfo(Record):
    source: str
    split: str | None
    fingerprint: str
    passed_over: dict[str, int]
    # The images that --skip-unreadable left out, and what ails each.
    unreadable: dict[str, str] = Field({}, repr=False)
    # The data's class names, each with the output of the model that it was matched to.
    class_matches: dict[str, int] = Field(repr=False)


class Settings(Record):
    seed: int
    trials: int | None
    limit: int | None
    restrict_classes: bool
    batch_size: int
    device: str
    precision_target: float | None = None
    ranks: int = 1


class EngineInfo(Record):
    """How the model was run. Of the images `screened` in bfloat16, float32 `rescored` some and `overruled` a few."""

    name: Literal["plain", "fused", "bfloat16"] = "plain"
    close_margin: float = 0
    screened: int = 0
    rescored: int = 0
    overruled: int = 0


class Provenance(Record):
    model: ModelInfo
    data: DataInfo
    settings: Settings
    engine: EngineInfo = EngineInfo()
    versions: dict[str, str]
    created: datetime
    seconds: float


class Report(Record):
    """The result of an audit. The terminal table, the page and the gate are views of it."""

    schema_version: Literal[1] = 1
    images: int
    findings: list[Finding]
    clean: CleanResult
    attacks: dict[str, AttackResult]
    provenance: Provenance

    @property
    def labeled(self) -> bool:
        return self.clean.accuracy is not None
