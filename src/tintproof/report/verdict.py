"""What a report means, in plain words."""

from dataclasses import dataclass
from typing import Literal

from tintproof.report.figures import count, percent, points, span
from tintproof.report.record import AttackResult, Report, Scores

Tone = Literal["good", "unclear", "bad"]

# Harm below these is called tolerable: a drop in accuracy or, without labels, a flip rate.
TOLERATED_DROP = 0.02
TOLERATED_FLIPS = 0.05

GROUP_TITLES = {
    "plausible": "Shifts that cameras and pipelines make",
    "extreme": "Extreme shifts",
    "search": "Searches for the worst shift",
    "comparison": "For comparison: attacks that are not about color",
}

_NEXT_STEPS = {
    "plausible": "Your cameras can cause this. Fix it with",
    "extreme": "If your images can be recolored this much, fix it with",
    "search": "This matters if someone can choose your inputs. Then try",
}


@dataclass(frozen=True)
class Verdict:
    tone: Tone
    headline: str
    details: list[str]
    next_step: str


def tone_of(result: Scores) -> Tone:
    """Bad or good only if the whole interval lies on that side of what is tolerated."""
    low, high = result.harm[1]
    tolerated = TOLERATED_FLIPS if result.drop is None else TOLERATED_DROP
    return "bad" if low > tolerated else "good" if high < tolerated else "unclear"


def grouped(report: Report) -> dict[str, dict[str, AttackResult]]:
    groups: dict[str, dict[str, AttackResult]] = {group: {} for group in GROUP_TITLES}
    for key, result in report.attacks.items():
        groups[result.kind if result.about_color else "comparison"][key] = result
    return {group: results for group, results in groups.items() if results}


def verdict_on(report: Report) -> Verdict:
    groups = {group: results for group, results in grouped(report).items() if group != "comparison"}
    details = [_worst_of(group, results) for group, results in groups.items()]
    if cause := _cause(report):
        details.append(cause)
    if not report.labeled:
        details.append("These images have no labels, so this counts changed answers and not wrong ones.")

    if serious := [finding for finding in report.findings if finding.serious]:
        headline = "Something is wrong with this set-up, so its figures say little about color."
        return Verdict("unclear", headline, [finding.message for finding in serious], serious[0].remedy)
    if not groups:
        return Verdict("unclear", "No color shift was tested.", details, "Add one, as with --suite quick.")
    tones = {group: {*map(tone_of, results.values())} for group, results in groups.items()}
    if broken := [group for group in tones if "bad" in tones[group]]:
        headline = (
            "This model holds up under the everyday shifts tested, but breaks under harsher ones."
            if tones.get("plausible") == {"good"}
            else "This model breaks when colors shift."
        )
        return Verdict("bad", headline, details, _remedy(report, broken[0]))
    if any("unclear" in found for found in tones.values()):
        limit = f"a {TOLERATED_DROP * 100:g}-point drop" if report.labeled else f"{TOLERATED_FLIPS:.0%} flips"
        headline = f"{count(report.images, 'image')} cannot settle whether this model holds up."
        return Verdict("unclear", headline, details, f"Audit more images: an interval still spans {limit}.")
    headline = "This model holds up under the color shifts tested."
    return Verdict("good", headline, details, "Nothing to fix. Keep it so in CI with: tintproof gate RUN --max-drop 2%")


def _remedy(report: Report, group: str) -> str:
    shielded = report.provenance.model.shield  # Then the default method, a shield, has nothing to add.
    method = " --method finetune" if shielded else " --method both" if group == "search" else ""
    return f"{_NEXT_STEPS[group]}: tintproof harden MODEL DATA{method} --out FIXED"


def _worst_of(group: str, results: dict[str, AttackResult]) -> str:
    # By the interval's lower end. The largest estimate is often just the noisiest.
    key, worst = max(results.items(), key=lambda item: item[1].harm[1][0])
    harm, interval = worst.harm
    subject = f"{GROUP_TITLES[group]}: {key}{f' at {worst.sweep.worst_level.label}' if worst.sweep else ''}"
    bound = " A longer search could find worse." if worst.search else ""
    if worst.accuracy is None:
        return f"{subject} changes {percent(harm)} of the answers (95% interval {span(interval)}).{bound}"
    return (
        f"{subject} takes accuracy from {percent(worst.accuracy + harm)} to {percent(worst.accuracy)}, "
        f"a drop of {points(harm)} points (95% interval {span(interval)}).{bound}"
    )


def _cause(report: Report) -> str | None:
    """Tell needing color from being misled by it."""
    named = {result.name: result for result in report.attacks.values()}
    gray = named.get("grayscale")
    recolored = [named[name] for name in ("ccp-variable", "bgr") if name in named]
    if gray is None or not recolored:
        return None
    if max(result.harm[1][0] for result in recolored) > gray.harm[1][1]:
        return "Wrong colors hurt more than no color at all: the model is misled by color, beyond needing it."
    if tone_of(gray) == "bad":
        return "Removing color already hurts, so the model relies on it. For some classes that may be right."
    return None
