"""Reports and comparisons for a terminal of 80 columns."""

import textwrap
from collections.abc import Iterable, Iterator
from typing import get_args

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from tintproof.report.schema import Changes, Figures, ShiftedView, Verdict
from tintproof.report.summary import summary_of_change
from tintproof.report.verdict import along_sweeps, rating_of
from tintproof.report.wording import capitalized, percent, points, span
from tintproof.runtime.text import Unwrapped, plain
from tintproof.stats.figures import DECISIVE, Condition, Finding, Interval, Scope
from tintproof.stats.scores import Change

_COLORS = {"good": "green", "unclear": "yellow", "bad": "red"}
_MOST_CLASSES, _MOST_IN_BRIEF, _LONGEST_LINE = 10, 16, 360


def report_view(report: Figures, verdict: Verdict, everything: bool = False) -> RenderableType:
    """The verdict and the next step, on one screen. The table has the attacks that were named, or `everything`."""
    doubts = finding_lines(finding for finding in report.findings if not finding.serious)
    command = [Unwrapped(f"  {verdict.command}")] if verdict.command else []
    if verdict.transform:
        command.append(Unwrapped(f"Or, if you retrain, add {verdict.transform} to your transforms."))
    if verdict.alternative:
        command += [Unwrapped("Or fix the model, for other light too:"), Unwrapped(f"  {verdict.alternative}")]
    headline = plain(verdict.headline, f"bold {_COLORS[verdict.rating]}")
    lead = Group(headline, _bullets(verdict.details), *doubts, plain(verdict.advice, "bold"), *command, "")
    if report.portraits:
        return Group(lead, *_single_images(report))
    if keys := [key for key, result in report.within(*get_args(Scope)).items() if everything or result.named]:
        return Group(lead, _attacks(report, keys), "", *filter(None, (_spread(report, key) for key in keys)))
    return Group(lead, _bullets(verdict.asides, "dim")) if verdict.asides else lead


def _attacks(report: Figures, keys: list[str]) -> Table:
    """Each row adds up by itself: an attack that used fewer images has its own clean score."""
    table = _table("Attack", *(["Clean %", "Shifted %", "Drop, points"] if report.labeled else ["Flipped %"]))
    if report.clean.score is not None:
        table.add_row(f"clean {report.score_name}", points(report.clean.score), "", "", f"{report.images:,}")
    for key in keys:
        worst = Condition.worst_of(key, report.attacks[key])
        scores, rating = worst.scores, rating_of(report, key)
        name = plain(key) + plain(f" {worst.level.label}" if worst.level else "", "dim")
        levels = [] if scores.score is None else [points(scores.score + (scores.drop or 0)), points(scores.score)]
        if scores.is_worse_in_f1:
            table.add_row(name, *levels, _cell(scores.drop, scores.drop_ci95), f"{scores.images:,}")
            name, levels = plain("  its F1, at the thresholds"), ["", ""]
        table.add_row(name, *levels, _cell(*worst.harm, style=_COLORS[rating] if rating else ""), f"{scores.images:,}")
    return table


def brief_text(report: Figures, verdict: Verdict) -> str:
    """A report in a few lines of plain text."""
    lines = [f"{report.images:,} images; {report.provenance.model.name}", verdict.headline, verdict.next_step]
    lines = [textwrap.shorten(line, _LONGEST_LINE) for line in lines]
    if report.clean.score is not None and report.clean.ci95:
        lines.append(f"clean: {report.score_name} {percent(report.clean.score)} ({span(report.clean.ci95)})")
    results = report.within(*get_args(Scope))
    worst_first = sorted(results.items(), key=lambda item: (item[1].scope not in DECISIVE, -item[1].harm[0]))
    for key, result in worst_first[:_MOST_IN_BRIEF]:
        harm, interval = result.harm
        lines.append(f"{key:.40}: {'drop' if report.labeled else 'flips'} {points(harm)} ({span(interval)})")
    if len(worst_first) > _MOST_IN_BRIEF:
        lines.append(f"and {len(worst_first) - _MOST_IN_BRIEF} more in .table")
    return "\n".join(plain(line).plain for line in lines)


def _single_images(report: Figures) -> Iterator[RenderableType]:
    for single in report.portraits:
        grid = Table.grid(padding=(0, 1))
        for key, steps in along_sweeps(report, single).items():
            if report.attacks[key].scope in DECISIVE or len(report.attacks) <= _MOST_CLASSES:
                grid.add_row(plain(f" {key}"), Text(", ").join(map(_step, steps)))
        yield Group(plain(single.image_id, "bold"), grid, "")


def _step(step: ShiftedView) -> Text:
    answer = f"{step.prediction} " if step.changed else ""
    strength = plain(f"{step.strength}: " if step.strength else "", "dim")
    return strength + plain(f"{answer}{step.confidence:.0%}", "red" if step.changed else "")


def comparison_view(comparison: Changes) -> RenderableType:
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
    return Group(plain(summary.headline, f"bold {_COLORS[summary.rating]}"), _bullets(summary.details), *spaced, "")


def _short(score_name: str) -> str:
    return capitalized(score_name.split()[-1])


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


def _spread(report: Figures, key: str) -> Text | None:
    result = report.attacks[key]
    if (spread := result.spread) is None or not result.named:
        return None
    line = (
        f"{key}, {len(result.trial_flip_rates)} trials of {spread.images_per_trial:,.0f} images: "
        f"mean {'' if result.trials else 'flip rate '}{points(spread.mean)}, deviation {points(spread.deviation)}, "
        f"range {points(spread.minimum)} to {points(spread.maximum)}."
    )
    return plain(line, "dim")


def _bullets(lines: list[str], style: str = "") -> RenderableType:
    grid = Table.grid(padding=(0, 1))
    for line in lines:
        grid.add_row("-", plain(line), style=style)
    return grid
