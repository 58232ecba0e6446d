"""What a report means, in plain words: whether the model holds under its conditions, where it works, and what next."""

from collections.abc import Iterator, Mapping
from typing import get_args

from tintproof.conditions import PRESETS, SETTING_OF, Conditions
from tintproof.report import field, wording
from tintproof.report.commands import NextCommands
from tintproof.report.schema import MOST_SINGLE_IMAGES, AttackResult, Figures, Rating, ShiftedView, SingleImage, Verdict
from tintproof.report.wording import count, percent, points, span
from tintproof.stats.figures import DECISIVE, MEAN, Condition, Finding, Interval, Measured, Scope, Scores, conditions_in
from tintproof.stats.limits import (
    LEADING_SETTINGS,
    Check,
    Decision,
    Limits,
    WorkingRange,
    departures,
    outcome_of,
    working_range,
)
from tintproof.tasks import TASKS

Results = Mapping[str, AttackResult]

_FEWEST_CONFUSIONS = 3


def judged(report: Figures, limits: Limits, results: Results) -> Decision:
    """The verdict is this for the field and the camera, and the gate for all attacks."""
    known = report.within(*get_args(Scope))
    held = {key: result for key, result in results.items() if key in known and limits.shares_for(key, result)}
    checks = [check for key, result in held.items() for check in limits.on_attack(key, result)]
    sizes = {each.name: each.images for each in report.clean.per_class}
    return Decision(
        model=report.provenance.model.name,
        checks=[*limits.on_clean(report.clean), *checks],
        findings=[*report.findings, *_missing_shifts(report, held)],
        images=report.provenance.data.available or report.images,
        uncleared_classes=limits.uncleared_classes(held, sizes),
    )


def verdict_of(report: Figures) -> Verdict:
    decision = judged(report, report.line, report.decisive)
    if serious := [finding for finding in decision.findings if finding.serious]:
        headline = f"Invalid: these figures say little about color. {serious[0].message}"
        others = [finding.message for finding in serious[1:]]
        return Verdict(outcome="invalid", headline=headline, details=others, advice=serious[0].remedy)

    camera, outcomes = report.within("camera"), {"passed": "holds", "failed": "breaks", "undecided": "undecided"}
    headline, details = _about_the_camera(report, camera) if camera else ("", [])
    if "field" in report.attacks:
        elsewhere = [f"Under other light: {headline}"] if camera else []
        details = [*field.details(report), *_beyond_the_working_range(report), *elsewhere, *details]
        headline = _about_the_field(report, camera)
    is_hardened = report.provenance.model.hardened
    (advice, command), commands = _next_step(report, decision), NextCommands(report)
    verdict = Verdict(
        outcome=outcomes[decision.outcome] if report.decisive else "undecided",
        headline=headline or "Undecided: nothing that light or cameras do was tested.",
        details=[*details, *uncleared_in_words(decision)],
        advice=advice,
        command=command,
        transform=commands.transform() if command == commands.harden() else None,
        alternative=commands.harden() if command == commands.calibrate() and not is_hardened else None,
        asides=list(_asides(report)),
        working_range=_working_range(report).ranges,
    )
    return _about_a_handful(report, verdict) if report.portraits else verdict


def worst_condition(results: Mapping[str, Measured]) -> Condition | None:
    worst_of_each = (Condition.worst_of(key, result) for key, result in results.items())
    return max(worst_of_each, key=lambda each: (each.harm[0], each.scores.images), default=None)


def rating_of(report: Figures, key: str) -> Rating | None:
    """How one attack stands to the verdict's line. None if the verdict is not about it."""
    ratings: dict[str, Rating] = {"passed": "good", "undecided": "unclear", "failed": "bad"}
    return ratings[outcome_of(report.line.on_attack(key, report.attacks[key]))] if key in report.decisive else None


