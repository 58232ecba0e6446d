"""Limits, and the one rule for what is proved within them. The verdict, the gate, the schedule and `harden` use it.

A condition passes only if its whole interval lies within the limit, and none of its classes may have collapsed. It
fails only if a whole interval lies beyond. Anything else is undecided.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple, Protocol, Self

from tintproof.conditions import SETTING_OF, Range
from tintproof.errors import InputError, some
from tintproof.options import LimitChoice, LimitOptions, read_percentage
from tintproof.stats.figures import (
    DECISIVE,
    INTERVALS,
    Accuracy,
    Condition,
    Finding,
    Interval,
    Measured,
    Scores,
    WeakClass,
    conditions_in,
)
from tintproof.stats.intervals import TAIL, images_needed

Outcome = Literal["passed", "undecided", "failed"]

DEFAULT_LIMIT = 0.05  # A few hundred images cannot resolve less.
# One class may lose this many times what all may lose together, and at least this much.
CLASS_ALLOWANCE, LEAST_CLASS_LIMIT = 4, 0.2
CLASS_TAIL = TAIL / 2  # For a class of which all images were tried. Twenty without a loss then clear it.
FEWEST_LOST = 3  # Fewer lost images say nothing of a class.

_SEVERITY: tuple[Outcome, ...] = ("passed", "undecided", "failed")
UNSCOPED = ""

LEADING_SETTINGS = ("kelvin", "stops")  # Those that owners of cameras meet most, and can look up.

# Where several settings do harm only together, these give way. A tint is a lamp's by-product, and comes last.
_LAST_TO_GIVE_WAY = "tint"


def decide(interval: Interval, limit: float, ceiling: bool = True) -> Outcome:
    """`ceiling` says whether the truth must lie below the limit, rather than above it."""
    low, high = interval
    if ceiling:
        return "passed" if high <= limit else "failed" if low > limit else "undecided"
    return "passed" if low >= limit else "failed" if high < limit else "undecided"


@dataclass(frozen=True)
class Check:
    subject: str
    measure: str
    images: int
    value: float
    ci95: Interval
    limit: float
    ceiling: bool
    weak_class: WeakClass | None = None

    @property
    def outcome(self) -> Outcome:
        return decide(self.ci95, self.limit, self.ceiling)

    @property
    def seems_beyond(self) -> bool:
        """By the estimate alone."""
        if self.weak_class and round(self.value * self.images, 6) < FEWEST_LOST:
            return False
        return self.value > self.limit if self.ceiling else self.value < self.limit

    @property
    def images_needed(self) -> int | None:
        return images_needed(self.images, self.value, self.ci95, self.limit)

    def has_images_left(self, available: int) -> bool:
        return bool(self.weak_class.unseen) if self.weak_class else self.images < available

    @property
    def badness(self) -> tuple[int, bool, float]:
        return _SEVERITY.index(self.outcome), self.seems_beyond, self.value if self.ceiling else -self.value


def outcome_of(checks: Iterable[Check]) -> Outcome:
    return max((check.outcome for check in checks), key=_SEVERITY.index, default="passed")


@dataclass(frozen=True)
class Decision:
    """True if every check passed. A serious finding fails it, and missing evidence keeps it from passing."""

    model: str
    checks: list[Check]
    findings: list[Finding]
    images: int  # In the data, of which a check may have used fewer.
    uncleared_classes: list[str]  # The data has too few images of these to prove them within their limit.

    @property
    def outcome(self) -> Outcome:
        if any(finding.serious for finding in self.findings):
            return "failed"
        outcome, lacks_evidence = outcome_of(self.checks), any(each.prevents_passing for each in self.findings)
        return "undecided" if outcome == "passed" and lacks_evidence else outcome

    def __bool__(self) -> bool:
        return self.outcome == "passed"


class Subject(Protocol):
    """An attack, or its result."""

    @property
    def name(self) -> str: ...
    @property
    def scope(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def named(self) -> bool: ...


@dataclass(frozen=True)
class Limit:
    """One option's limits, each without a scope, for a scope or kind, or for an attack by name or key."""

    option: str
    shares: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def read(cls, option: str, given: LimitChoice, ceiling: bool) -> Self:
        if isinstance(given, Mapping):
            pairs = list(given.items())
        else:
            entries = [given] if isinstance(given, int | float | str) else list(given or ())
            pairs = [(scope.strip(), share) for scope, _, share in (str(entry).rpartition("=") for entry in entries)]
        return cls(option, {scope: read_percentage(option, share, ceiling) for scope, share in pairs})

    def require_known(self, scopes: Sequence[str]) -> None:
        """A mistyped name must not quietly check nothing."""
        if unknown := [scope for scope in self.shares if scope not in (UNSCOPED, *scopes)]:
            raise InputError(
                f"{self.option} names {some(unknown)}, but this run has {some(dict.fromkeys(scopes), 12)}."
            )

    def for_attack(self, key: str, attack: Subject) -> float | None:
        """The most specific. One without a scope spares the default suite's bugs, stress tests and searches."""
        unscoped = [UNSCOPED] if attack.named or attack.scope in DECISIVE else []
        scopes = (key, attack.name, attack.scope, attack.kind, *unscoped)
        return next((self.shares[scope] for scope in scopes if scope in self.shares), None)


