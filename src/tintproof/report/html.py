"""Reports and comparisons as self-contained pages. Charts are HTML and SVG, so their text is readable at any width."""

import html
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, get_args

from jinja2 import Environment, PackageLoader, StrictUndefined

from tintproof.errors import typed
from tintproof.report import wording
from tintproof.report.schema import AttackResult, Changes, Figures, Histogram, PhysicalShift, Verdict
from tintproof.report.summary import summary_of_change
from tintproof.report.verdict import along_sweeps, mildest_flip, rating_of, under_step
from tintproof.stats.figures import (
    DECISIVE,
    ClassScores,
    Condition,
    Interval,
    LevelScores,
    Scope,
    Scores,
    SweepResult,
    conditions_in,
)
from tintproof.tasks import TASKS

_TICK_STEPS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.25, 0.5, 1.0)
_MOST_STEPS = 4
_MOST_LABELS = 7
_SIDE_MARGIN = 0.06

_SCOPE_TITLES: dict[Scope, str] = {
    "pipeline": "Bugs in software",
    "stress": "Stress tests",
    "search": "Searches for the worst shift",
    "control": "Controls that are not about color",
}
_MOST_CLASSES = 10
_MOST_COMPARED_CLASSES = 30

_templates = Environment(
    loader=PackageLoader("tintproof.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass(frozen=True)
class Axis:
    ticks: list[float]

    @classmethod
    def around(cls, intervals: Iterable[Interval], *also: float) -> "Axis":
        """The tightest axis with round ticks that holds all of these."""
        values = [*(bound for interval in intervals for bound in interval), *also]
        for step in _TICK_STEPS:
            first, last = math.floor(min(values) / step), math.ceil(max(values) / step)
            if last - first <= _MOST_STEPS:
                break
        return cls([tick * step for tick in range(first, max(last, first + 1) + 1)])

    def share(self, value: float) -> float:
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])

    def at(self, value: float) -> str:
        """Where a value lies, as a CSS percentage."""
        return f"{self.share(value):.2%}"


class Point(NamedTuple):
    across: float  # In 0..1.
    label: str
    value: float
    interval: Interval | None


class Curve(NamedTuple):
    key: str
    unit: str
    points: list[Point]
    joined: bool
    clean: float
    field: float | None = None  # Where the field photos lie, across, in 0..1.


def _level_of(scores: Scores) -> tuple[float, Interval]:
    """What charts plot: the score or, without labels, the flip rate."""
    if scores.score is None or scores.ci95 is None:
        return scores.flip_rate, scores.flip_rate_ci95
    return scores.score, scores.ci95


def _sweep_curve(key: str, sweep: SweepResult, clean_score: float | None, field: PhysicalShift | None) -> Curve:
    """Against the sweep's first setting, where any others are nearest to neutral."""
    clean = clean_score or 0.0
    if not sweep.neutral:
        places = _spread(range(len(sweep.levels)))
        points = [
            Point(at, level.label, *_against(clean, level)) for at, level in zip(places, sweep.levels, strict=True)
        ]
        return Curve(key, "", points, False, clean)

    (setting, unchanged), *others = sweep.neutral.items()

    def off_center(level: LevelScores) -> float:
        return sum(abs(level.position[name] - neutral) for name, neutral in others)

    nearest = min(sweep.levels, key=off_center)
    shown = [level for level in sweep.levels if all(level.position[n] == nearest.position[n] for n, _ in others)]
    values: dict[float, tuple[float, Interval | None]] = {} if off_center(nearest) else {unchanged: (clean, None)}
    values |= {level.position[setting]: _against(clean, level) for level in shown}
    low, high, marked = min(values), max(values), getattr(field, setting, None)
    across = None if marked is None else _spread([low, high, min(high, max(low, marked))])[-1]
    return Curve(key, setting, _points(values, lambda strength: strength), True, clean, across)


def _search_curve(key: str, result: AttackResult) -> Curve:
    values: dict[float, tuple[float, Interval | None]] = {
        scores.queries: _level_of(scores) for scores in (result.search.curve if result.search else ())
    }
    return Curve(key, "queries for each image", _points(values, math.log), True, _clean_level(result))


def histogram_lines(*histograms: Histogram) -> list[dict[str, str]]:
    """SVG points in a 100x100 box for each channel of each histogram, on one scale.

    Heights are roots, or the spike that clipping makes would flatten everything else.
    """
    top = max(max(shares) for histogram in histograms for _, shares in histogram)
    return [
        {
            channel: " ".join(
                f"{100 * at / (len(shares) - 1):.0f},{100 - 98 * math.sqrt(share / top):.0f}"
                for at, share in enumerate(shares)
            )
            for channel, shares in histogram
        }
        for histogram in histograms
    ]


def _against(clean: float, level: LevelScores) -> tuple[float, Interval]:
    """Strengths may have stopped on different samples. Their paired drops from one line keep the curve true."""
    if level.drop is None or level.drop_ci95 is None:
        return _level_of(level)
    value, low, high = (min(1, max(0, clean - drop)) for drop in (level.drop, *reversed(level.drop_ci95)))
    return value, (low, high)


