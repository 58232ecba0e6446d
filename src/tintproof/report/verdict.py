"""What a report means, in plain words: where the model works under real light and cameras, and what to do next."""

import math
from collections.abc import Iterator, Mapping

from tintproof.report import wording
from tintproof.report.commands import NextCommands
from tintproof.report.field_verdict import led_by_the_field
from tintproof.report.figures import count, percent, points, span
from tintproof.report.portraits import about_a_handful
from tintproof.report.record import AttackResult, Figures, Scope, Scores, Verdict
from tintproof.report.statistics import images_needed
from tintproof.report.tolerance import (
    LEADING_SWEEPS,
    class_limit,
    could_be_cleared,
    tolerated,
    tone_of,
    tone_of_attack,
    tone_of_class,
    working_range,
)
from tintproof.tasks import TASKS

Results = Mapping[str, AttackResult]

SCOPE_TITLES: dict[Scope, str] = {
    "field": "Field: the shift measured in your field photos",
    "camera": "Camera: what light and cameras do",
    "pipeline": "Pipeline: bugs in software",
    "stress": "Stress tests",
    "search": "Searches for the worst shift",
    "control": "Controls that are not about color",
}

_FEWEST_CONFUSIONS = 3


def by_scope(report: Figures) -> dict[Scope, dict[str, AttackResult]]:
    groups = {
        scope: {key: each for key, each in report.attacks.items() if each.scope == scope} for scope in SCOPE_TITLES
    }
    return {scope: results for scope, results in groups.items() if results}


def verdict_of(figures: Figures) -> Verdict:
    verdict = _verdict(figures)
    if verdict.outcome == "invalid":
        return verdict
    if figures.portraits:
        return about_a_handful(figures, verdict)
    return led_by_the_field(figures, verdict) if "field" in figures.attacks else verdict


def _verdict(report: Figures) -> Verdict:
    commands = NextCommands(report.provenance.invocation)
    camera, details = by_scope(report).get("camera", {}), list(_details(report))
    tones = {key: tone_of_attack(result) for key, result in camera.items()}

    if serious := [finding for finding in report.findings if finding.serious]:
        headline = f"Invalid: these figures say little about color. {serious[0].message}"
        others = [finding.message for finding in serious[1:]]
        return Verdict(outcome="invalid", headline=headline, details=others, advice=serious[0].remedy)
    if broken := {key: camera[key] for key in tones if tones[key] == "bad"}:
        headline = " ".join(filter(None, [_leading_range(camera), _failure(broken, report.score_name)]))
        advice, command = "Fix it:", commands.harden()
        if report.provenance.model.hardened:
            advice = "It is already hardened. Keep its cameras within that range, and hold it to these figures:"
            command = commands.gate(report.labeled, _limit_that_passes(camera))
        return Verdict(outcome="breaks", headline=headline, details=details, advice=advice, command=command)
    if not camera:
        headline = "Undecided: nothing that light or cameras do was tested."
        command = commands.audit_the_camera()
        return Verdict(outcome="undecided", headline=headline, details=details, advice="Test that:", command=command)
    if gaps := [finding for finding in report.findings if finding.prevents_passing]:
        return Verdict(
            outcome="undecided", headline=f"Undecided. {gaps[0].message}", details=details, advice=gaps[0].remedy
        )
    if still_open := {key: camera[key] for key in tones if tones[key] == "unclear"}:
        advice, command = _how_to_decide(report, camera, still_open)
        headline = " ".join(filter(None, ["Undecided.", _leading_range(camera), _doubt(still_open, report.score_name)]))
        return Verdict(outcome="undecided", headline=headline, details=details, advice=advice, command=command)
    extents = _extents(camera, LEADING_SWEEPS)
    headline = f"Holds under every camera shift tested{': ' + ' and '.join(extents) if extents else ''}."
    command = commands.gate(report.labeled, tolerated(next(iter(camera.values()))))
    return Verdict(outcome="holds", headline=headline, details=details, advice="Keep it so in CI:", command=command)


def _extents(camera: Results, names: tuple[str, ...]) -> list[str]:
    extents = [
        wording.extent(result.name, next(iter(result.sweep.neutral)), found)
        for result in camera.values()
        if result.name in names and result.sweep and (found := working_range(result.sweep))
    ]
    return list(filter(None, extents))


def _leading_range(camera: Results) -> str:
    sweeps = [result.sweep for result in camera.values() if result.name in LEADING_SWEEPS and result.sweep]
    if not (ranges := list(filter(None, map(working_range, sweeps)))):
        return ""
    verb = "Holds" if all(found.sure for found in ranges) else "Seems to hold"
    return f"{verb} {' and '.join(_extents(camera, LEADING_SWEEPS))}."


def _failure(broken: Results, score_name: str) -> str:
    key, worst = _leading_break(broken)
    if tone_of(worst) != "bad":
        return _collapse(key, worst, "Breaks", score_name)
    confusion = worst.confusion
    example = (
        f"; {confusion.before} becomes {confusion.after}" if confusion and confusion.times >= _FEWEST_CONFUSIONS else ""
    )
    return f"Breaks {wording.worst_condition(key, worst)}: {wording.fall(worst, score_name)}{example}."


def _collapse(key: str, result: AttackResult, verb: str, score_name: str) -> str:
    weak = result.weakest_class
    assert weak is not None
    levels = [level for level in result.sweep.levels if level.label == weak.strength] if result.sweep else []
    where = wording.condition(key, result.name, levels[0] if levels else None)
    return (
        f"{verb} for the class {weak.name} ({count(weak.images, 'image')}) {where}: {wording.fall(weak, score_name)}."
    )


