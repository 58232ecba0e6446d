"""What report.json holds, besides the `stats.figures` that it is built on."""

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, computed_field, model_validator

from tintproof.conditions import Conditions, Range
from tintproof.stats.figures import (
    DECISIVE,
    MEAN,
    Accuracy,
    ClassScores,
    Figure,
    Finding,
    Interval,
    Measured,
    Randomness,
    Record,
    Scope,
    Scores,
    name_of,
)
from tintproof.stats.limits import Limits, decide
from tintproof.stats.scores import Change
from tintproof.tasks import TASKS

Jpeg = Annotated[str, Field(pattern=r"^[A-Za-z0-9+/=]*$")]  # In base64.
Rating = Literal["good", "unclear", "bad"]

MOST_SINGLE_IMAGES = 9  # Up to so many images are shown one by one, without statistics.

# The first reports have only an attack's name and kind.
_SCOPES: dict[str, Scope] = {
    **dict.fromkeys(("grayscale", "bgr", "channel-order", "video-range"), "pipeline"),
    "identity": "control",
    "plausible": "camera",
    "extreme": "stress",
    "search": "search",
}


class ClassAccuracy(Accuracy):
    name: str


class CleanResult(Accuracy):
    independent: int | None = None  # The images, with copies and each group counted once.
    per_class: list[ClassAccuracy] = Field(repr=False)
    further: dict[str, Figure] = {}  # What else the task measures, such as F1.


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


class ShiftedView(View):
    """One image under one strength of a shift."""

    attack: str
    strength: str | None
    delta_e: float
    changed: bool


class SingleImage(Record):
    """One image, with its answer under each of several shifts."""

    image_id: str
    label: str | None
    clean: View
    steps: list[ShiftedView]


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


class QueryScores(Scores):
    queries: int


class SearchResult(Record):
    budget: int
    mean_queries: float
    curve: list[QueryScores]


class AttackResult(Measured):
    """A sweep's trials are its levels."""

    description: str
    about_color: bool
    settings: dict[str, Any]
    randomness: Randomness
    trials: list[float] | None = Field(repr=False)
    trial_flip_rates: list[float] = Field(repr=False)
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


class PhysicalShift(Record):
    """In the settings of the camera sweeps, with the user's own images taken as daylight."""

    kelvin: float
    tint: float
    stops: float
    power: float = 1
    factor: float = 1
    degrees: float = 0
    haze: float  # How far black is lifted toward white.


class FieldLight(Record):
    photos: int
    shift: PhysicalShift | None  # None if they are like the user's own images.


class FieldPictures(Record):
    original: list[Jpeg]
    shifted: list[Jpeg]
    field: list[Jpeg]


class FieldInfo(Record):
    """What the field photos show. What their shift costs is the attack `field`."""

    source: str
    photos: int
    p_value: float
    shift: PhysicalShift | None  # That of the first of the lights. None if no shift was found.
    lights: list[FieldLight]
    other_differences: list[str]  # With any, the shift may be one of content, and only labels can tell its cost.
    undone_photos: int
    changed_when_undone: float
    changed_when_undone_ci95: Interval
    confidence_lost_when_undone: float = 0  # Against the mean on the user's own images.
    # Where the photos have labels: the score on them as they are, and with their shift undone.
    measured: Figure | None = None
    calibrated: Figure | None = None
    pictures: FieldPictures | None = Field(None, repr=False)

    @property
    def is_matched(self) -> bool:
        """Whether a shift was found, and is one of light."""
        return self.shift is not None and not self.other_differences

    @property
    def is_unknown(self) -> bool:
        return bool(self.other_differences) and self.measured is None


class ModelInfo(Record):
    name: str
    fingerprint: str
    preprocessing: dict[str, Any]
    preprocessing_text: str
    shield: bool
    hardened: bool = False
    improvement: str | None = None  # What hardening fixed, in a sentence.
    classes: list[str] = Field(repr=False)


