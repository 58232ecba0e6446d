"""What is measured of one attack. Rates are fractions, and whatever needs labels is null without them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from tintproof.stats.intervals import TAIL, Estimate

Interval = tuple[float, float]
Kind = Literal["plausible", "extreme", "search", "measured"]
Randomness = Literal["none", "per-image", "shared", "estimated"]  # Only earlier releases have the last.
Scope = Literal["field", "camera", "pipeline", "stress", "search", "control"]

DECISIVE: tuple[Scope, ...] = ("field", "camera")  # The scopes that a verdict is about.
MEAN = "combined"  # The attack whose score is the mean over the conditions.

# Each figure of `Scores`, with the name of its interval.
INTERVALS = {
    "score": "ci95",
    "drop": "drop_ci95",
    "relative_drop": "relative_drop_ci95",
    "flip_rate": "flip_rate_ci95",
}

_FEWEST_TO_SHOW = 30
# A run that may stop early has several chances to be wrong, which share one error rate. The last gets most of it.
_LAST_SAMPLES_SHARE = 0.6


class Strength(NamedTuple):
    label: str
    position: dict[str, Any]


@dataclass(frozen=True)
class AttackSpec:
    """What an attack sets out to measure. `sample_sizes` are the image counts at which it may stop."""

    name: str
    description: str
    kind: Kind
    scope: Scope
    settings: dict[str, Any]
    randomness: Randomness
    sample_sizes: tuple[int, ...]
    strengths: tuple[Strength, ...] = ()
    neutral: Mapping[str, float] = field(default_factory=dict)
    query_budget: int = 0
    passes: int = 1
    named: bool = True

    def tail_at(self, images: int) -> float:
        """The tail for an interval at one of the sample sizes, so that it holds at whichever one the run stops."""
        if len(self.sample_sizes) == 1:
            return TAIL
        earlier_share = (1 - _LAST_SAMPLES_SHARE) / (len(self.sample_sizes) - 1)
        return TAIL * (_LAST_SAMPLES_SHARE if images >= self.sample_sizes[-1] else earlier_share)


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Figure(Record):
    value: float
    ci95: Interval

    @classmethod
    def of(cls, estimate: Estimate) -> "Figure":
        return cls(value=estimate.value, ci95=estimate.interval)


class Accuracy(Record):
    """`score` is the task's own, and `ci95` its interval. `accuracy` repeats a share of right answers."""

    images: int
    score: float | None = None
    accuracy: float | None = None
    ci95: Interval | None = None


class Scores(Accuracy):
    """Drops are paired: clean minus attacked, on the same images. A flip is a changed prediction."""

    drop: float | None = None
    drop_ci95: Interval | None = None
    relative_drop: float | None = None
    relative_drop_ci95: Interval | None = None
    flip_rate: float
    flip_rate_ci95: Interval
    # mAP goes by rank, and stays as it was if every answer falls under its threshold. F1 does not.
    f1_drop: Figure | None = None

    @property
    def is_worse_in_f1(self) -> bool:
        return bool(self.f1_drop and self.drop is not None and self.f1_drop.value > self.drop)

    @property
    def harm(self) -> tuple[float, Interval]:
        """The drop, in the score or in F1, whichever is larger. Without labels, the flip rate."""
        if self.f1_drop and self.is_worse_in_f1:
            return self.f1_drop.value, self.f1_drop.ci95
        if self.drop is None or self.drop_ci95 is None:
            return self.flip_rate, self.flip_rate_ci95
        return self.drop, self.drop_ci95


class ClassScores(Scores):
    """Without labels, an image's class is its clean prediction."""

    name: str


class WeakClass(ClassScores):
    """A class that is not proved safe under one condition. Its lower bounds allow for every class and strength.

    Where an image can have several classes, the score is the mean over images of the class's F1.
    """

    strength: str | None
    unseen: int = 0  # The data's images of the class that were not tried under this condition.


class ConditionScores(Scores):
    """One strength of a sweep, or an attack that has no strengths."""

    tail: float = TAIL  # Less where the audit could stop early, so that the intervals hold wherever it did.
    weak_classes: list[WeakClass] = Field([], repr=False)
    further: dict[str, Figure] = {}  # What else the task measures, such as the objects lost.


class LevelScores(ConditionScores):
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


class Measured(ConditionScores):
    """A sweep's own figures are those of its worst level, with intervals for the true worst."""

    name: str
    kind: Kind
    scope: Scope
    named: bool = True  # Whether the user asked for it. Otherwise the default suite added it.
    changes_colors: bool = True
    sweep: SweepResult | None = Field(None, repr=False)
    weakest_class: WeakClass | None = Field(None, repr=False)  # The one that is most surely harmed.

    @property
    def parts(self) -> Sequence[ConditionScores]:
        """Each strength or, without any, the attack itself."""
        return self.sweep.levels if self.sweep else [self]


class Condition(NamedTuple):
    """One of the `parts` of the attack under `key`."""

    key: str
    result: Measured
    number: int

    @property
    def scores(self) -> ConditionScores:
        return self.result.parts[self.number]

    @property
    def level(self) -> LevelScores | None:
        return self.result.sweep.levels[self.number] if self.result.sweep else None

    @property
    def name(self) -> str:
        return name_of(self.key, self.level.label if self.level else None)

    @property
    def harm(self) -> tuple[float, Interval]:
        """For a sweep's worst strength, the lower bound allows for its having been picked among the others."""
        value, (low, high) = self.scores.harm
        is_picked = self.result.sweep and self.result.sweep.worst == self.number
        return value, (self.result.harm[1][0] if is_picked else low, high)

    @property
    def is_telling(self) -> bool:
        """False where the audit set it aside after a few images, which proved no harm."""
        return self.result.named or self.scores.images >= _FEWEST_TO_SHOW or self.harm[1][0] > 0

    @classmethod
    def worst_of(cls, key: str, result: Measured) -> "Condition":
        return cls(key, result, result.sweep.worst if result.sweep else 0)


def name_of(key: str, strength: str | None) -> str:
    return f"{key} at {strength}" if strength else key


def conditions_in(results: Mapping[str, Measured]) -> list[Condition]:
    return [Condition(key, result, number) for key, result in results.items() for number in range(len(result.parts))]


class Finding(Record):
    """A doubt about the audit itself. After a serious one, its figures say little about color."""

    code: str
    serious: bool
    message: str
    remedy: str

    @property
    def prevents_passing(self) -> bool:
        """Whether a run with it could show a model to break, but not to hold."""
        return self.code in ("mostly-gray", "one-class", "no-color-shift", "seen-in-training", "field-content")