def narrower_conditions(report: Figures) -> Conditions | None:
    """Without the conditions that could not pass on this data, if their figures stayed as they are."""
    conditions, line = report.provenance.settings.conditions, report.line
    if not conditions or judged(report, line, report.within("camera")):
        return None

    def cannot_pass(check: Check) -> bool:
        lacks_images = not check.weak_class and (check.images_needed or report.images + 1) > report.images
        return check.seems_beyond or (check.outcome != "passed" and lacks_images)

    found = working_range(report.within("camera"), lambda each: any(map(cannot_pass, line.on_condition(each))))
    narrower = conditions.within(found.ranges) if found.beyond else conditions.halved()
    # A pass that is left with no change of light or exposure would be of no use to anyone.
    wanted = conditions.varied_ranges.keys() & LEADING_SETTINGS or conditions.varied_ranges.keys()
    return narrower if wanted & narrower.varied_ranges.keys() and narrower != conditions else None


def uncleared_in_words(decision: Decision) -> list[str]:
    if decision.outcome != "passed" or not (names := decision.uncleared_classes):
        return []
    return [f"Classes with too few images to be cleared on their own: {wording.listed(names)}."]


def _missing_shifts(report: Figures, held: Results) -> Iterator[Finding]:
    """A field in which no shift was found is a result. Any other shift must change something to prove anything."""
    about_color = [each for each in held.values() if each.scope != "control"] or report.attacks.values()
    if not any(each.scope == "field" or (each.scope != "control" and each.changes_colors) for each in about_color):
        message, remedy = "No shift that was judged changes any color.", "Audit with --suite camera."
        yield Finding(code="no-color-shift", serious=False, message=message, remedy=remedy)


def _about_the_camera(report: Figures, camera: Results) -> tuple[str, list[str]]:
    """The headline, and the lines under it."""
    decision, worst, model = judged(report, report.line, camera), worst_condition(camera), report.provenance.model
    assert worst is not None
    figures = [_worst_case(report, worst, decision), *_mean(report)]
    if decision.outcome == "passed":
        return _holding(report), figures
    if decision.outcome == "failed":
        outcome = (
            f"It still breaks {_failure(report, camera)}." if model.hardened else f"Breaks {_failure(report, camera)}."
        )
    else:
        outcome = f"Undecided: {_doubt(report, decision, camera)}"
    where = _where_it_works(report, decision)
    if model.hardened:
        widest = [f"The widest conditions under which it holds: {report.holds_under}."] if report.holds_under else []
        return " ".join([*filter(None, [model.improvement]), *where, outcome]), [*widest, *figures]
    return outcome, [*where, *figures]


def _holding(report: Figures) -> str:
    if conditions := report.provenance.settings.conditions:
        name = f"{conditions} conditions" if str(conditions) in PRESETS else "your conditions"
        return f"Holds under {name}: {wording.extent(conditions.varied_ranges)}."
    extent = wording.extent(_working_range(report).ranges)
    one_at_a_time = "" if any(each.name == MEAN for each in report.attacks.values()) else ", one at a time"
    return f"Holds under the shifts that were tested{one_at_a_time}{f': {extent}' if extent else ''}."


def _working_range(report: Figures) -> WorkingRange:
    line = report.line
    return working_range(
        report.within("camera"), lambda each: any(check.seems_beyond for check in line.on_condition(each))
    )


def _where_it_works(report: Figures, decision: Decision) -> list[str]:
    if (narrower := report.holds_under) and (stated := report.provenance.settings.conditions):
        ranges = {name: narrower.ranges[name] for name in stated.varied_ranges}
        return [f"It holds {wording.extent(ranges, (name for name in ranges if ranges[name] != stated.ranges[name]))}."]
    found = _working_range(report)
    if not found.ranges or any(finding.prevents_passing for finding in decision.findings):
        return []
    changes = sum(low < high for low, high in found.ranges.values())
    where = wording.extent(found.ranges) + (", one change at a time" if changes > 1 else "")
    if found.inside and all(outcome_of(report.line.on_condition(each)) == "passed" for each in found.inside):
        return [f"It holds {where}."]
    fewest = min((each.scores.images for each in found.edges), default=report.images)
    return [f"{f'On {fewest} images, it' if fewest < report.images else 'It'} seems to hold {where}."]


