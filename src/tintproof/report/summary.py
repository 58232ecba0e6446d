"""What a comparison of two runs means, in plain words."""

from tintproof.report.schema import Changes, Figures, Rating, Summary
from tintproof.report.verdict import worst_condition
from tintproof.report.wording import count, listed, percent, points, span, under
from tintproof.stats.figures import MEAN
from tintproof.stats.scores import Change

_MOST_NAMED = 3


def summary_of_change(comparison: Changes) -> Summary:
    clean = comparison.clean and comparison.rating_of(comparison.clean)

    def where(rating: Rating) -> list[str]:
        names = [comparison.in_words[name] for name in comparison.conditions_that(rating, comparison.leading)]
        named = _MOST_NAMED if rating == "bad" or len(names) <= _MOST_NAMED else 1
        rest = f", and under {count(len(names) - named, 'more condition')}" if len(names) > named else ""
        shifted = [f"{'; '.join(names[:named])}{rest}"] if names else []
        return ["on clean images", *shifted] if clean == rating else shifted

    harmed, helped = where("bad"), where("good")
    details = _details(comparison)

    if harmed:
        gain = f", and better {' and '.join(helped)}" if helped else ""
        advice = "Weigh the loss against the gain before you ship it." if helped else "Keep the first model."
        return Summary("bad", f"The model got worse {' and '.join(harmed)}{gain}.", details, advice)
    if helped:
        return _about_a_gain(comparison, f"The model got better {' and '.join(helped)}", details)
    headline = f"{count(comparison.images, 'image')} show no clear difference between the models."
    return Summary("unclear", headline, details, "Compare on more images to see smaller changes.")


def improvement(before: Figures, comparison: Changes) -> str | None:
    """What a hardened model does better where the original did worst, if that is proved."""
    worst = worst_condition(before.decisive)
    if worst is None or worst.key not in comparison.attacks:
        return None
    change = comparison.levels[worst.key].get(worst.level.label) if worst.level else comparison.attacks[worst.key]
    if change is None or comparison.rating_of(change) != "good":
        return None
    verb = f"raised its {comparison.score_name}" if comparison.clean else "cut the answers that change"
    return f"Hardening {verb} {under(worst)}, from {change.before:.0%} to {change.after:.0%}."


def _about_a_gain(comparison: Changes, gain: str, details: list[str]) -> Summary:
    """Only a model that holds is good news without a catch."""
    after = comparison.verdicts[1]
    if after.outcome == "holds":
        return Summary("good", f"{gain}. It now holds.", details, "Check the cost on clean images, then ship it.")
    if after.outcome == "breaks":
        return Summary("unclear", f"{gain}. It still breaks.", details, "Its own report says where it can be used.")
    return Summary(
        "unclear", f"{gain}.", details, "That it holds is not proved. Its own report says what would decide."
    )


def _details(comparison: Changes) -> list[str]:
    def sentence(subject: str, change: Change) -> str:
        sample = f" on {count(change.images, 'image')}" if change.images < comparison.images else ""
        return (
            f"{subject} went from {percent(change.before)} to {percent(change.after)}{sample}: "
            f"{points(change.change, signed=True)} points (95% interval {span(change.ci95, signed=True)})."
        )

    conditions = [each for key in comparison.leading for each in comparison.conditions_of(key).items()]
    # By the end of the interval that is nearer to zero, since the largest estimate may rest on a few images.
    name, largest = max(conditions, key=lambda item: (max(item[1].ci95[0], -item[1].ci95[1], 0), abs(item[1].change)))
    measure = comparison.score_name if comparison.clean else "the flip rate"
    where = comparison.in_words[name]
    details = [sentence(f"{where[0].upper()}{where[1:]}, {measure}", largest)] if name != MEAN else []
    if mean := comparison.attacks.get(MEAN):
        details.append(sentence(f"As a mean over the conditions, {measure}", mean))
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
    leading = comparison.conditions_that("bad", comparison.leading)
    if others := [name for name in comparison.conditions_that("bad") if name not in leading]:
        details.append(f"Beyond what cameras do, it got worse under {listed(others)}.")
    if comparison.unpaired:
        details.append(f"In one run only, so not compared: {', '.join(comparison.unpaired)}.")
    return details
