"""Reports, comparisons and the gate for a terminal of 80 columns."""

import textwrap
from collections.abc import Iterable, Iterator

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from tintproof.report.changes import Change, Comparison, summary_of_change
from tintproof.report.figures import capitalized, percent, points, span
from tintproof.report.portraits import along_sweeps
from tintproof.report.record import AttackResult, Figures, Finding, Interval, Step, Verdict
from tintproof.report.tolerance import tone_of_attack
from tintproof.report.verdict import by_scope
from tintproof.runtime.text import Unwrapped, plain

_COLORS = {"good": "green", "unclear": "yellow", "bad": "red"}
_MOST_CLASSES, _MOST_IN_BRIEF, _LONGEST_LINE = 10, 16, 360
_DECISIVE = ("field", "camera")


def report_view(report: Figures, verdict: Verdict) -> RenderableType:
    """The verdict and the next step come first, and the evidence after them."""
    doubts = finding_lines(finding for finding in report.findings if not finding.serious)
    lead = Group(_lead(verdict), "", _bullets(verdict.details), *doubts, "")
    if report.portraits:
        return Group(lead, *_portraits(report))
    table = _table("Attack", *([f"{_short(report.score_name)} %", "Drop, points"] if report.labeled else ["Flipped %"]))
    if report.labeled:
        table.add_row("clean", _cell(report.clean.score, report.clean.ci95), "", f"{report.images:,}")
    for scope, group in by_scope(report).items():
        table.add_row(Text(scope.capitalize(), "bold"))
        for key, result in group.items():
            level = [_cell(result.score, result.ci95)] if report.labeled else []
            harm = _cell(*result.harm, style=_COLORS[tone_of_attack(result)] if scope in _DECISIVE else "")
            table.add_row(_attack_name(key, result), *level, harm, f"{result.images:,}")
    spreads = [plain(line, "dim") for key, result in report.attacks.items() if (line := _spread(key, result))]
    return Group(lead, table, "", *spreads)


def brief_text(report: Figures, verdict: Verdict) -> str:
    """A report in a few lines of plain text."""
    lines = [f"{report.images:,} images; {report.provenance.model.name}", verdict.headline, verdict.next_step]
    lines = [textwrap.shorten(line, _LONGEST_LINE) for line in lines]
    if report.clean.score is not None and report.clean.ci95:
        lines.append(f"clean: {report.score_name} {percent(report.clean.score)} ({span(report.clean.ci95)})")
    worst_first = sorted(report.attacks.items(), key=lambda item: (item[1].scope not in _DECISIVE, -item[1].harm[0]))
    for key, result in worst_first[:_MOST_IN_BRIEF]:
        harm, interval = result.harm
        lines.append(f"{key:.40}: {'drop' if report.labeled else 'flips'} {points(harm)} ({span(interval)})")
    if len(worst_first) > _MOST_IN_BRIEF:
        lines.append(f"and {len(worst_first) - _MOST_IN_BRIEF} more in .table")
    return "\n".join(plain(line).plain for line in lines)


def _portraits(report: Figures) -> Iterator[RenderableType]:
    for portrait in report.portraits:
        grid = Table.grid(padding=(0, 1))
        for key, steps in along_sweeps(report, portrait).items():
            if report.attacks[key].scope in _DECISIVE or len(report.attacks) <= _MOST_CLASSES:
                grid.add_row(plain(f" {key}"), Text(", ").join(map(_step, steps)))
        yield Group(plain(portrait.image_id, "bold"), grid, "")


def _step(step: Step) -> Text:
    answer = f"{step.prediction} " if step.changed else ""
    strength = plain(f"{step.strength}: " if step.strength else "", "dim")
    return strength + plain(f"{answer}{step.confidence:.0%}", "red" if step.changed else "")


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


def finding_lines(findings: Iterable[Finding]) -> list[Text]:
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
        f"mean {'' if result.trials else 'flip rate '}{points(spread.mean)}, deviation {points(spread.deviation)}, "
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
