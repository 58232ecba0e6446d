"""What to expect in the field, from two witnesses, and that in words.

The first witness is how many answers on the field photos change when their light is undone. The second is the
simulation of that light on the user's own images, which also shows what a changed answer costs there.
"""

import math
from collections.abc import Iterator

from tintproof.report.schema import AttackResult, CleanResult, FieldInfo, Figures
from tintproof.report.wording import count, field_lights, percent, points, span
from tintproof.stats.figures import INTERVALS, Figure, Interval

# Where the simulation changes fewer answers than this, each change counts as a right answer lost.
_FEW_CHANGES = 0.02
_WEIGHT_OF_DISAGREEMENT = 0.5
PHOTOS_TO_LABEL = 100  # They give a score to within 10 points.


def expected_in_the_field(simulated: AttackResult, info: FieldInfo, clean: CleanResult) -> AttackResult:
    """The attack `field`, with the figures that are expected there in place of the simulation's."""
    unset = dict.fromkeys([*INTERVALS, *INTERVALS.values(), "accuracy", "f1_drop", "weakest_class"])
    if info.is_unknown:
        return simulated.model_copy(update=unset | {"flip_rate": 0, "flip_rate_ci95": (0, 1), "weak_classes": []})
    changed = Figure(value=info.changed_when_undone, ci95=info.changed_when_undone_ci95)
    flips = _widened(changed, simulated.flip_rate) if info.shift else Figure(value=0, ci95=(0, changed.ci95[1]))
    figures: dict[str, object] = {"flip_rate": flips.value, "flip_rate_ci95": flips.ci95, "weak_classes": []}
    if clean.score is None or clean.ci95 is None or simulated.drop is None or simulated.drop_ci95 is None:
        return simulated.model_copy(update=unset | figures)

    at_home = Figure(value=clean.score, ci95=clean.ci95)
    if info.measured:
        score, drop = info.measured, _difference(at_home, info.measured)
    else:
        cost = max(0.0, simulated.drop + _FEW_CHANGES * clean.score) / (simulated.flip_rate + _FEW_CHANGES)
        value, (low, high) = min(clean.score, cost * flips.value), flips.ci95
        # The cost of a change is itself measured, on as many changes as the simulation made.
        doubt = flips.value / (simulated.flip_rate + _FEW_CHANGES) * (simulated.drop_ci95[1] - simulated.drop)
        drop = _around(
            value, math.hypot(value - cost * low, doubt), math.hypot(max(0, cost * high - value), doubt), least=-1
        )
        score = _difference(at_home, drop, least=0)
    figures |= {"score": score.value, "ci95": score.ci95, "drop": drop.value, "drop_ci95": drop.ci95}
    figures["accuracy"] = None if simulated.accuracy is None else score.value
    # Answers that fall under their threshold leave mAP as it was. Only the simulation shows that.
    return simulated.model_copy(update=unset | figures | {"f1_drop": simulated.f1_drop})


def headline(report: Figures) -> str:
    result, info = report.attacks["field"], report.field
    if info is None:
        return f"Under the field's shift, {_prediction(report, result)}."
    photos = count(info.photos, "field photo")
    if info.is_unknown:
        return f"These {photos} differ in more than color, so what they cost is unknown."
    if info.measured:
        lead = "" if info.other_differences else f"{field_lights(info.lights)} "
        measured = f"{percent(info.measured.value)} ({span(info.measured.ci95)})"
        there = f"On {count(info.undone_photos, 'labeled field photo')}, {report.score_name} is {measured}"
        return f"{lead}{there}, against {percent(report.clean.score or 0)} here."
    if info.shift is None:
        most = points(result.harm[1][1])
        cost = f"change {most}% of the answers" if result.drop is None else f"cost {most} points"
        return f"No shift found in the {photos}. One that cannot be seen in them could {cost} at most."
    return f"{field_lights(info.lights)} There, {_prediction(report, result)}."


def details(report: Figures) -> Iterator[str]:
    info = report.field
    if info is None or not info.is_matched:
        return
    changed = f"{percent(info.changed_when_undone)} of {count(info.undone_photos, 'field photo')}"
    yield f"Undoing that shift changes the answer on {changed} ({span(info.changed_when_undone_ci95)})."
    if score := info.calibrated:
        yield f"Calibrated, their {report.score_name} is {percent(score.value)} ({span(score.ci95)})."
    elif drop := report.attacks["field"].drop:
        yield f"Calibrating would win back up to {points(max(0, drop - info.confidence_lost_when_undone))} points."


def calibrating_is_enough(report: Figures, limit: float) -> bool:
    """A table cannot tell one light from another, so it serves only a field that has one."""
    info = report.field
    if info is None or not info.is_matched or len(info.lights) > 1:
        return False
    if info.calibrated:
        return (report.clean.score or 0) - info.calibrated.value <= limit
    # A model is too sure of itself under a shift, so it loses at least the confidence that it does not regain.
    return info.confidence_lost_when_undone <= limit


def _prediction(report: Figures, result: AttackResult) -> str:
    if result.score is None or result.ci95 is None or result.drop is None:
        return f"expect {percent(result.flip_rate)} of the answers to change ({span(result.flip_rate_ci95)})"
    expected = f"{report.score_name} of {percent(result.score)} ({span(result.ci95)})"
    lost = f", and {points(result.harm[0])} points of F1 to be lost" if result.is_worse_in_f1 else ""
    return f"expect {expected}, against {percent(result.score + result.drop)} here{lost}"


def _reaches(figure: Figure) -> Interval:
    return figure.value - figure.ci95[0], figure.ci95[1] - figure.value


def _around(value: float, below: float, above: float, least: float = 0) -> Figure:
    value = max(least, value)
    return Figure(value=value, ci95=(max(least, value - below), min(1, value + above)))


def _widened(figure: Figure, toward: float) -> Figure:
    (below, above), gap = _reaches(figure), _WEIGHT_OF_DISAGREEMENT * (toward - figure.value)
    return _around(figure.value, math.hypot(below, min(0, gap)), math.hypot(above, max(0, gap)))


def _difference(one: Figure, other: Figure, least: float = -1) -> Figure:
    """Of two independent figures."""
    (one_below, one_above), (other_below, other_above) = _reaches(one), _reaches(other)
    below, above = math.hypot(one_below, other_above), math.hypot(one_above, other_below)
    return _around(one.value - other.value, below, above, least)
