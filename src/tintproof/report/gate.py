"""Passing or failing a run, from its intervals and never from a bare estimate."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, Self

from tintproof.errors import InputError
from tintproof.report.comparison import compare
from tintproof.report.limits import Limit, LimitChoice, Share, read_share
from tintproof.report.record import Finding, Interval, Report, Scores
from tintproof.report.run_folder import load_report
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
        within, beyond = (
            (high <= self.limit, low > self.limit) if self.ceiling else (low >= self.limit, high < self.limit)
        )
        return "passed" if within else "failed" if beyond else "undecided"

    @property
    def images_needed(self) -> int | None:
        """About how many images would decide, if the estimate held. None if it sits on the limit."""
        distance = abs(self.limit - self.value)
        if distance < 1e-4:
            return None
        reach = abs(self.ci95[self.limit > self.value] - self.value)
        # An interval shrinks with the root of the count, or with the count itself while nothing has gone wrong.
        needed = self.images * (reach / distance) ** (1 if self.value in (0, 1) else 2)
        step = 10 ** max(1, len(str(int(needed))) - 2)
        return int(math.ceil(needed * 1.1 / step) * step)

    @property
    def badness(self) -> tuple[int, float]:
        return _SEVERITY.index(self.outcome), self.value if self.ceiling else -self.value


@dataclass(frozen=True)
class Decision:
    """True if every check passed. A serious finding fails the gate, since the run's figures then mean little."""

    model: str
    checks: list[Check]
    findings: list[Finding]

    @property
    def outcome(self) -> Outcome:
        if any(finding.serious for finding in self.findings):
            return "failed"
        return max((check.outcome for check in self.checks), key=_SEVERITY.index)

    def __bool__(self) -> bool:
        return self.outcome == "passed"


@dataclass(frozen=True)
class Gate:
    max_drop: Limit
    min_accuracy: Limit
    max_flip_rate: Limit
    baseline: PathLike | None
    max_regression: float

    @classmethod
    def read(
        cls,
        max_drop: LimitChoice,
        min_accuracy: LimitChoice,
        max_flip_rate: LimitChoice,
        baseline: PathLike | None,
        max_regression: Share | None,
    ) -> Self:
        if max_regression is not None and baseline is None:
            raise InputError("--max-regression needs a run to regress from. Pass --baseline RUN.")
        if baseline is not None:
            load_report(baseline)
        return cls(
            Limit.read("--max-drop", max_drop, ceiling=True),
            Limit.read("--min-accuracy", min_accuracy, ceiling=False),
            Limit.read("--max-flip-rate", max_flip_rate, ceiling=True),
            baseline,
            DEFAULT_REGRESSION if max_regression is None else read_share("--max-regression", max_regression, True),
        )

    def __bool__(self) -> bool:
        return self.baseline is not None or any(
            each.shares for each in (self.max_drop, self.min_accuracy, self.max_flip_rate)
        )

    def require_applicable(self, attacks: Iterable[tuple[str, str, str]], labeled: bool) -> None:
        """`attacks` are (key, name, kind). An audit asks before it starts."""
        scopes = [scope for attack in attacks for scope in attack]
        for limit in (self.max_drop, self.min_accuracy, self.max_flip_rate):
            limit.require_known([*scopes, "clean"] if limit is self.min_accuracy else scopes)
            if limit.shares and not labeled and limit is not self.max_flip_rate:
                raise InputError(f"{limit.option} needs labeled images. Use --max-flip-rate instead.")

    def decide(self, run: PathLike | Report) -> Decision:
        if not self:
            raise InputError("The gate has no limit. Pass --max-drop, --min-accuracy, --max-flip-rate or --baseline.")
        report = run if isinstance(run, Report) else load_report(run)
        self.require_applicable(((key, each.name, each.kind) for key, each in report.attacks.items()), report.labeled)
        checks = [*self._against_limits(report), *self._against_baseline(run)]
        return Decision(report.provenance.model.name, checks, report.findings)

    def _against_limits(self, report: Report) -> Iterator[Check]:
        clean = report.clean
        if "clean" in self.min_accuracy.shares and clean.accuracy is not None and clean.ci95:
            yield Check(
                "clean", "accuracy", clean.images, clean.accuracy, clean.ci95, self.min_accuracy.shares["clean"], False
            )
        measures = (
            (self.max_drop, "drop", "drop_ci95", True),
            (self.min_accuracy, "accuracy", "ci95", False),
            (self.max_flip_rate, "flip_rate", "flip_rate_ci95", True),
        )
        for key, result in report.attacks.items():
            parts: dict[str, Scores] = {key: result}
            if result.sweep:
                parts = {f"{key} at {level.label}": level for level in result.sweep.levels}
            for limit, measure, interval, ceiling in measures:
                if (share := limit.for_attack(key, result.name, result.kind)) is not None:
                    yield _worst(
                        Check(
                            subject,
                            measure,
                            part.images,
                            getattr(part, measure),
                            getattr(part, interval),
                            share,
                            ceiling,
                        )
                        for subject, part in parts.items()
                    )

    def _against_baseline(self, run: PathLike | Report) -> Iterator[Check]:
        if self.baseline is None:
            return
        if isinstance(run, Report):
            raise InputError("A baseline is compared row by row. Pass the run's folder, not its Report.")
        comparison = compare(self.baseline, run)
        if missing := [key for key in comparison.unpaired if key in load_report(self.baseline).attacks]:
            raise InputError(f"The baseline has {', '.join(missing)}, and {run} does not. Audit with the same attacks.")
        measure, ceiling = f"change in {comparison.measure}", comparison.measure == "flip_rate"
        limit = self.max_regression if ceiling else -self.max_regression
        for key, overall in (({"clean": comparison.clean} if comparison.clean else {}) | comparison.attacks).items():
            parts = {f"{key} at {label}": level for label, level in comparison.levels.get(key, {}).items()}
            yield _worst(
                Check(subject, measure, part.images, part.change, part.ci95, limit, ceiling)
                for subject, part in (parts or {key: overall}).items()
            )


def gate(
    run: PathLike | Report,
    *,
    max_drop: LimitChoice = None,
    min_accuracy: LimitChoice = None,
    max_flip_rate: LimitChoice = None,
    baseline: PathLike | None = None,
    max_regression: Share | None = None,
) -> Decision:
    """Hold a finished run to limits. The result is true only if every interval is wholly within its limit.

    Each limit is one share for all attacks, such as `0.05` or `"5%"`, or a mapping from an attack's key, name or
    kind to its share. With `baseline`, nothing may be worse than in that run by more than `max_regression`.
    """
    return Gate.read(max_drop, min_accuracy, max_flip_rate, baseline, max_regression).decide(run)


def _worst(checks: Iterable[Check]) -> Check:
    return max(checks, key=lambda check: check.badness)