def _failure(report: Figures, camera: Results) -> str:
    """What follows `Breaks`: the worst that is proved, of all images if there is one, and otherwise of a class."""
    failed = {
        key: [check for check in report.line.on_attack(key, result) if check.outcome == "failed"]
        for key, result in camera.items()
    }
    overall = {key: camera[key] for key, checks in failed.items() if checks and not checks[0].weak_class}
    if worst := worst_condition(overall):
        confusion = camera[worst.key].confusion
        is_common = confusion and confusion.times >= _FEWEST_CONFUSIONS
        example = f"; {confusion.before} becomes {confusion.after}" if confusion and is_common else ""
        return f"{wording.under(worst)}: {_fall(report, worst.scores)}{example}"
    key, check = max(((key, checks[0]) for key, checks in failed.items() if checks), key=lambda item: item[1].value)
    return _collapse(key, camera[key], check)


def _collapse(key: str, result: AttackResult, check: Check) -> str:
    weak = check.weak_class
    assert weak is not None
    where = next(each for each in conditions_in({key: result}) if weak in each.scores.weak_classes)
    verb = "changes its answer on" if weak.drop is None else "loses"
    share = f"{weak.harm[0]:.0%} of {count(weak.images, 'image')}"
    return f"for the class {weak.name} {wording.under(where)}: it {verb} {share}"


def _fall(report: Figures, scores: Scores) -> str:
    """From the score on all clean images. Where the shift was tried on fewer, their paired drop is taken from that."""
    if report.clean.score is None:
        return f"{percent(scores.flip_rate)} of the answers change"
    if scores.is_worse_in_f1:
        return f"answers are lost at their threshold, and F1 falls by {points(scores.harm[0])} points"
    return f"{report.score_name} falls from {percent(report.clean.score)} to {_score_under(report, scores)}"


def _score_under(report: Figures, scores: Scores) -> str:
    shifted = min(1, max(0, (report.clean.score or 0) - (scores.drop or 0)))
    return percent(shifted) if scores.images == report.images else f"about {percent(shifted)}"


def _doubt(report: Figures, decision: Decision, camera: Results) -> str:
    if gaps := [finding.message for finding in decision.findings if finding.prevents_passing]:
        return gaps[0]
    still_open = [(key, check) for key in camera for check in report.line.on_attack(key, camera[key])]
    still_open = [(key, check) for key, check in still_open if check.outcome != "passed"]
    if suspects := [(key, check) for key, check in still_open if check.weak_class and check.seems_beyond]:
        key, check = max(suspects, key=lambda item: item[1].value * item[1].images)
        if not any(check.seems_beyond for _, check in still_open if not check.weak_class):
            return f"it may break {_collapse(key, camera[key], check)}."
    if worst := worst_condition({key: camera[key] for key, check in still_open if not check.weak_class}):
        if any(check.seems_beyond for check in report.line.on_condition(worst) if not check.weak_class):
            return f"it seems to break {wording.under(worst)}, but these images are too few to prove it."
        return f"these images cannot tell whether it stays within the limit {wording.under(worst)}."
    return f"the class {next(check.weak_class.name for _, check in still_open if check.weak_class)} was hardly tried."


def _worst_case(report: Figures, worst: Condition, decision: Decision) -> str:
    (limit,) = report.line.shares_for(worst.key, worst.result).values()
    bound = max(check.ci95[1] for check in decision.checks if not check.weak_class)
    at_most = f" No condition can cost more than {points(bound)}." if decision.outcome == "passed" else ""
    limit_in_words = f"The limit is {limit * 100:g}{' points' if report.labeled else '%'}."
    return f"Worst case: {_cost(worst.scores, worst.harm)} {wording.under(worst)}.{at_most} {limit_in_words}"


