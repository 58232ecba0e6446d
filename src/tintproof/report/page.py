"""Reports and comparisons as self-contained HTML pages."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from tintproof.report import figures
from tintproof.report.changes import Comparison, verdict_on_change
from tintproof.report.charts import Axis
from tintproof.report.record import AttackResult, ClassScores, Report
from tintproof.report.verdict import KIND_TITLES, by_kind, tone_of, verdict_on

_MOST_CLASSES = 10
_MOST_COMPARED_CLASSES = 30

_templates = Environment(
    loader=PackageLoader("tintproof.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(points=figures.points, percent=figures.percent, span=figures.span, counted=figures.count)


def report_page(report: Report) -> str:
    results = report.attacks.values()
    classes = {key: _hardest_hit(result) for key, result in report.attacks.items()}
    if report.clean.ci95:
        axis = Axis.around([report.clean.ci95, *(result.ci95 for result in results if result.ci95)])
    else:
        axis = Axis.around((result.flip_rate_ci95 for result in results), 0)
    return _templates.get_template("report.html").render(
        report=report,
        verdict=verdict_on(report),
        groups={KIND_TITLES[kind]: group for kind, group in by_kind(report).items()},
        tone_of=tone_of,
        axis=axis,
        classes=classes,
        class_axis=Axis.around((scores.harm[1] for shown in classes.values() for scores in shown), 0),
    )


def comparison_page(comparison: Comparison, note: str = "") -> str:
    changes = [*filter(None, [comparison.clean]), *comparison.attacks.values()]
    classes = list(comparison.costliest_classes.items())[:_MOST_COMPARED_CLASSES]
    return _templates.get_template("comparison.html").render(
        comparison=comparison,
        note=note,
        verdict=verdict_on_change(comparison),
        axis=Axis.around((change.ci95 for change in changes), 0),
        classes=classes,
        class_axis=Axis.around((change.ci95 for _, change in classes), 0),
    )


def _hardest_hit(result: AttackResult) -> list[ClassScores]:
    """Chosen by the interval's lower end, so that a class of one unlucky image does not push others out."""
    surest = sorted(result.per_class, key=lambda scores: -scores.harm[1][0])[:_MOST_CLASSES]
    return sorted(surest, key=lambda scores: -scores.harm[0])