class DataInfo(Record):
    source: str
    form: str | None = None
    split: str | None
    available: int | None = None  # Images in the split, before any limit.
    hashed_ids: bool = False
    ids_by_content: bool = False  # Otherwise hashed ids are from the names.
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
    conditions: Conditions | None = None  # None if the attacks were chosen in another way.
    line: dict[str, float] = {}  # The verdict's limits by scope. The empty name is the one without a scope.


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
    data: list[str] = []  # DATA and its options alone.
    field: str | None = None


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
    transform: str | None = None  # Beside a command that hardens: the same fix for the user's own training loop.
    alternative: str | None = None  # Beside a command that calibrates: the one that hardens.
    asides: list[str] = []  # On the bugs, stress tests and searches, which do not decide it.
    working_range: dict[str, Range] = {}  # By setting, each changed on its own.

    @computed_field  # type: ignore[prop-decorator]
    @property
    def next_step(self) -> str:
        return f"{self.advice} {self.command}" if self.command else self.advice

    @property
    def rating(self) -> Rating:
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
    portraits: list[SingleImage] = []  # Only where there are too few images for statistics.
    showcase: SingleImage | None = Field(None, repr=False)  # Its first step is the worst condition.
    # For a hardened model that does not hold: narrower conditions, under which an audit of its own proved it to.
    holds_under: Conditions | None = None
    provenance: Provenance

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, stored: Any) -> Any:
        return _with_todays_keys(stored)

    @property
    def labeled(self) -> bool:
        return self.clean.score is not None

    @property
    def score_name(self) -> str:
        return TASKS[self.task].score_name

    @property
    def line(self) -> Limits:
        """What the verdict holds the model to."""
        return Limits.on_harm(self.provenance.settings.line, self.labeled)

    @property
    def decisive(self) -> dict[str, AttackResult]:
        return self.within(*DECISIVE)

    @property
    def mean(self) -> AttackResult | None:
        """The attack whose score is the mean over the conditions."""
        return self.attacks.get(MEAN)

    def within(self, *scopes: Scope) -> dict[str, AttackResult]:
        """A field whose cost is unknown has no figures to show or to judge."""
        scopes = tuple(scope for scope in scopes if not (scope == "field" and self.field and self.field.is_unknown))
        return {key: result for scope in scopes for key, result in self.attacks.items() if result.scope == scope}


def _with_todays_keys(stored: Any) -> Any:
    """Fill in what earlier releases did not store, from what they did."""
    if isinstance(stored, list):
        return [_with_todays_keys(each) for each in stored]
    if not isinstance(stored, dict):
        return stored
    record = {key: _with_todays_keys(value) for key, value in stored.items()}
    if "accuracy" in record and "ci95" in record:
        record.setdefault("score", record["accuracy"])
    if "about_color" in record and "scope" not in record:
        scope = _SCOPES.get(str(record.get("name"))) or _SCOPES.get(str(record.get("kind")))
        record["scope"] = scope if record["about_color"] else "control"
    if "about_color" in record and "weak_classes" not in record and (weakest := record.get("weakest_class")):
        for part in (record.get("sweep") or {}).get("levels", [record]):
            if part.get("label") == weakest.get("strength"):
                part["weak_classes"] = [weakest]
    if "changed_when_undone" in record:
        record.setdefault("lights", [{"photos": record.get("photos"), "shift": record.get("shift")}])
    return record


class Summary(NamedTuple):
    """What leads a page that is not an audit's."""

    rating: Rating
    headline: str
    details: list[str]
    advice: str
    command: str | None = None


class Retest(Record):
    """An image that broke the first model, and what the second makes of it under the same shift."""

    condition: str
    example: Example
    after: View
    is_fixed: bool


class Changes(Record):
    """All that a comparison of two runs measured."""

    before: Provenance = Field(repr=False)
    after: Provenance = Field(repr=False)
    images: int
    measure: Literal["accuracy", "score", "flip_rate"]
    score_name: str = "accuracy"
    clean: Change | None
    clean_per_class: dict[str, Change] = Field(repr=False)
    # How often the two models disagree on clean images. None if their classes differ.
    clean_answers_changed: float | None
    clean_answers_changed_ci95: Interval | None
    # A sweep has each model at its own worst strength, as in an audit. Its strengths are also given one by one.
    attacks: dict[str, Change]
    levels: dict[str, dict[str, Change]] = Field(repr=False)
    # After minus before, for what else the task measures under each attack, as means over its strengths.
    further: dict[str, dict[str, float]] = Field(repr=False)
    unpaired: list[str]
    # The attacks that the headline is about. It spares the bugs, stress tests and searches that a suite added.
    leading: list[str] = Field(repr=False)
    # Such as `under warm bulbs (3000 K)`, for each name that `conditions_of` gives.
    in_words: dict[str, str] = Field(repr=False)
    verdicts: tuple[Verdict, Verdict] = Field(repr=False)
    retests: list[Retest] = Field(repr=False)

    def rating_of(self, change: Change) -> Rating:
        """Good or bad only if the interval excludes zero."""
        low, high = change.joint_ci95
        harm = (low, high) if self.measure == "flip_rate" else (-high, -low)
        return "bad" if decide(harm, 0) == "failed" else "good" if harm[1] < 0 else "unclear"

    def conditions_of(self, key: str) -> dict[str, Change]:
        levels = {name_of(key, label): change for label, change in self.levels.get(key, {}).items()}
        return levels or {key: self.attacks[key]}

    def conditions_that(self, rating: Rating, keys: Iterable[str] = ()) -> dict[str, Change]:
        """Every strength with this rating, of these attacks or else of all, from the largest change down."""
        conditions = (each for key in keys or self.attacks for each in self.conditions_of(key).items())
        found = [(name, change) for name, change in conditions if self.rating_of(change) == rating]
        return dict(sorted(found, key=lambda item: -abs(item[1].change)))

    @property
    def costliest_classes(self) -> dict[str, Change]:
        return dict(sorted(self.clean_per_class.items(), key=lambda item: (item[1].change, item[1].ci95[1])))