@dataclass(frozen=True)
class Limits(LimitOptions):
    """Given to an audit, they set its verdict's line, and it goes on until they are decided."""

    def __post_init__(self) -> None:
        _ = self.by_measure  # Checks them.

    def __bool__(self) -> bool:
        return any(limit.shares for limit in self.by_measure.values())

    @cached_property
    def by_measure(self) -> dict[str, Limit]:
        return {
            "drop": Limit.read("--max-drop", self.max_drop, ceiling=True),
            "score": Limit.read("--min-accuracy", self.min_accuracy, ceiling=False),
            "flip_rate": Limit.read("--max-flip-rate", self.max_flip_rate, ceiling=True),
        }

    def line(self, labeled: bool) -> dict[str, float]:
        """The verdict's limits, by scope: on the drop or, without labels, on the flip rate."""
        return {UNSCOPED: DEFAULT_LIMIT, **self.by_measure["drop" if labeled else "flip_rate"].shares}

    @classmethod
    def on_harm(cls, line: Mapping[str, float], labeled: bool) -> "Limits":
        shares = {scope: f"{share * 100:.10g}%" for scope, share in {UNSCOPED: DEFAULT_LIMIT, **line}.items()}
        return cls(max_drop=shares) if labeled else cls(max_flip_rate=shares)

    def shares_for(self, key: str, attack: Subject) -> dict[str, float]:
        """The limit on each measure that has one."""
        shares = {measure: limit.for_attack(key, attack) for measure, limit in self.by_measure.items()}
        return {measure: share for measure, share in shares.items() if share is not None}

    def require_applicable(self, attacks: Mapping[str, Subject], labeled: bool) -> None:
        """An audit asks before it starts."""
        names = [name for key, each in attacks.items() for name in (key, each.name, each.scope, each.kind)]
        for measure, limit in self.by_measure.items():
            limit.require_known([*names, "clean"] if measure == "score" else names)
            if limit.shares and not labeled and measure != "flip_rate":
                raise InputError(f"{limit.option} needs labeled images. Use --max-flip-rate instead.")

    def on_clean(self, clean: Accuracy) -> list[Check]:
        least = self.by_measure["score"].shares.get("clean")
        if least is None or clean.score is None or clean.ci95 is None:
            return []
        return [Check("clean", _title("score", clean), clean.images, clean.score, clean.ci95, least, ceiling=False)]

    def on_condition(self, condition: Condition) -> list[Check]:
        """A class that can be neither cleared nor suspected, for lack of images in the data, has no check."""
        on_classes = (check for check in self._on_classes(condition) if not _is_too_small(check))
        return [*self._on_all_images(condition.key, condition.result, condition.scores), *on_classes]

    def on_attack(self, key: str, result: Measured) -> list[Check]:
        """A sweep fails if its worst strength surely does, and passes if every strength surely does."""
        subject = Condition.worst_of(key, result).name
        checks, by_part = [], [self._on_all_images(key, result, part) for part in result.parts]
        for check, *parts in zip(self._on_all_images(key, result, result), *by_part, strict=True):
            (low, high), bounds = check.ci95, [bound for part in parts for bound in part.ci95]
            interval = (low, max(high, *bounds)) if check.ceiling else (min(low, *bounds), high)
            # The open strength that came furthest says best how many images a decision would take.
            furthest = max((part.images for part in parts if part.outcome != "passed"), default=check.images)
            check = replace(check, subject=subject, ci95=interval)
            checks.append(replace(check, images=furthest) if check.outcome == "undecided" else check)
        if outcome_of(checks) == "failed":
            return checks
        on_classes = [
            check
            for condition in conditions_in({key: result})
            for check in self.on_condition(condition)
            if check.weak_class and check.outcome != "passed"
        ]
        return [*checks, max(on_classes, key=lambda check: check.badness)] if on_classes else checks

    def uncleared_classes(self, results: Mapping[str, Measured], sizes: Mapping[str, int]) -> list[str]:
        """Those with too few images in the data to be proved within their limit. The most harmed come first."""
        checks = [check for each in conditions_in(results) for check in self._on_classes(each) if _is_too_small(check)]
        harmed = [check.weak_class.name for check in sorted(checks, key=lambda each: -each.value) if check.weak_class]
        limits = [limit for key, result in results.items() for limit in self._class_limits(key, result).values()]
        small = [name for name, size in sizes.items() if limits and 1 - CLASS_TAIL ** (1 / size) > min(limits)]
        return list(dict.fromkeys([*harmed, *small]))

    def _on_all_images(self, key: str, result: Measured, part: Scores) -> list[Check]:
        checks = []
        for measure, share in self.shares_for(key, result).items():
            value, interval = getattr(part, measure), getattr(part, INTERVALS[measure])
            checks.append(Check(key, _title(measure, part), part.images, value, interval, share, measure != "score"))
            if measure == "drop" and (drop := part.f1_drop):
                checks.append(Check(key, "drop in F1", part.images, drop.value, drop.ci95, share, ceiling=True))
        return checks

    def _on_classes(self, condition: Condition) -> Iterator[Check]:
        for measure, limit in self._class_limits(condition.key, condition.result).items():
            for weak in condition.scores.weak_classes:
                subject = f"{condition.name}, class {weak.name}"
                yield Check(subject, measure, weak.images, *weak.harm, limit, ceiling=True, weak_class=weak)

    def _class_limits(self, key: str, result: Measured) -> dict[str, float]:
        shares = {measure: share for measure, share in self.shares_for(key, result).items() if measure != "score"}
        return {measure: max(LEAST_CLASS_LIMIT, CLASS_ALLOWANCE * share) for measure, share in shares.items()}


