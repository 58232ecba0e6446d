"""What report.json holds. Rates are fractions, and whatever needs labels is null without them."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, computed_field, model_validator

from tintproof.tasks import TASKS

SCHEMA_VERSION = 1

Interval = tuple[float, float]
Kind = Literal["plausible", "extreme", "search", "measured"]
Randomness = Literal["none", "per-image", "shared", "estimated"]
Jpeg = Annotated[str, Field(pattern=r"^[A-Za-z0-9+/=]*$")]  # In base64.
Scope = Literal["field", "camera", "pipeline", "stress", "search", "control"]

# Each figure of `Scores`, with the name of its interval.
INTERVALS = {
    "score": "ci95",
    "drop": "drop_ci95",
    "relative_drop": "relative_drop_ci95",
    "flip_rate": "flip_rate_ci95",
}

# Reports from before there were scopes have only a name and a kind.
_SCOPES: dict[str, Scope] = {
    **dict.fromkeys(("grayscale", "bgr", "channel-order", "video-range"), "pipeline"),
    "identity": "control",
    "plausible": "camera",
    "extreme": "stress",
    "search": "search",
}


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Accuracy(Record):
    """`score` is the task's own, and `ci95` its interval. `accuracy` repeats a share of right answers."""

    images: int
    score: float | None = None
    accuracy: float | None = None
    ci95: Interval | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_a_score(cls, stored: Any) -> Any:
        """Reports from before there were tasks have only the accuracy."""
        return {"score": stored.get("accuracy"), **stored} if isinstance(stored, dict) else stored


class Figure(Record):
    value: float
    ci95: Interval


class ClassAccuracy(Accuracy):
    name: str


class CleanResult(Accuracy):
    independent: int | None = None  # The images, with copies and each group counted once.
    per_class: list[ClassAccuracy] = Field(repr=False)
    further: dict[str, Figure] = {}  # What else the task measures, such as F1.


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


class WeakClass(ClassScores):
    """The class that an attack most surely harms. Its intervals allow for every class and strength looked at."""

    strength: str | None


class Confusion(Record):
    """The commonest way in which right answers went wrong."""

    before: str
    after: str
    times: int


class Spread(Record):
    """How the score varies over trials or, where `trials` has none, the flip rate."""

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
    jpeg_base64: Jpeg = Field(repr=False)


class Example(Record):
    """An image that an attack broke."""

    image_id: str
    trial: int
    delta_e: float
    original: View
    attacked: View


class Step(View):
    """One image under one strength of a shift."""

    attack: str
    strength: str | None
    delta_e: float
    changed: bool


class Portrait(Record):
    """One of a handful of images, with its answer under every shift."""

    image_id: str
    label: str | None
    clean: View
    steps: list[Step]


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
    further: dict[str, Figure] = {}
    tail: float = 0.025  # Less where the audit could stop early, so that the intervals hold wherever it did.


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


class Measured(Scores):
    """A sweep's own figures are those of its worst level, with intervals for the true worst."""

    name: str
    kind: Kind
    scope: Scope
    tail: float = 0.025
    sweep: SweepResult | None = Field(None, repr=False)
    weakest_class: WeakClass | None = Field(None, repr=False)

    @property
    def parts(self) -> Sequence[Scores]:
        """Each strength or, without any, the attack itself."""
        return self.sweep.levels if self.sweep else [self]


