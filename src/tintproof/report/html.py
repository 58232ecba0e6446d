"""Reports and comparisons as self-contained HTML pages."""

import html
from typing import get_args

from jinja2 import Environment, PackageLoader, StrictUndefined

from tintproof.errors import typed
from tintproof.report import wording
from tintproof.report.charts import Axis, Curve, histogram_lines, search_curve, sweep_curve
from tintproof.report.portraits import along_sweeps, mildest_flip, under_step
from tintproof.report.schema import AttackResult, Changes, Figures, Verdict
from tintproof.report.summary import summary_of_change
from tintproof.report.verdict import tone_of
from tintproof.stats.figures import DECISIVE, ClassScores, Condition, Scope, conditions_in
from tintproof.tasks import TASKS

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
_templates.filters.update(
    capitalized=wording.capitalized,
    points=wording.points,
    percent=wording.percent,
    span=wording.span,
    counted=wording.count,
    setting=typed,
)
_templates.globals.update(
    tone_of=tone_of,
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
        return render("portraits.html", report=report, verdict=verdict)
    results = report.within(*get_args(Scope))
    decisive = _worst_first(report, *DECISIVE)
    telling = _telling(report, *DECISIVE)
    others = {title: group for scope, title in _SCOPE_TITLES.items() if (group := _telling(report, scope))}
    beside = [each for group in others.values() for each in group]
    closeups = {each.key: _hardest_hit(results[each.key]) for each in (*telling, *beside)}
    shift = report.field.shift if report.field and not report.field.other_differences else None
    sweeps = [
        sweep_curve(key, result.sweep, report.clean.score, shift)
        for key, result in results.items()
        if result.sweep and len(result.sweep.neutral) <= 2 and _has_a_curve(key, result)
    ]
    searches = [
        search_curve(key, result)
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
