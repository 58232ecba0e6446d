"""Reports and comparisons as self-contained HTML pages."""

import html

from jinja2 import Environment, PackageLoader, StrictUndefined

from tintproof.errors import typed
from tintproof.report import figures
from tintproof.report.changes import Comparison, summary_of_change
from tintproof.report.charts import Axis, Curve, histogram_lines, level_of, search_curve, sweep_curve
from tintproof.report.portraits import along_sweeps, condition_of, mildest_flip
from tintproof.report.record import AttackResult, ClassScores, Figures, Verdict
from tintproof.report.tolerance import tone_of
from tintproof.report.verdict import SCOPE_TITLES, by_scope
from tintproof.report.wording import field_shift
from tintproof.tasks import TASKS

_MOST_OPENED = 4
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
    capitalized=figures.capitalized,
    points=figures.points,
    percent=figures.percent,
    span=figures.span,
    counted=figures.count,
    setting=typed,
)
_templates.globals.update(tone_of=tone_of, level_of=level_of, histogram_lines=histogram_lines, field_shift=field_shift)


def render(template: str, **values: object) -> str:
    return _templates.get_template(template).render(values)


def in_a_frame(page: str) -> str:
    """For a notebook, whose own styles must not mix with the page's."""
    style = "width:100%;height:44rem;border:0;resize:vertical"
    return f'<iframe title="tintproof" sandbox style="{style}" srcdoc="{html.escape(page)}"></iframe>'


def report_page(report: Figures, verdict: Verdict) -> str:
    if report.portraits:
        helpers = {"along_sweeps": along_sweeps, "condition_of": condition_of, "mildest_flip": mildest_flip}
        return render("portraits.html", report=report, verdict=verdict, **helpers)
    groups, results = by_scope(report), report.attacks.items()
    closeups = {key: _hardest_hit(result) for group in groups.values() for key, result in _worst_first(group)}
    shift = report.field.shift if report.field and not report.field.other_differences else None
    sweeps = [sweep_curve(key, result, result.sweep, shift) for key, result in results if result.sweep]
    searches = [search_curve(key, result) for key, result in results if result.search and result.search.budget > 2]
    intervals = [report.clean.ci95 or (0, 0), *(level_of(result)[1] for _, result in results)]
    # An attack's own sample may be easier or harder than all images, and mAP is higher on fewer.
    unshifted = {
        key: each.score + each.drop for key, each in results if each.score is not None and each.drop is not None
    }
    return render(
        "report.html",
        report=report,
        task=TASKS[report.task],
        verdict=verdict,
        groups={SCOPE_TITLES[name]: group for name, group in groups.items()},
        unshifted=unshifted,
        axis=Axis.around(intervals, *unshifted.values()),
        sweeps=sweeps,
        sweep_axis=_shared_axis(sweeps),
        searches=searches,
        search_axis=_shared_axis(searches),
        closeups=closeups,
        class_axes={key: Axis.around((each.harm[1] for each in classes), 0) for key, classes in closeups.items()},
        opened=closeups if len(closeups) <= _MOST_OPENED else [_worst_first(group)[0][0] for group in groups.values()],
    )


def comparison_page(comparison: Comparison, note: str = "") -> str:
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


def _worst_first(group: dict[str, AttackResult]) -> list[tuple[str, AttackResult]]:
    return sorted(group.items(), key=lambda item: -item[1].harm[1][0])


def _shared_axis(curves: list[Curve]) -> Axis | None:
    intervals = [point.interval for curve in curves for point in curve.points if point.interval]
    return Axis.around(intervals, *(curve.clean for curve in curves)) if curves else None


def _hardest_hit(result: AttackResult) -> list[ClassScores]:
    """Chosen by the interval's lower end, so that a class of one unlucky image does not push others out."""
    harmed = [scores for scores in result.per_class if scores.harm[0] > 0]
    surest = sorted(harmed, key=lambda scores: -scores.harm[1][0])[:_MOST_CLASSES]
    return sorted(surest, key=lambda scores: -scores.harm[0])
