"""The one image that a report leads with, and the conditions to show it under."""

import numpy as np

from tintproof.report.result import Report
from tintproof.report.verdict import worst_condition
from tintproof.stats.figures import Condition, conditions_in
from tintproof.stats.ranges import departures
from tintproof.stats.rows import Rows
from tintproof.tasks.base import title_of

_NOT_SHOWN = ("tint", "leak")  # Too faint to see in a thumbnail.


def showcase_of(report: Report, rows: Rows) -> tuple[str, list[tuple[str, int]]]:
    """An image's id, and the passes to show it in: the worst condition, and then each setting's two ends."""
    worst = worst_condition(report.within("field") or report.decisive or report.attacks)
    assert worst is not None
    by_setting: dict[str, list[tuple[float, Condition]]] = {}
    for condition in conditions_in(report.within("camera")):
        if len(settings := departures(condition)) == 1:
            ((setting, (strength, _)),) = settings.items()
            by_setting.setdefault(setting, []).append((strength, condition))
    ends = [
        end(strengths, key=lambda each: each[0])[1]
        for setting, strengths in by_setting.items()
        if setting not in _NOT_SHOWN
        for end in (min, max)
    ]
    strip = dict.fromkeys((each.key, each.number) for each in ends)
    return _typical_image(report, rows, worst), [(worst.key, worst.number), *strip]


def _typical_image(report: Report, rows: Rows, worst: Condition) -> str:
    """One that tells the same story as the verdict: it stays right, or it goes wrong in the commonest way."""
    outcomes = rows.outcomes(worst.key)
    outcomes = outcomes.take(
        np.flatnonzero(outcomes.trials == (worst.number if worst.level else outcomes.trials.min()))
    )
    fits = outcomes.right_when_clean & (outcomes.right == (report.verdict.outcome == "holds"))
    is_commonest = np.zeros_like(fits)
    if confusion := report.attacks[worst.key].confusion:
        titles, pairs = report.provenance.model.classes, zip(outcomes.clean, outcomes.attacked, strict=True)
        wanted = confusion.before, confusion.after
        is_commonest = np.array([(title_of(old, titles), title_of(new, titles)) == wanted for old, new in pairs])
    assert outcomes.confidences is not None
    return rows.image_ids[int(outcomes.images[np.lexsort((outcomes.confidences, is_commonest, fits))[-1]])]
