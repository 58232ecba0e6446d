"""Reports and comparisons for the terminal."""

from collections.abc import Iterable

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from tintproof.report import gate_summary
from tintproof.report.changes import Change, Comparison, verdict_on_change
from tintproof.report.figures import points
from tintproof.report.gate import Decision
from tintproof.report.record import AttackResult, Finding, Interval, Report
from tintproof.report.verdict import Verdict, grouped, verdict_on
from tintproof.runtime.text import plain

_TONE_STYLES = {"good": "bold green", "unclear": "bold yellow", "bad": "bold red"}
_MOST_CLASSES = 10


def report_view(report: Report) -> RenderableType:
    headers = ["Accuracy %", "Drop, points", "Flipped %"] if report.labeled else ["Flipped %"]
    table = _table("Attack", *headers)
    if report.labeled:
        table.add_row("clean", _cell(report.clean.accuracy, report.clean.ci95), "", "", f"{report.images:,}")
    for group in grouped(report).values():
        table.add_section()
        for key, result in group.items():
            labeled = [_cell(result.accuracy, result.ci95), _cell(result.drop, result.drop_ci95)]
            flipped = _cell(result.flip_rate, result.flip_rate_ci95)
            table.add_row(_attack_name(key, result), *labeled * report.labeled, flipped, f"{result.images:,}")
    spreads = [plain(line, "dim") for key, result in report.attacks.items() if (line := _spread(key, result))]
    doubts = _findings(finding for finding in report.findings if not finding.serious)
    return Group(table, *spreads, *doubts, "", _verdict(verdict_on(report)))


def gate_view(decision: Decision) -> RenderableType:
    table = Table(*gate_summary.HEADERS, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    styles = {"passed": "green", "undecided": "yellow", "failed": "red"}
    for check in decision.checks:
        *figures, outcome = gate_summary.cells(check)
        table.add_row(*map(plain, figures), plain(outcome, styles[outcome]))
    headline = plain(gate_summary.headline(decision), f"bold {styles[decision.outcome]}")
    return Group(table, *_findings(decision.findings), headline)


def comparison_view(comparison: Comparison) -> RenderableType:
    clean = {"clean": comparison.clean} if comparison.clean else {}
    tables = [
        _changes("Accuracy %" if comparison.clean else "Flipped %", [*clean.items(), *comparison.attacks.items()])
    ]
    classes, cut = list(comparison.costliest_classes.items()), ""
    if len(classes) > _MOST_CLASSES:
        classes, cut = [(name, each) for name, each in classes[:_MOST_CLASSES] if each.change < 0], ", largest losses"
    if classes:
        tables.append(_changes(f"Clean accuracy % by class{cut}", classes))
    return Group(*tables, _verdict(verdict_on_change(comparison)))


def _attack_name(key: str, result: AttackResult) -> Text:
    return plain(key) + (Text("\n") + plain(f" {result.sweep.worst_level.label}", "dim") if result.sweep else "")


def _findings(findings: Iterable[Finding]) -> list[Text]:
    return [plain(f"{finding.message} {finding.remedy}", "yellow") for finding in findings]


def _changes(title: str, changes: list[tuple[str, Change]]) -> Table:
    table = _table(title, "Before", "After", "Change, points")
    for name, row in changes:
        change = _cell(row.change, row.ci95, signed=True)
        table.add_row(plain(name), points(row.before), points(row.after), change, f"{row.images:,}")
    return table


def _table(first: str, *headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(first, overflow="fold")
    for header in (*headers, "Images"):
        table.add_column(header, justify="right", overflow="fold")
    return table


def _cell(value: float | None, interval: Interval | None, signed: bool = False) -> Text:
    if value is None or interval is None:
        return Text()
    low, high = (points(bound, signed) for bound in interval)
    return Text.assemble(points(value, signed), (f" [{low}, {high}]", "dim"))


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


def _verdict(verdict: Verdict) -> RenderableType:
    details = Table.grid(padding=(0, 1))
    for detail in verdict.details:
        details.add_row("-", plain(detail))
    return Group(plain(verdict.headline, _TONE_STYLES[verdict.tone]), details, plain(verdict.next_step))
