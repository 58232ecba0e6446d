"""The result of comparing two runs, and what it means."""

from typing import Literal, NamedTuple

from pydantic import Field

from tintproof.report.figures import count, percent, points, span
from tintproof.report.record import Example, Interval, Provenance, Record, Verdict, View
from tintproof.report.tolerance import Tone
from tintproof.runtime.text import plain

_MOST_NAMED = 3


class Summary(NamedTuple):
    """What leads a page that is not an audit's."""

    tone: Tone
    headline: str
    details: list[str]
    advice: str
    command: str | None = None


class Change(Record):
    """`change` is after minus before, and `ci95` its paired interval."""

    images: int
    before: float
    before_ci95: Interval
    after: float
    after_ci95: Interval
    change: float
    ci95: Interval
    joint_ci95: Interval  # Holds at once for all of a sweep's strengths, or for all classes.


class Retest(Record):
    """An image that broke the first model, and what the second makes of it under the same shift."""

    condition: str
    example: Example
    after: View
    is_fixed: bool


class Comparison(Record):
    before: Provenance = Field(repr=False)
    after: Provenance = Field(repr=False)
    images: int
    measure: Literal["accuracy", "score", "flip_rate"]
    score_name: str = "accuracy"
    clean: Change | None
    clean_per_class: dict[str, Change] = Field(repr=False)
    # How often the two models disagree on clean images. None if their classes differ.
    clean_answers_changed: float | None
    clean_answers_changed_ci95: Interval | None
    # A sweep has each model at its own worst strength, as in an audit. Its strengths are also given one by one.
    attacks: dict[str, Change]
    levels: dict[str, dict[str, Change]] = Field(repr=False)
    # After minus before, for what else the task measures under each attack, as means over its strengths.
    further: dict[str, dict[str, float]] = Field(repr=False)
    unpaired: list[str]
    verdicts: tuple[Verdict, Verdict] = Field(repr=False)
    retests: list[Retest] = Field(repr=False)

    def __repr__(self) -> str:
        summary = summary_of_change(self)
        return "\n".join(plain(line).plain for line in (summary.headline, *summary.details))

    __str__ = __repr__

    def _repr_html_(self) -> str:
        from tintproof.report.page import comparison_page, in_a_frame  # They are views of this module.

        return in_a_frame(comparison_page(self))

    def tone_of(self, change: Change) -> Tone:
        """Good or bad only if the interval excludes zero."""
        low, high = change.joint_ci95
        if low <= 0 <= high:
            return "unclear"
        return "good" if (low > 0) == (self.measure != "flip_rate") else "bad"

    def conditions_of(self, key: str) -> dict[str, Change]:
        levels = {f"{key} at {label}": change for label, change in self.levels.get(key, {}).items()}
        return levels or {key: self.attacks[key]}

    def conditions_that(self, tone: Tone) -> dict[str, Change]:
        """Every attack and strength with this tone, from the largest change down."""
        found = [
            each for key in self.attacks for each in self.conditions_of(key).items() if self.tone_of(each[1]) == tone
        ]
        return dict(sorted(found, key=lambda item: -abs(item[1].change)))

    @property
    def costliest_classes(self) -> dict[str, Change]:
        return dict(sorted(self.clean_per_class.items(), key=lambda item: (item[1].change, item[1].ci95[1])))


def summary_of_change(comparison: Comparison) -> Summary:
    clean = comparison.clean and comparison.tone_of(comparison.clean)

    def where(tone: Tone) -> list[str]:
        names = list(comparison.conditions_that(tone))
        named = _MOST_NAMED if tone == "bad" or len(names) <= _MOST_NAMED else 1
        rest = f", and {count(len(names) - named, 'more condition')}" if len(names) > named else ""
        under = [f"under {'; '.join(names[:named])}{rest}"] if names else []
        return ["on clean images", *under] if clean == tone else under

    harmed, helped = where("bad"), where("good")
    details = _details(comparison)

    if harmed:
        gain = f", and better {' and '.join(helped)}" if helped else ""
        advice = "Weigh the loss against the gain before you ship it." if helped else "Keep the first model."
        return Summary("bad", f"The model got worse {' and '.join(harmed)}{gain}.", details, advice)
    if helped:
        advice = "Check the cost on clean images, then ship it."
        if comparison.verdicts[1].outcome == "breaks":
            advice = (
                "It still breaks under some shifts. Check that your cameras stay clear of those before you ship it."
            )
        return Summary("good", f"The model got better {' and '.join(helped)}.", details, advice)
    headline = f"{count(comparison.images, 'image')} show no clear difference between the models."
    return Summary("unclear", headline, details, "Compare on more images to see smaller changes.")


def _details(comparison: Comparison) -> list[str]:
    def sentence(subject: str, change: Change) -> str:
        return (
            f"{subject} went from {percent(change.before)} to {percent(change.after)}: "
            f"{points(change.change, signed=True)} points (95% interval {span(change.ci95, signed=True)})."
        )

    conditions = [each for key in comparison.attacks for each in comparison.conditions_of(key).items()]
    name, largest = max(conditions, key=lambda item: abs(item[1].change))
    details = [sentence(f"Under {name}, {comparison.score_name if comparison.clean else 'the flip rate'}", largest)]
    if comparison.clean:
        details.append(sentence(f"Clean {comparison.score_name}", comparison.clean))
    elif comparison.clean_answers_changed is not None and comparison.clean_answers_changed_ci95:
        details.append(
            f"The models disagree on {percent(comparison.clean_answers_changed)} of the clean images "
            f"(95% interval {span(comparison.clean_answers_changed_ci95)}). "
            f"Without labels, {comparison.score_name} is unknown."
        )
    losers = [name for name, change in comparison.costliest_classes.items() if change.joint_ci95[1] < 0]
    if losers:
        details.append(
            f"Classes that lost clean {comparison.score_name}: {', '.join(losers[:5])}. Color may be their label."
        )
    if comparison.unpaired:
        details.append(f"In one run only, so not compared: {', '.join(comparison.unpaired)}.")
    return details
