"""The result of comparing two runs, and what it means."""

from typing import Literal

from pydantic import Field

from tintproof.report.figures import count, percent, points, span
from tintproof.report.record import Interval, Provenance, Record
from tintproof.report.verdict import Tone, Verdict


class Change(Record):
    """`change` is after minus before, and `ci95` its paired interval."""

    images: int
    before: float
    before_ci95: Interval
    after: float
    after_ci95: Interval
    change: float
    ci95: Interval


class Comparison(Record):
    before: Provenance = Field(repr=False)
    after: Provenance = Field(repr=False)
    images: int
    measure: Literal["accuracy", "flip_rate"]
    clean: Change | None
    clean_per_class: dict[str, Change] = Field(repr=False)
    # How often the two models disagree on clean images. None if their classes differ.
    clean_answers_changed: float | None
    clean_answers_changed_ci95: Interval | None
    # A sweep's change is averaged over its levels, which are also given one by one.
    attacks: dict[str, Change]
    levels: dict[str, dict[str, Change]] = Field(repr=False)
    unpaired: list[str]

    def tone_of(self, change: Change) -> Tone:
        """Good or bad only if the interval excludes zero."""
        low, high = change.ci95
        if low <= 0 <= high:
            return "unclear"
        return "good" if (low > 0) == (self.measure == "accuracy") else "bad"

    @property
    def costliest_classes(self) -> dict[str, Change]:
        return dict(sorted(self.clean_per_class.items(), key=lambda item: (item[1].change, item[1].ci95[1])))


def verdict_on_change(comparison: Comparison) -> Verdict:
    tones = {key: comparison.tone_of(change) for key, change in comparison.attacks.items()}
    better, worse = ([key for key in tones if tones[key] == tone] for tone in ("good", "bad"))
    clean = comparison.clean and comparison.tone_of(comparison.clean)
    harmed = ["on clean images"] * (clean == "bad") + [f"under {', '.join(worse)}"] * bool(worse)
    helped = ["on clean images"] * (clean == "good") + [f"under {', '.join(better)}"] * bool(better)
    details = _details(comparison)

    if harmed:
        gain = f", and better {' and '.join(helped)}" if helped else ""
        advice = "Weigh the loss against the gain before you ship it." if helped else "Keep the first model."
        return Verdict("bad", f"The model got worse {' and '.join(harmed)}{gain}.", details, advice)
    if helped:
        advice = "Check the cost on clean images, then ship it."
        return Verdict("good", f"The model got better {' and '.join(helped)}.", details, advice)
    headline = f"{count(comparison.images, 'image')} show no clear difference between the models."
    return Verdict("unclear", headline, details, "Compare on more images to see smaller changes.")


def _details(comparison: Comparison) -> list[str]:
    def sentence(subject: str, change: Change) -> str:
        return (
            f"{subject} went from {percent(change.before)} to {percent(change.after)}: "
            f"{points(change.change, signed=True)} points (95% interval {span(change.ci95, signed=True)})."
        )

    key, largest = max(comparison.attacks.items(), key=lambda item: abs(item[1].change))
    details = [sentence(f"Under {key}, {'accuracy' if comparison.clean else 'the flip rate'}", largest)]
    if comparison.clean:
        details.append(sentence("Clean accuracy", comparison.clean))
    elif comparison.clean_answers_changed is not None and comparison.clean_answers_changed_ci95:
        details.append(
            f"The models disagree on {percent(comparison.clean_answers_changed)} of the clean images "
            f"(95% interval {span(comparison.clean_answers_changed_ci95)}). Without labels, accuracy is unknown."
        )
    losers = [name for name, change in comparison.costliest_classes.items() if change.ci95[1] < 0]
    if losers:
        details.append(f"Classes that lost clean accuracy: {', '.join(losers[:5])}. Color may be their label.")
    if comparison.unpaired:
        details.append(f"In one run only, so not compared: {', '.join(comparison.unpaired)}.")
    return details