def _mean(report: Figures) -> list[str]:
    if not (mean := report.mean):
        return []
    if report.clean.score is None or mean.drop is None or mean.drop_ci95 is None:
        return [f"Mean over the conditions: {_cost(mean, mean.harm)}."]
    scores = f"{report.score_name} {_score_under(report, mean)}, against {percent(report.clean.score)} clean"
    change = f"{points(-mean.drop, signed=True)} points ({span((-mean.drop_ci95[1], -mean.drop_ci95[0]), signed=True)})"
    return [f"Mean over the conditions: {scores}, a change of {change}."]


def _cost(scores: Scores, harm: tuple[float, Interval]) -> str:
    value, interval = harm
    if scores.drop is None:
        return f"{percent(value)} of the answers change ({span(interval)})"
    return f"it loses {points(value)} points{' of F1' if scores.is_worse_in_f1 else ''} ({span(interval)})"


def _next_step(report: Figures, decision: Decision) -> tuple[str, str | None]:
    """The advice, and its command. No limit is ever suggested but the user's own."""
    commands, is_hardened = NextCommands(report), report.provenance.model.hardened
    if unknown := [each.remedy for each in decision.findings if each.code == "field-content"]:
        return unknown[0], None
    if not report.decisive:
        return "Test that:", commands.audit_the_camera()
    if decision.outcome == "passed":
        return "Keep it so in CI:", commands.gate()
    gaps = [each.remedy for each in decision.findings if each.prevents_passing]
    if decision.outcome == "undecided" and gaps:
        return gaps[0], None
    still_open = [check for check in decision.checks if check.outcome != "passed"]
    is_the_fields = any(check.subject.startswith("field") for check in still_open)
    if report.holds_under and not is_the_fields:
        return "If your cameras stay within that, gate it there:", commands.audit_under(report.holds_under)
    lost_there = [check for check in still_open if check.subject.startswith("field") and check.seems_beyond]
    if lost_there and field.calibrating_is_enough(report, lost_there[0].limit):
        return "Calibrate that camera, which takes a second and needs no training:", commands.calibrate()
    if decision.outcome == "failed":
        if not is_hardened:
            return "Fix it:", commands.harden()
        return "It is already hardened. Correct that camera, or train on labeled photos from such light.", None
    if is_the_fields:
        return "More field photos, or labels for them, could settle it.", None
    named = [each for each in report.within("camera").values() if each.named and each.images < decision.images]
    if named or report.images < decision.images:
        advice = f"The data has {decision.images:,} images, and this used fewer. Use them all:"
        return advice, commands.audit_more(decision.images)
    # The audit left the other conditions once this one could no longer pass.
    worst = max(still_open, key=lambda check: (check.seems_beyond, check.images, check.value))
    if not is_hardened and worst.value > worst.limit / 2:
        return "It is too near the limit, or beyond it. Hardening keeps only a clear gain:", commands.harden()
    needed = None if worst.weak_class else worst.images_needed
    return f"{f'About {needed:,} images' if needed else 'Only more images'} could settle it.", None


def _about_the_field(report: Figures, camera: Results) -> str:
    """It leads, since that is where the model will run."""
    there, others = (judged(report, report.line, each).outcome for each in (report.within("field"), camera))
    return field.headline(report) + (" It breaks under other light." if others == "failed" != there else "")


def _beyond_the_working_range(report: Figures) -> list[str]:
    if not (report.field and report.field.shift) or report.field.other_differences:
        return []
    measured = {SETTING_OF.get(name, name): value for name, value in report.field.shift}
    # Between the last strength that holds and the next, nothing is known.
    beyond = dict.fromkeys(each.key for each in _working_range(report).beyond if _reaches(measured, each))
    return [f"The field lies outside the model's working range in {' and '.join(beyond)}."] if beyond else []


