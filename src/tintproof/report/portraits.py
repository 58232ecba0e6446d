"""A handful of images can show what goes wrong, though not how often. So they are shown, without statistics."""

from typing import get_args

from tintproof.report import wording
from tintproof.report.figures import count
from tintproof.report.record import Figures, Portrait, Scope, Step, Verdict

MOST_PORTRAITS = 9


def mildest_flip(report: Figures, portrait: Portrait) -> Step | None:
    """By the change in color, among what light and cameras do if any of that was tested."""
    everyday = [step for step in portrait.steps if report.attacks[step.attack].scope in ("field", "camera")]
    return min(
        (step for step in everyday or portrait.steps if step.changed), key=lambda step: step.delta_e, default=None
    )


def condition_of(report: Figures, step: Step) -> str:
    result = report.attacks[step.attack]
    levels = [level for level in result.sweep.levels if level.label == step.strength] if result.sweep else []
    return wording.condition(step.attack, result.name, levels[0] if levels else None)


def along_sweeps(report: Figures, portrait: Portrait) -> dict[str, list[Step]]:
    """Each attack's steps. A map of two settings is cut down to its first, and to the mildest flip."""
    rows, mildest = {}, mildest_flip(report, portrait)
    for key, result in sorted(report.attacks.items(), key=lambda item: get_args(Scope).index(item[1].scope)):
        off_the_line = set()
        if sweep := result.sweep:
            others = list(sweep.neutral.items())[1:]
            off_the_line = {
                each.label for each in sweep.levels if any(each.position[name] != at for name, at in others)
            }
        steps = [step for step in portrait.steps if step.attack == key]
        rows[key] = [step for step in steps if step.strength not in off_the_line or step is mildest] or steps
    return rows


def about_a_handful(report: Figures, verdict: Verdict) -> Verdict:
    details, flips = [], 0
    for portrait in report.portraits:
        before = f"{portrait.image_id}: {portrait.clean.prediction} ({portrait.clean.confidence:.0%})"
        if step := mildest_flip(report, portrait):
            details.append(f"{before} becomes {step.prediction} ({step.confidence:.0%}) {condition_of(report, step)}.")
            flips += 1
        else:
            details.append(f"{before} stays.")
    headline = f"A color shift changes the answer on {flips} of {count(len(details), 'image')}."
    advice = "So few images show what can happen, and not how often. For a verdict, audit a few hundred."
    return verdict.model_copy(update={"headline": headline, "details": details, "advice": advice, "command": None})
