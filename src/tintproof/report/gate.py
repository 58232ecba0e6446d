"""The gate: holding a finished run to limits, and the decision in words for a terminal or a CI page."""

import re
from collections.abc import Iterator
from dataclasses import replace

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table

from tintproof.conditions import ConditionsChoice, read_conditions
from tintproof.errors import InputError
from tintproof.options import LimitChoice, Percentage, read_percentage
from tintproof.report.comparison import compare
from tintproof.report.store import Report, load_report, require_own_rows
from tintproof.report.terminal import finding_lines
from tintproof.report.verdict import judged, uncleared_in_words
from tintproof.report.wording import count, points, span
from tintproof.runtime.files import PathLike, public_name
from tintproof.runtime.text import plain
from tintproof.stats.figures import MEAN
from tintproof.stats.limits import Check, Decision, Limits
from tintproof.stats.scores import Change

_DEFAULT_REGRESSION = 0.02

_HEADERS = ("Attack", "Measure", "Value", "95% interval", "Limit", "Images", "Result")


def gate(
    run: PathLike | Report,
    *,
    max_drop: LimitChoice = None,
    min_accuracy: LimitChoice = None,
    max_flip_rate: LimitChoice = None,
    baseline: PathLike | None = None,
    max_regression: Percentage | None = None,
    conditions: ConditionsChoice | None = None,
) -> Decision:
    """Hold a finished run to `Limits`. The result is true only if every interval is wholly within its limit.

    With `baseline`, nothing may be worse than in that run by more than `max_regression`. With `conditions`, a
    run that was audited under narrower ones is refused.
    """
    limits, regression = Limits(max_drop, min_accuracy, max_flip_rate), allowed_regression(baseline, max_regression)
    if not limits and baseline is None:
        raise InputError("The gate has no limit. Pass --max-drop, --min-accuracy, --max-flip-rate or --baseline.")
    report = run if isinstance(run, Report) else load_report(run)
    if not isinstance(run, Report):
        require_own_rows(run, report)
    limits.require_applicable(report.attacks, report.labeled)
    if conditions is not None:
        _require_covered(report, conditions)
    decision = judged(report, limits, report.attacks)
    against_baseline = [] if baseline is None else _against_baseline(run, baseline, regression)
    return replace(decision, checks=[*decision.checks, *against_baseline])


def allowed_regression(baseline: PathLike | None, given: Percentage | None) -> float:
    if baseline is not None:
        load_report(baseline)
    elif given is not None:
        raise InputError("--max-regression needs a run to regress from. Pass --baseline RUN.")
    return _DEFAULT_REGRESSION if given is None else read_percentage("--max-regression", given, ceiling=True)


def _require_covered(report: Report, given: ConditionsChoice) -> None:
    wanted, tested = read_conditions(given), report.provenance.settings.conditions
    if tested is None or not tested.covers(wanted):
        was = f"under --conditions {tested}, which do not cover these" if tested else "with attacks of its own"
        raise InputError(f"This run was audited {was}. Audit again with --conditions {wanted}.")


def _against_baseline(run: PathLike | Report, baseline: PathLike, allowed: float) -> Iterator[Check]:
    if isinstance(run, Report):
        raise InputError("A baseline is compared row by row. Pass the run's folder, not its Report.")
    comparison, earlier = compare(baseline, run), load_report(baseline)
    if missing := [key for key in comparison.unpaired if key in earlier.attacks]:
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
        if _stopped_early(earlier, key):  # No run could prove that it keeps up with so few images.
            checks = [each for each in checks if each.outcome != "undecided"]
        if checks:
            yield max(checks, key=lambda each: each.badness)


def _stopped_early(report: Report, key: str) -> bool:
    result = report.attacks[key]
    whole = min(report.images, result.settings.get("images", report.images))
    return not result.named and key != MEAN and any(part.images < whole for part in result.parts)


def headline(decision: Decision) -> str:
    if decision.outcome == "passed":
        return "The gate passed."
    if decision.outcome == "failed":
        failed = sum(check.outcome == "failed" for check in decision.checks)
        why = f"{failed} of {count(len(decision.checks), 'check')}" if failed else "because the run is not valid"
        return f"The gate failed {why}."
    if gaps := [finding for finding in decision.findings if finding.prevents_passing]:
        return f"The gate cannot pass without evidence. {gaps[0].remedy}"
    undecided = [check for check in decision.checks if check.outcome == "undecided"]
    if any(check.subject.startswith("field") for check in undecided):
        return "The gate cannot decide on the field. More field photos, or labels for them, narrow its interval."
    # An audit leaves the other checks open once one has used all of its images and still cannot pass.
    exhausted = [check for check in undecided if not check.has_images_left(decision.images)]
    if not exhausted:
        return (
            "The gate cannot decide, and the run used only part of the data. Give audit these same limits and it goes "
            "on until they are decided. An attack named with --attack takes more as in 'exposure:images=5000'."
        )
    if weak := max(exhausted, key=lambda check: check.badness).weak_class:
        return f"The gate cannot decide: the class {weak.name} may have collapsed. More images of it would tell."
    if None in (needs := [check.images_needed for check in exhausted]):
        return "The gate cannot decide: a result sits on its limit, so more images may not help."
    needed = max(filter(None, needs))
    return f"The gate cannot decide. About {needed:,} images would, and the data has {decision.images:,}."


def _cells(check: Check) -> tuple[str, ...]:
    limit = f"{'<=' if check.ceiling else '>='} {points(check.limit)}"
    measure = check.measure.replace("_", " ")
    return check.subject, measure, points(check.value), span(check.ci95), limit, f"{check.images:,}", check.outcome


def gate_view(decision: Decision, brief: bool = False) -> RenderableType:
    """`brief` is for after a report, which has said the rest. It shows only the worst check that did not pass."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for header in _HEADERS:
        table.add_column(header, overflow="fold")
    styles = {"passed": "green", "undecided": "yellow", "failed": "red"}
    worst = [
        check for check in sorted(decision.checks, key=lambda each: each.badness)[-1:] if check.outcome != "passed"
    ]
    for check in worst if brief else decision.checks:
        *figures, outcome = _cells(check)
        table.add_row(*map(plain, figures), plain(outcome, styles[outcome]))
    lead = plain(headline(decision), f"bold {styles[decision.outcome]}")
    if brief:
        return Group(table, lead) if worst else lead
    return Group("", table, "", *finding_lines(decision.findings), *map(plain, uncleared_in_words(decision)), lead)


def markdown(decision: Decision) -> str:
    table = [_HEADERS, ["---"] * len(_HEADERS), *(map(_escaped, _cells(check)) for check in decision.checks)]
    findings = [f"- **{_escaped(finding.message)}** {_escaped(finding.remedy)}" for finding in decision.findings]
    blocks = [
        f"### tintproof: {_escaped(public_name(decision.model))}",
        f"**{_escaped(headline(decision))}** Figures are in percent or points.",
        "\n".join(findings),
        *map(_escaped, uncleared_in_words(decision)),
        "\n".join(f"| {' | '.join(row)} |" for row in table),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~@#])", r"\\\1", " ".join(text.split()))
