"""What a report means, in plain words."""

from dataclasses import dataclass
from typing import Literal

from tintproof.report.figures import count, percent, points, span
from tintproof.report.record import AttackResult, Kind, Report, Scores

Tone = Literal["good", "unclear", "bad"]

# Harm below these is called tolerable: a drop in accuracy or, without labels, a flip rate.
TOLERATED_DROP = 0.02
TOLERATED_FLIPS = 0.05

KIND_TITLES: dict[Kind, str] = {
    "plausible": "Shifts that cameras and pipelines make",
    "extreme": "Extreme shifts",
    "search": "Searches for the worst case",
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


def by_kind(report: Report) -> dict[Kind, dict[str, AttackResult]]:
    groups = {
        kind: {key: result for key, result in report.attacks.items() if result.kind == kind} for kind in KIND_TITLES
    }
    return {kind: group for kind, group in groups.items() if group}


def verdict_on(report: Report) -> Verdict:
    details = [_worst_of(kind, group) for kind, group in by_kind(report).items()]
    if cause := _cause(report):
        details.append(cause)
    if not report.labeled:
        details.append("These images have no labels, so this counts changed answers and not wrong ones.")

    if _near_chance(report):
        headline = "This model does no better than guessing on the clean images, so color cannot be judged."
        return Verdict("unclear", headline, details, "Check the weights, the preprocessing and the class order.")
    tones = {kind: {*map(tone_of, group.values())} for kind, group in by_kind(report).items()}
    if any("bad" in found for found in tones.values()):
        only_extreme = tones.get("plausible") == {"good"}
        headline = (
            "This model holds up under the everyday shifts tested, but breaks under harsher ones."
            if only_extreme
            else "This model breaks when colors shift."
        )
        return Verdict("bad", headline, details, "Fix it with: tintproof harden MODEL DATA --out FIXED")
    if any("unclear" in found for found in tones.values()):
        limit = f"a {TOLERATED_DROP * 100:g}-point drop" if report.labeled else f"{TOLERATED_FLIPS:.0%} flips"
        headline = f"{count(report.images, 'image')} cannot settle whether this model holds up."
        return Verdict("unclear", headline, details, f"Audit more images: an interval still spans {limit}.")
    headline = "This model holds up under the color shifts tested."
    return Verdict("good", headline, details, "Nothing to fix. Audit again when the model or the cameras change.")


def _worst_of(kind: Kind, group: dict[str, AttackResult]) -> str:
    # By the interval's lower end. The largest estimate is often just the noisiest.
    key, worst = max(group.items(), key=lambda item: item[1].harm[1][0])
    harm, interval = worst.harm
    subject = f"{KIND_TITLES[kind]}: {key}"
    if worst.accuracy is None:
        return f"{subject} changes {percent(harm)} of the answers (95% interval {span(interval)})."
    return (
        f"{subject} takes accuracy from {percent(worst.accuracy + harm)} to {percent(worst.accuracy)}, "
        f"a drop of {points(harm)} points (95% interval {span(interval)})."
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


def _near_chance(report: Report) -> bool:
    """Whether the clean accuracy is surely under one and a half times a guess among the data's classes."""
    classes = len(report.clean.per_class)
    if report.clean.ci95 is None:
        return False
    return report.clean.ci95[1] < min(1.5 / classes, 0.6) or report.clean.accuracy == 0
