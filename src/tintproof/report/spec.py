"""What an audit set out to measure. With its rows, that is all that scoring needs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tintproof.duplicates import Signatures
from tintproof.report.record import Example, FieldInfo, Finding, Histogram, Kind, Portrait, Randomness, Scope
from tintproof.tasks import Task


class Strength(NamedTuple):
    label: str
    position: dict[str, Any]


@dataclass(frozen=True)
class AttackSpec:
    """`looks` are the image counts at which the attack may stop. With only one, its sample is fixed."""

    name: str
    description: str
    kind: Kind
    scope: Scope
    settings: dict[str, Any]
    randomness: Randomness
    looks: tuple[int, ...]
    strengths: tuple[Strength, ...] = ()
    neutral: Mapping[str, float] = field(default_factory=dict)
    query_budget: int = 0


@dataclass(frozen=True)
class ScoringSpec:
    task: Task
    classes: list[str]
    attacks: Mapping[str, AttackSpec]
    expected_accuracy: float | None = None
    training_images: Signatures | None = None
    field: FieldInfo | None = None


@dataclass(frozen=True)
class Observations:
    """What a run saw of the pixels and of the model, which rows do not hold."""

    findings: list[Finding]
    gray_images: int
    examples: Mapping[str, list[Example]]
    portraits: list[Portrait]
    histograms_before: Mapping[str, Histogram]
    histograms_after: Mapping[str, Mapping[int, Histogram]]  # For each strength.
