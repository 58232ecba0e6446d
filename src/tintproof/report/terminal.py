"""Reports, comparisons and the gate for a terminal of 80 columns."""

from collections.abc import Iterable

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from tintproof.report import gate_summary
from tintproof.report.changes import Change, Comparison, summary_of_change
from tintproof.report.figures import capitalized, points
from tintproof.report.gate import Decision
from tintproof.report.record import AttackResult, Finding, Interval, Report, Verdict
from tintproof.report.tolerance import tone_of_attack
from tintproof.report.verdict import by_scope
from tintproof.runtime.text import Unwrapped, plain

_COLORS = {"good": "green", "unclear": "yellow", "bad": "red"}
_MOST_CLASSES = 10


def report_view(report: Report) -> RenderableType:
    """The verdict and the next step come first, and the evidence after them."""
    table = _table("Attack", *([f"{_short(report.score_name)} %", "Drop, points"] if report.labeled else ["Flipped %"]))
    if report.labeled:
        table.add_row("clean", _cell(report.clean.score, report.clean.ci95), "", f"{report.images:,}")
    for scope, group in by_scope(report).items():
        table.add_row(Text(scope.capitalize(), "bold"))
        for key, result in group.items():
            level = [_cell(result.score, result.ci95)] if report.labeled else []
            harm = _cell(*result.harm, style=_COLORS[tone_of_attack(result)] if scope in ("field", "camera") else "")
            table.add_row(_attack_name(key, result), *level, harm, f"{result.images:,}")
    spreads = [plain(line, "dim") for key, result in report.attacks.items() if (line := _spread(key, result))]
    doubts = _findings(finding for finding in report.findings if not finding.serious)
    return Group(_lead(report.verdict), "", _bullets(report.verdict.details), *doubts, "", table, "", *spreads)


def gate_view(decision: Decision) -> RenderableType:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for header in gate_summary.HEADERS:
        table.add_column(header, overflow="fold")
    styles = {"passed": "green", "undecided": "yellow", "failed": "red"}
    for check in decision.checks:
        *figures, outcome = gate_summary.cells(check)
        table.add_row(*map(plain, figures), plain(outcome, styles[outcome]))
    headline = plain(gate_summary.headline(decision), f"bold {styles[decision.outcome]}")
    return Group("", table, "", *_findings(decision.findings), headline)


def comparison_view(comparison: Comparison) -> RenderableType:
    summary = summary_of_change(comparison)
    clean = {"clean": comparison.clean} if comparison.clean else {}
    attacks = {
        f"{key}, at its worst" if key in comparison.levels else key: each for key, each in comparison.attacks.items()
    }
    tables = [
        _changes(
            f"{_short(comparison.score_name)} %" if comparison.clean else "Flipped %",
            [*clean.items(), *attacks.items()],
        )
    ]
    if worse := comparison.conditions_that("bad"):
        tables.append(_changes("Got worse", list(worse.items())))
    classes, cut = list(comparison.costliest_classes.items()), ""
    if len(classes) > _MOST_CLASSES:
        classes, cut = [(name, each) for name, each in classes[:_MOST_CLASSES] if each.change < 0], ", largest losses"
    if classes:
        tables.append(_changes(f"Clean {comparison.score_name} % by class{cut}", classes))
    spaced = [part for table in tables for part in ("", table)]
    return Group(plain(summary.headline, f"bold {_COLORS[summary.tone]}"), _bullets(summary.details), *spaced, "")


def _short(score_name: str) -> str:
    return capitalized(score_name.split()[-1])


def _lead(verdict: Verdict) -> RenderableType:
    command = [Unwrapped(f"  {verdict.command}")] if verdict.command else []
    return Group(plain(verdict.headline, f"bold {_COLORS[verdict.tone]}"), plain(verdict.advice), *command)


def _attack_name(key: str, result: AttackResult) -> Text:
    return plain(f" {key}") + plain(f" {result.sweep.worst_level.label}" if result.sweep else "", "dim")


def _findings(findings: Iterable[Finding]) -> list[Text]:
    return [plain(f"{finding.message} {finding.remedy}", "yellow") for finding in findings]


def _changes(title: str, changes: list[tuple[str, Change]]) -> Table:
    table = _table(title, "Before", "After", "Change, points")
    for name, row in changes:
        change = _cell(row.change, row.ci95, signed=True)
        table.add_row(plain(name), points(row.before), points(row.after), change, f"{row.images:,}")
    return table


def _table(first: str, *headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    table.add_column(first, overflow="fold")
    for header in (*headers, "Images"):
        table.add_column(header, justify="right", no_wrap=True)
    return table


def _cell(value: float | None, interval: Interval | None, signed: bool = False, style: str = "") -> Text:
    if value is None or interval is None:
        return Text()
    low, high = (points(bound, signed) for bound in interval)
    return Text.assemble((points(value, signed), style), (f" [{low}, {high}]", "dim"))


def _spread(key: str, result: AttackResult) -> str | None:
    if (spread := result.spread) is None:
        return None
    line = (
        f"{key}, {len(result.trial_flip_rates)} trials of {spread.images_per_trial:,.0f} images: "
        f"mean {points(spread.mean)}, deviation {points(spread.deviation)}, "
        f"range {points(spread.minimum)} to {points(spread.maximum)}."
    )
    if spread.between_matrices is None or spread.sampling_noise is None:
        return line
    return f"{line} Between matrices {points(spread.between_matrices)}, sampling noise {points(spread.sampling_noise)}."


def _bullets(lines: list[str]) -> RenderableType:
    grid = Table.grid(padding=(0, 1))
    for line in lines:
        grid.add_row("-", plain(line))
    return grid