def _points(values: dict[float, tuple[float, Interval | None]], scale: Callable[[float], float]) -> list[Point]:
    strengths = sorted(values)
    points, labeled_at = [], math.inf
    for at, strength in reversed(list(zip(_spread([*map(scale, strengths)]), strengths, strict=True))):
        has_room = labeled_at - at > 0.7 / _MOST_LABELS
        points.append(Point(at, f"{strength:g}" if has_room else "", *values[strength]))
        labeled_at = at if has_room else labeled_at
    return points[::-1]


def _spread(values: Sequence[float]) -> list[float]:
    low, high = min(values), max(values)
    return [
        _SIDE_MARGIN + (1 - 2 * _SIDE_MARGIN) * (each - low) / (high - low) if high > low else 0.5 for each in values
    ]


def _clean_level(result: AttackResult) -> float:
    """On the attack's own sample."""
    return 0.0 if result.score is None else result.score + (result.drop or 0)


_templates.filters.update(
    capitalized=wording.capitalized,
    points=wording.points,
    percent=wording.percent,
    span=wording.span,
    counted=wording.count,
    setting=typed,
)

_templates.globals.update(
    rating_of=rating_of,
    histogram_lines=histogram_lines,
    caption=wording.caption,
    under=wording.under,
    under_step=under_step,
    along_sweeps=along_sweeps,
    mildest_flip=mildest_flip,
)


def render(template: str, **values: object) -> str:
    return _templates.get_template(template).render(values)


def in_a_frame(page: str) -> str:
    """For a notebook, whose own styles must not mix with the page's."""
    style = "width:100%;height:44rem;border:0;resize:vertical"
    return f'<iframe title="tintproof" sandbox style="{style}" srcdoc="{html.escape(page)}"></iframe>'


def report_page(report: Figures, verdict: Verdict) -> str:
    if report.portraits:
        return render("single_images.html", report=report, verdict=verdict)
    results = report.within(*get_args(Scope))
    decisive = _worst_first(report, *DECISIVE)
    telling = _telling(report, *DECISIVE)
    others = {title: group for scope, title in _SCOPE_TITLES.items() if (group := _telling(report, scope))}
    beside = [each for group in others.values() for each in group]
    closeups = {each.key: _hardest_hit(results[each.key]) for each in (*telling, *beside)}
    shift = report.field.shift if report.field and report.field.is_matched else None
    sweeps = [
        _sweep_curve(key, result.sweep, report.clean.score, shift)
        for key, result in results.items()
        if result.sweep and len(result.sweep.neutral) <= 2 and _has_a_curve(key, result)
    ]
    searches = [
        _search_curve(key, result)
        for key, result in results.items()
        if result.named and result.search and result.search.budget > 2
    ]
    limits = {each.key: limit for each in decisive for limit in report.line.shares_for(each.key, each.result).values()}
    return render(
        "report.html",
        report=report,
        task=TASKS[report.task],
        verdict=verdict,
        decisive=telling,
        set_aside=[each for each in decisive if not each.is_telling],
        limits=limits,
        axis=Axis.around((each.harm[1] for each in telling), 0, *limits.values()),
        others=others,
        others_axis=Axis.around((each.harm[1] for each in beside), 0),
        conditions=conditions_in(results),
        sweeps=sweeps,
        sweep_axis=_shared_axis(sweeps),
        searches=searches,
        search_axis=_shared_axis(searches),
        closeups=closeups,
        class_axes={key: Axis.around((each.harm[1] for each in classes), 0) for key, classes in closeups.items()},
    )


def comparison_page(comparison: Changes, note: str = "") -> str:
    changes = [*filter(None, [comparison.clean]), *comparison.attacks.values()]
    classes = list(comparison.costliest_classes.items())[:_MOST_COMPARED_CLASSES]
    worse = comparison.conditions_that("bad")
    return render(
        "comparison.html",
        comparison=comparison,
        note=note,
        verdict=summary_of_change(comparison),
        axis=Axis.around((change.ci95 for change in changes), 0),
        worse=worse,
        worse_axis=Axis.around((change.ci95 for change in worse.values()), 0),
        classes=classes,
        class_axis=Axis.around((change.ci95 for _, change in classes), 0),
    )


def _worst_first(report: Figures, *scopes: Scope) -> list[Condition]:
    """Each attack at its worst strength."""
    worst = [Condition.worst_of(key, result) for key, result in report.within(*scopes).items()]
    return sorted(worst, key=lambda each: (each.result.scope != "field", -each.harm[0]))


def _telling(report: Figures, *scopes: Scope) -> list[Condition]:
    return [each for each in _worst_first(report, *scopes) if each.is_telling]


def _has_a_curve(key: str, result: AttackResult) -> bool:
    is_measured = all(each.is_telling for each in conditions_in({key: result}))
    return is_measured and (result.named or result.scope in DECISIVE)


def _shared_axis(curves: list[Curve]) -> Axis | None:
    intervals = [point.interval for curve in curves for point in curve.points if point.interval]
    return Axis.around(intervals, *(curve.clean for curve in curves)) if curves else None


def _hardest_hit(result: AttackResult) -> list[ClassScores]:
    """Chosen by the interval's lower end, so that a class of one unlucky image does not push others out."""
    harmed = [scores for scores in result.per_class if scores.harm[0] > 0]
    surest = sorted(harmed, key=lambda scores: -scores.harm[1][0])[:_MOST_CLASSES]
    return sorted(surest, key=lambda scores: -scores.harm[0])