def _doubt(still_open: Results, score_name: str) -> str:
    for key, result in still_open.items():
        if tone_of_class(result.weakest_class, tolerated(result)) != "good":
            return _collapse(key, result, "May break", score_name)
    key, worst = max(still_open.items(), key=lambda item: item[1].harm[0])
    harm, interval = worst.harm
    cost = f"loses {points(harm)} points" if worst.drop is not None else f"changes {points(harm)}% of its answers"
    where = wording.worst_condition(key, worst)
    return f"It {cost} ({span(interval)}) {where}, and the line is {tolerated(worst) * 100:g}."


def _how_to_decide(report: Figures, camera: Results, still_open: Results) -> tuple[str, str]:
    """More images help only if there are more: the limit may be the audit's own sample, or the data."""
    commands, available = NextCommands(report.provenance.invocation), report.provenance.data.available or report.images
    open_parts = [part for result in still_open.values() for part in result.parts if tone_of(part) != "good"]
    # Where even all images could clear nothing, they are worth taking only for what looks harmful.
    worth_more = [part for part in open_parts if could_be_cleared(part, available) or part.harm[0] > tolerated(part)]
    if any(each.images < available for each in (worth_more if open_parts else still_open.values())):
        advice = f"The data has {available:,} images, and this used fewer. Use them all:"
        return advice, commands.audit_more(list(still_open.values()), available)
    if any(each.harm[0] > tolerated(each) for each in still_open.values()) and not report.provenance.model.hardened:
        return (
            "These images cannot settle it, but it looks harmful. Hardening keeps only a clear gain:",
            commands.harden(),
        )
    needs = [images_needed(part.images, part.harm[0], part.harm[1], tolerated(part)) for part in open_parts]
    more = f"About {max(filter(None, needs)):,} images" if needs and None not in needs else "Only more images"
    advice = f"{more} could settle it. Until then, CI can hold it to what these show:"
    return advice, commands.gate(report.labeled, _limit_that_passes(camera))


def _limit_that_passes(camera: Results) -> float:
    whole = math.ceil(100 * max(part.harm[1][1] for result in camera.values() for part in result.parts))
    worst_class = max((each.weakest_class.harm[0] for each in camera.values() if each.weakest_class), default=0)
    while class_limit(whole / 100) < worst_class:
        whole += 1
    return whole / 100


def _details(report: Figures) -> Iterator[str]:
    groups = by_scope(report)
    camera = groups.get("camera", {})
    others = tuple(result.name for result in camera.values() if result.name not in LEADING_SWEEPS)
    if extents := _extents(camera, others):
        yield f"It also seems to hold within: {'; '.join(extents)}."
    if broken := {key: result for key, result in camera.items() if tone_of(result) == "bad"}:
        key, worst = _leading_break(broken)
        del broken[key]
        if worst.further:
            yield f"Other figures {wording.worst_condition(key, worst)}: {_further_figures(report, worst)}."
    if broken:
        places = (wording.worst_condition(key, each) for key, each in broken.items())
        yield f"It also breaks {'; '.join(places)}."
    if pipeline := groups.get("pipeline"):
        swaps = {key: result for key, result in pipeline.items() if result.name == "bgr"}
        key, worst = _surest(swaps or pipeline)
        yield f"If your code {wording.bug(key, worst)}, {_cost(worst)}."
    if stress := groups.get("stress"):
        key, worst = _surest(stress)
        yield f"Under the stress test {key}, which no camera makes, {_cost(worst)}."
    if searches := groups.get("search"):
        yield _about_searches(searches, report)
    if not report.labeled:
        yield "These images have no labels, so this counts changed answers and not wrong ones."


def _further_figures(report: Figures, result: AttackResult) -> str:
    def beside_clean(name: str) -> str:
        return f" (clean {percent(clean.value)})" if (clean := report.clean.further.get(name)) else ""

    return ", ".join(f"{name} {percent(each.value)}{beside_clean(name)}" for name, each in result.further.items())


def _about_searches(searches: Results, report: Figures) -> str:
    """A search stops at an image's first changed answer, which says little of how far mAP could fall."""
    if TASKS[report.task].answer_shape:
        key, worst = max(searches.items(), key=lambda item: item[1].flip_rate)
        return f"If someone can choose the colors, as {key} does, {_flips(worst)}."
    key, worst = _surest(searches)
    return f"If someone can choose the colors, as {key} does, {_cost(worst)}."


def _cost(result: Scores) -> str:
    return _flips(result) if result.drop is None else f"you lose {points(result.drop)} points ({span(result.harm[1])})"


def _flips(result: Scores) -> str:
    return f"{points(result.flip_rate)}% of the answers change ({span(result.flip_rate_ci95)})"


def _leading_break(broken: Results) -> tuple[str, AttackResult]:
    """Owners meet lamps and exposure most, so those lead unless something else is twice as bad."""
    worst = _surest(broken)[1].harm[1][0]
    everyday = {
        key: result
        for key, result in broken.items()
        if result.name in LEADING_SWEEPS and tone_of(result) == "bad" and result.harm[1][0] >= worst / 2
    }
    return _surest(everyday or broken)


def _surest(results: Results) -> tuple[str, AttackResult]:
    """By the interval's lower end. The largest estimate is often just the noisiest."""
    return max(results.items(), key=lambda item: item[1].harm[1][0])
