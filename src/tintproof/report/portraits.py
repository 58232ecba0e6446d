"""A handful of images can show what goes wrong, though not how often. So they are shown, without statistics."""

from typing import get_args

from tintproof.report import wording
from tintproof.report.schema import Figures, Portrait, Step, Verdict
from tintproof.report.wording import count
from tintproof.stats.figures import DECISIVE, Scope


def about_a_handful(report: Figures, verdict: Verdict) -> Verdict:
    details, flips = [], 0
    for portrait in report.portraits:
        before = f"{portrait.image_id}: {portrait.clean.prediction} ({portrait.clean.confidence:.0%})"
        if step := mildest_flip(report, portrait):
            details.append(f"{before} becomes {step.prediction} ({step.confidence:.0%}) {under_step(report, step)}.")
            flips += 1
        else:
            details.append(f"{before} stays.")
    headline = f"A color shift changes the answer on {flips} of {count(len(details), 'image')}."
    advice = "So few images show what can happen, and not how often. For a verdict, audit a few hundred."
    return Verdict(outcome=verdict.outcome, headline=headline, details=details, advice=advice)


def mildest_flip(report: Figures, portrait: Portrait) -> Step | None:
    """By the change in color, among what light and cameras do if any of that was tested."""
    everyday = [step for step in portrait.steps if report.attacks[step.attack].scope in DECISIVE]
    changed = (step for step in everyday or portrait.steps if step.changed)
    return min(changed, key=lambda step: step.delta_e, default=None)


def under_step(report: Figures, step: Step) -> str:
    result = report.attacks[step.attack]
    levels = [level for level in result.sweep.levels if level.label == step.strength] if result.sweep else []
    return wording.under_level(step.attack, result.name, levels[0] if levels else None)


def along_sweeps(report: Figures, portrait: Portrait) -> dict[str, list[Step]]:
    """Each attack's steps. A map of two settings is cut down to its first, and to the mildest flip."""
    rows, mildest = {}, mildest_flip(report, portrait)
    for key, result in report.within(*get_args(Scope)).items():
        off_the_line = set()
        if sweep := result.sweep:
            others = list(sweep.neutral.items())[1:]
            off_the_line = {
                each.label for each in sweep.levels if any(each.position[name] != at for name, at in others)
            }
        steps = [step for step in portrait.steps if step.attack == key]
        on_the_line = [step for step in steps if step.strength not in off_the_line]
        rows[key] = [step for step in steps if step in on_the_line or step is mildest] if on_the_line else steps
    return rows
