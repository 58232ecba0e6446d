"""Passing or failing a run, from its intervals and never from a bare estimate."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from tintproof.errors import InputError
from tintproof.report.changes import Change
from tintproof.report.comparison import compare
from tintproof.report.limits import Limit, LimitChoice, Share, read_share
from tintproof.report.record import INTERVALS, Accuracy, Finding, Interval, Measured, Scores
from tintproof.report.result import Report
from tintproof.report.run_folder import load_report, require_own_rows
from tintproof.report.statistics import images_needed
from tintproof.report.tolerance import class_limit, tone_of_class
from tintproof.runtime.files import PathLike

Outcome = Literal["passed", "undecided", "failed"]

DEFAULT_REGRESSION = 0.02
_SEVERITY: tuple[Outcome, ...] = ("passed", "undecided", "failed")


@dataclass(frozen=True)
class Check:
    subject: str
    measure: str
    images: int
    value: float
    ci95: Interval
    limit: float
    ceiling: bool  # Whether the value must stay below the limit, rather than above it.

    @property
    def outcome(self) -> Outcome:
        low, high = self.ci95
        if self.ceiling:
            return "passed" if high <= self.limit else "failed" if low > self.limit else "undecided"
        return "passed" if low >= self.limit else "failed" if high < self.limit else "undecided"

    @property
    def images_needed(self) -> int | None:
        return images_needed(self.images, self.value, self.ci95, self.limit)

    @property
    def badness(self) -> tuple[int, float]:
        return _SEVERITY.index(self.outcome), self.value if self.ceiling else -self.value


@dataclass(frozen=True)
class Decision:
    """True if every check passed. A serious finding fails the gate, and missing evidence keeps it from passing."""

    model: str
    checks: list[Check]
    findings: list[Finding]
    images: int  # In the data, of which a check may have used fewer.

    @property
    def outcome(self) -> Outcome:
        if any(finding.serious for finding in self.findings):
            return "failed"
        outcomes = [check.outcome for check in self.checks]
        if any(finding.prevents_passing for finding in self.findings):
            outcomes.append("undecided")
        return max(outcomes, key=_SEVERITY.index)

    def __bool__(self) -> bool:
        return self.outcome == "passed"


@dataclass(frozen=True)
class Limits:
    """What a run is held to. Given to an audit, they make it go on until they can be decided.

    Each is one share for all attacks, such as `0.05` or `"5%"`, or a mapping to shares from an attack's key or name,
    or from `field`, `camera`, `pipeline`, `plausible` (both), `extreme` or `search`.
    """

    max_drop: LimitChoice = None
    min_accuracy: LimitChoice = None
    max_flip_rate: LimitChoice = None

    def __post_init__(self) -> None:
        self.by_measure()

    def __bool__(self) -> bool:
        return any(limit.shares for limit in self.by_measure().values())

    def by_measure(self) -> dict[str, Limit]:
        return {
            "drop": Limit.read("--max-drop", self.max_drop, ceiling=True),
            "score": Limit.read("--min-accuracy", self.min_accuracy, ceiling=False),
            "flip_rate": Limit.read("--max-flip-rate", self.max_flip_rate, ceiling=True),
        }

    def apply_to(self, *names: str) -> bool:
        return any(limit.for_attack(*names) is not None for limit in self.by_measure().values())

    def require_applicable(self, attacks: Iterable[tuple[str, ...]], labeled: bool) -> None:
        """`attacks` are all that each can be called. An audit asks before it starts."""
        names = [name for attack in attacks for name in attack]
        for measure, limit in self.by_measure().items():
            limit.require_known([*names, "clean"] if measure == "score" else names)
            if limit.shares and not labeled and measure != "flip_rate":
                raise InputError(f"{limit.option} needs labeled images. Use --max-flip-rate instead.")

    def on_part(self, key: str, result: Measured, part: Scores) -> Iterator[Check]:
        """The checks on one of an attack's strengths, or on its summary."""
        for measure, limit in self.by_measure().items():
            if (share := limit.for_attack(key, result.name, result.scope, result.kind)) is not None:
                value, interval = getattr(part, measure), getattr(part, INTERVALS[measure])
                yield Check(key, _title(measure, part), part.images, value, interval, share, ceiling=measure != "score")

    def on_attack(self, key: str, result: Measured) -> Iterator[Check]:
        """A sweep fails if its worst strength surely does, and passes if every strength surely does."""
        subject = f"{key} at {result.sweep.worst_level.label}" if result.sweep else key
        by_part = [list(self.on_part(key, result, part)) for part in result.parts]
        for check, *parts in zip(self.on_part(key, result, result), *by_part, strict=True):
            (low, high), bounds = check.ci95, [bound for part in parts for bound in part.ci95]
            interval = (low, max(high, *bounds)) if check.ceiling else (min(low, *bounds), high)
            fewest = min((part.images for part in parts if part.outcome != "passed"), default=check.images)
            check = replace(check, subject=subject, ci95=interval)
            yield replace(check, images=fewest) if check.outcome == "undecided" else check
            if check.outcome != "failed":
                yield from _on_weakest_class(key, result, check)


