"""The field's part in a verdict. It comes first, since that is where the model will run."""

from collections.abc import Iterator

from tintproof.report import wording
from tintproof.report.commands import NextCommands
from tintproof.report.figures import count, percent, points, span
from tintproof.report.record import AttackResult, FieldInfo, Figures, Verdict
from tintproof.report.tolerance import tolerated, tone_of_attack, working_range


def led_by_the_field(report: Figures, camera: Verdict) -> Verdict:
    """The outcome is the worse of the two. The camera has none if it was not tested."""
    result, info, commands = report.attacks["field"], report.field, NextCommands(report.provenance.invocation)
    tone, has_camera = tone_of_attack(result), any(each.scope == "camera" for each in report.attacks.values())
    headline, details = _headline(result, info, report.score_name), list(_details(report, info) if info else ())
    if has_camera:
        details.append(f"Under other light and cameras: {camera.headline}")
    if camera.outcome == "breaks" and tone != "bad":
        headline += " It breaks under other light."
    verdict = camera.model_copy(update={"headline": headline, "details": [*details, *camera.details]})
    if tone == "bad" and not report.provenance.model.hardened:
        return verdict.model_copy(update={"outcome": "breaks", "advice": "Fix it:", "command": commands.harden()})
    if tone == "bad":
        advice = "It is already hardened. Correct the field's camera, or train on labeled photos from there."
        return verdict.model_copy(update={"outcome": "breaks", "advice": advice, "command": None})
    if camera.outcome == "breaks" or (has_camera and (tone == "good" or camera.outcome == "undecided")):
        return verdict
    if tone == "good" and not any(finding.prevents_passing for finding in report.findings):
        command = commands.gate(report.labeled, tolerated(result), "field")
        return verdict.model_copy(update={"outcome": "holds", "advice": "Keep it so in CI:", "command": command})
    remedies = [each.remedy for each in report.findings if each.code == "field-content" or each.prevents_passing]
    advice = remedies[0] if remedies else "More field photos, and more images of your own, could settle it."
    return verdict.model_copy(update={"outcome": "undecided", "advice": advice, "command": None})


def _headline(result: AttackResult, info: FieldInfo | None, score_name: str) -> str:
    if info is None:
        return f"Under the field's shift, {_prediction(result, score_name)}."
    photos = count(info.photos, "field photo")
    if info.other_differences:
        return f"These {photos} differ in more than color, so what they cost is unknown."
    if info.shift is None:
        most = points(result.harm[1][1])
        cost = f"change {most}% of the answers" if result.drop is None else f"cost {most} points"
        return f"No shift found in the {photos}. One too small to see could {cost} at most."
    return f"The {photos} are {wording.field_shift(info.shift)}. There, {_prediction(result, score_name)}."


def _prediction(result: AttackResult, score_name: str) -> str:
    if result.score is None or result.ci95 is None:
        return f"expect {percent(result.flip_rate)} of the answers to change ({span(result.flip_rate_ci95)})"
    clean = result.score + result.harm[0]
    return f"expect {score_name} of {percent(result.score)} ({span(result.ci95)}), against {percent(clean)} here"


def _details(report: Figures, info: FieldInfo) -> Iterator[str]:
    if info.shift is None:
        return
    if info.other_differences:
        yield f"Taken as color alone, they are {wording.field_shift(info.shift)}."
    yield (
        f"Undoing that shift changes the answer on {percent(info.changed_when_undone)} of "
        f"{count(info.undone_photos, 'field photo')} ({span(info.changed_when_undone_ci95)})."
    )
    beyond = []
    for key, result in report.attacks.items():
        if result.scope == "camera" and result.sweep and (found := working_range(result.sweep)):
            setting = next(iter(result.sweep.neutral))
            tested = [level.position[setting] for level in result.sweep.levels]
            measured = getattr(info.shift, setting, found.low)
            # Between the last strength that holds and the next, nothing is known.
            if any(measured <= each < found.low or found.high < each <= measured for each in tested):
                beyond.append(key)
    if beyond and not info.other_differences:
        yield f"The field lies outside the model's working range in {' and '.join(beyond)}."