def _reaches(measured: Mapping[str, float], condition: Condition) -> bool:
    """Whether a measured shift goes at least as far as this condition, in each of its settings."""
    pairs = departures(condition).items()
    return all((measured.get(name, neutral) - at) * (at - neutral) >= 0 for name, (at, neutral) in pairs)


def _asides(report: Figures) -> Iterator[str]:
    pipeline, searches = report.within("pipeline"), report.within("search")
    if TASKS[report.task].answer_shape:
        # A search stops at an image's first changed answer, which says little of how far the score could fall.
        searches = {key: each.model_copy(update={"drop": None}) for key, each in searches.items()}
    if bug := _surest({key: result for key, result in pipeline.items() if result.name == "bgr"} or pipeline):
        yield f"If your code {wording.bug(bug)}, {_cost(bug.scores, bug.harm)}."
    if stress := _surest(report.within("stress")):
        yield f"Under the stress test {stress.key}, which no camera makes, {_cost(stress.scores, stress.harm)}."
    if search := _surest(searches):
        yield f"If someone can choose the colors, as {search.key} does, {_cost(search.scores, search.harm)}."
    if not report.labeled:
        yield "These images have no labels, so this counts changed answers and not wrong ones."


def _surest(results: Results) -> Condition | None:
    """By the interval's lower end. The largest estimate is often just the noisiest."""
    worst_of_each = (Condition.worst_of(key, result) for key, result in results.items())
    telling = (each for each in worst_of_each if each.is_telling and each.scores.images > MOST_SINGLE_IMAGES)
    return max(telling, key=lambda each: each.harm[1][0], default=None)


def _about_a_handful(report: Figures, verdict: Verdict) -> Verdict:
    details, flips = [], 0
    for single in report.portraits:
        before = f"{single.image_id}: {single.clean.prediction} ({single.clean.confidence:.0%})"
        if step := mildest_flip(report, single):
            details.append(f"{before} becomes {step.prediction} ({step.confidence:.0%}) {under_step(report, step)}.")
            flips += 1
        else:
            details.append(f"{before} stays.")
    headline = f"A color shift changes the answer on {flips} of {count(len(details), 'image')}."
    advice = "So few images show what can happen, and not how often. For a verdict, audit a few hundred."
    return Verdict(outcome=verdict.outcome, headline=headline, details=details, advice=advice)


def mildest_flip(report: Figures, single: SingleImage) -> ShiftedView | None:
    """By the change in color, among what light and cameras do if any of that was tested."""
    everyday = [step for step in single.steps if report.attacks[step.attack].scope in DECISIVE]
    changed = (step for step in everyday or single.steps if step.changed)
    return min(changed, key=lambda step: step.delta_e, default=None)


def under_step(report: Figures, step: ShiftedView) -> str:
    result = report.attacks[step.attack]
    levels = [level for level in result.sweep.levels if level.label == step.strength] if result.sweep else []
    return wording.under_level(step.attack, result.name, levels[0] if levels else None)


def along_sweeps(report: Figures, single: SingleImage) -> dict[str, list[ShiftedView]]:
    """Each attack's steps. A map of two settings is cut down to its first, and to the mildest flip."""
    rows, mildest = {}, mildest_flip(report, single)
    for key, result in report.within(*get_args(Scope)).items():
        off_the_line = set()
        if sweep := result.sweep:
            others = list(sweep.neutral.items())[1:]
            off_the_line = {
                each.label for each in sweep.levels if any(each.position[name] != at for name, at in others)
            }
        steps = [step for step in single.steps if step.attack == key]
        on_the_line = [step for step in steps if step.strength not in off_the_line]
        rows[key] = [step for step in steps if step in on_the_line or step is mildest] if on_the_line else steps
    return rows