class AttackResult(Measured):
    """A sweep's trials are its levels."""

    description: str
    about_color: bool
    settings: dict[str, Any]
    randomness: Randomness
    trials: list[float] | None = Field(repr=False)
    trial_flip_rates: list[float] = Field(repr=False)
    further: dict[str, Figure] = {}  # Such as F1, or the objects lost.
    spread: Spread | None = None
    search: SearchResult | None = Field(None, repr=False)
    per_class: list[ClassScores] = Field(repr=False)
    flips_to: list[Destination] = Field(repr=False)
    confusion: Confusion | None = Field(None, repr=False)
    histogram_before: Histogram = Field(repr=False)
    histogram_after: Histogram = Field(repr=False)
    examples: list[Example] = Field(repr=False)

    def at_each_strength(self, name: str) -> list[float]:
        """One of the `further` figures, or zeros if the task has no such."""
        furthers = [level.further for level in self.sweep.levels] if self.sweep else [self.further]
        return [each[name].value if name in each else 0.0 for each in furthers]

    @model_validator(mode="before")
    @classmethod
    def _with_a_scope(cls, stored: Any) -> Any:
        if not isinstance(stored, dict) or "scope" in stored:
            return stored
        scope = _SCOPES.get(str(stored.get("name"))) or _SCOPES.get(str(stored.get("kind")))
        return stored | {"scope": scope if stored.get("about_color") else "control"}


class Finding(Record):
    """A doubt about the audit itself. After a serious one, its figures say little about color."""

    code: str
    serious: bool
    message: str
    remedy: str

    @property
    def prevents_passing(self) -> bool:
        """Whether a run with it could show a model to break, but not to hold."""
        return self.code in ("mostly-gray", "one-class", "no-color-shift")


class PhysicalShift(Record):
    """In the settings of the camera sweeps, with the user's own images taken as daylight."""

    kelvin: float
    tint: float
    stops: float
    power: float
    factor: float
    degrees: float
    haze: float  # How far black is lifted toward white.


class FieldPictures(Record):
    original: list[Jpeg]
    shifted: list[Jpeg]
    field: list[Jpeg]


class FieldInfo(Record):
    """What the field photos show. What their shift costs is the attack `field`."""

    source: str
    photos: int
    p_value: float
    shift: PhysicalShift | None  # None if no shift was found.
    other_differences: list[str]  # With any, the shift may be one of content, and its cost is unknown.
    undone_photos: int
    changed_when_undone: float
    changed_when_undone_ci95: Interval
    pictures: FieldPictures | None = Field(None, repr=False)


class ModelInfo(Record):
    name: str
    fingerprint: str
    preprocessing: dict[str, Any]
    preprocessing_text: str
    shield: bool
    hardened: bool = False
    classes: list[str] = Field(repr=False)


class DataInfo(Record):
    source: str
    form: str | None = None
    split: str | None
    available: int | None = None  # Images in the split, before any limit.
    hashed_ids: bool = False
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


class Invocation(Record):
    """How the audit was called, in the command line's words. `inputs` is empty for what only Python can pass."""

    inputs: list[str] = []  # MODEL, DATA and the options that read them.
    selection: list[str] = []
    run: str | None = None


class Provenance(Record):
    model: ModelInfo
    data: DataInfo
    settings: Settings
    engine: EngineInfo = EngineInfo()
    invocation: Invocation = Invocation()
    rows_sha256: str | None = None
    versions: dict[str, str]
    created: datetime
    seconds: float


class Verdict(Record):
    """Whether the model withstands what light and cameras do, in words, and the one thing to do next."""

    outcome: Literal["holds", "breaks", "undecided", "invalid"]
    headline: str
    details: list[str]
    advice: str
    command: str | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def next_step(self) -> str:
        return f"{self.advice} {self.command}" if self.command else self.advice

    @property
    def tone(self) -> Literal["good", "unclear", "bad"]:
        return "good" if self.outcome == "holds" else "bad" if self.outcome == "breaks" else "unclear"


class Figures(Record):
    """All that an audit measured."""

    schema_version: Literal[1] = 1
    task: str = Field("classification", pattern=f"^({'|'.join(TASKS)})$")
    images: int
    findings: list[Finding]
    clean: CleanResult
    attacks: dict[str, AttackResult]
    field: FieldInfo | None = None
    portraits: list[Portrait] = []  # Only where there are too few images for statistics.
    provenance: Provenance

    @property
    def labeled(self) -> bool:
        return self.clean.score is not None

    @property
    def score_name(self) -> str:
        return TASKS[self.task].score_name