def _is_too_small(check: Check) -> bool:
    weak = check.weak_class
    if weak is None or check.outcome != "undecided" or check.seems_beyond:
        return False
    return not weak.unseen or weak.images + weak.unseen < FEWEST_LOST


def _title(measure: str, scores: Accuracy) -> str:
    return "accuracy" if measure == "score" and scores.accuracy is not None else measure


class WorkingRange(NamedTuple):
    """`inside` are the conditions within the ranges, and `beyond` those whose harm ended one."""

    ranges: dict[str, Range]
    inside: list[Condition]
    beyond: list[Condition]

    @property
    def edges(self) -> list[Condition]:
        """The conditions on which the ranges of the leading settings rest."""
        alone = [(each, settings) for each in self.inside if len(settings := departures(each)) == 1]
        ends = [each for each, settings in alone for name, (at, _) in settings.items() if at in self.ranges[name]]
        return [each for each in (*ends, *self.beyond) if departures(each).keys() & set(LEADING_SETTINGS)]


def working_range(results: Mapping[str, Measured], is_harmful: Callable[[Condition], bool]) -> WorkingRange:
    """Each harmful condition is cut off, those of a single setting first, and the mild before the strong."""
    conditions = [each for each in conditions_in(results) if departures(each)]
    tested: dict[str, set[float]] = {}
    for condition in conditions:
        for setting, (strength, neutral) in departures(condition).items():
            tested.setdefault(setting, {neutral}).add(strength)

    def is_inside(condition: Condition) -> bool:
        return all(strength in tested[setting] for setting, (strength, _) in departures(condition).items())

    def mildness(condition: Condition) -> tuple[int, float]:
        distances = [abs(strength - neutral) for strength, neutral in departures(condition).values()]
        return len(distances), sum(distances)

    beyond = []
    for condition in sorted(conditions, key=mildness):
        if is_inside(condition) and is_harmful(condition):
            beyond.append(condition)
            settings = departures(condition)
            for setting in [each for each in settings if each != _LAST_TO_GIVE_WAY] or settings:
                strength, neutral = settings[setting]
                tested[setting] = {each for each in tested[setting] if (each - strength) * (strength - neutral) < 0}
    ranges = {setting: (min(strengths), max(strengths)) for setting, strengths in tested.items()}
    return WorkingRange(ranges, list(filter(is_inside, conditions)), beyond)


def departures(condition: Condition) -> dict[str, tuple[float, float]]:
    """For each setting that is not neutral, its strength and its neutral one."""
    sweep, level = condition.result.sweep, condition.level
    if not sweep or not level:
        return {}
    pairs = {SETTING_OF.get(name, name): (level.position[name], neutral) for name, neutral in sweep.neutral.items()}
    return {setting: pair for setting, pair in pairs.items() if pair[0] != pair[1]}