def gate(
    run: PathLike | Report,
    *,
    max_drop: LimitChoice = None,
    min_accuracy: LimitChoice = None,
    max_flip_rate: LimitChoice = None,
    baseline: PathLike | None = None,
    max_regression: Share | None = None,
) -> Decision:
    """Hold a finished run to `Limits`. The result is true only if every interval is wholly within its limit.

    With `baseline`, nothing may be worse than in that run by more than `max_regression`.
    """
    limits, regression = Limits(max_drop, min_accuracy, max_flip_rate), allowed_regression(baseline, max_regression)
    if not limits and baseline is None:
        raise InputError("The gate has no limit. Pass --max-drop, --min-accuracy, --max-flip-rate or --baseline.")
    report = run if isinstance(run, Report) else load_report(run)
    if not isinstance(run, Report):
        require_own_rows(run, report)
    names = ((key, each.name, each.scope, each.kind) for key, each in report.attacks.items())
    limits.require_applicable(names, report.labeled)

    checks = list(_on_clean(report, limits))
    checks += [check for key, result in report.attacks.items() for check in limits.on_attack(key, result)]
    if baseline is not None:
        checks += _against_baseline(run, baseline, regression)
    available = report.provenance.data.available or report.images
    return Decision(report.provenance.model.name, checks, [*report.findings, *_missing_shifts(report)], available)


def allowed_regression(baseline: PathLike | None, given: Share | None) -> float:
    if baseline is not None:
        load_report(baseline)
    elif given is not None:
        raise InputError("--max-regression needs a run to regress from. Pass --baseline RUN.")
    return DEFAULT_REGRESSION if given is None else read_share("--max-regression", given, ceiling=True)


def _title(measure: str, scores: Accuracy) -> str:
    return "accuracy" if measure == "score" and scores.accuracy is not None else measure


def _on_clean(report: Report, limits: Limits) -> Iterator[Check]:
    clean, least = report.clean, limits.by_measure()["score"].shares.get("clean")
    if least is not None and clean.score is not None and clean.ci95:
        yield Check("clean", _title("score", clean), clean.images, clean.score, clean.ci95, least, ceiling=False)


def _on_weakest_class(key: str, result: Measured, overall: Check) -> Iterator[Check]:
    weak = result.weakest_class
    if weak and overall.ceiling and tone_of_class(weak, overall.limit) != "good":
        subject = f"{key}{f' at {weak.strength}' if weak.strength else ''}, class {weak.name}"
        yield Check(subject, overall.measure, weak.images, *weak.harm, class_limit(overall.limit), ceiling=True)


def _missing_shifts(report: Report) -> Iterator[Finding]:
    if all(result.scope == "control" for result in report.attacks.values()):
        message, remedy = "This run has no color shift in it.", "Audit with --suite camera."
        yield Finding(code="no-color-shift", serious=False, message=message, remedy=remedy)


def _against_baseline(run: PathLike | Report, baseline: PathLike, allowed: float) -> Iterator[Check]:
    if isinstance(run, Report):
        raise InputError("A baseline is compared row by row. Pass the run's folder, not its Report.")
    comparison = compare(baseline, run)
    if missing := [key for key in comparison.unpaired if key in load_report(baseline).attacks]:
        raise InputError(f"The baseline has {', '.join(missing)}, and {run} does not. Audit with the same attacks.")
    measure, ceiling = f"change in {comparison.measure}", comparison.measure == "flip_rate"

    def check(subject: str, change: Change) -> Check:
        # To fail, it must stand out among all of the strengths that were looked at.
        interval = (change.joint_ci95[0], change.ci95[1]) if ceiling else (change.ci95[0], change.joint_ci95[1])
        return Check(
            subject, measure, change.images, change.change, interval, allowed if ceiling else -allowed, ceiling
        )

    if comparison.clean:
        yield check("clean", comparison.clean)
    for key in comparison.attacks:
        checks = [check(subject, change) for subject, change in comparison.conditions_of(key).items()]
        yield max(checks, key=lambda each: each.badness)
