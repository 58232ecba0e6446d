"""How much harm is tolerated, and where a model stays within that."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from tintproof.report.record import LevelScores, Measured, Scores, SweepResult, WeakClass
from tintproof.report.statistics import TAIL

Tone = Literal["good", "unclear", "bad"]

# Harm below these is tolerated: a drop in accuracy or, without labels, a flip rate.
TOLERATED_DROP = 0.02
TOLERATED_FLIPS = 0.05

# The sweeps whose working range leads a verdict.
LEADING_SWEEPS = ("white-balance", "exposure")

# One class may lose this many times what all may lose together, and at least this much.
_CLASS_ALLOWANCE, _LEAST_CLASS_LIMIT = 10, 0.2
# Too few images to prove anything, but too many failures to overlook.
_SUSPECT_IMAGES, _SUSPECT_HARM = 3, 0.75


class WorkingRange(NamedTuple):
    """The strengths around neutral at which the measured harm is tolerated. It is `sure` if their intervals are."""

    low: float
    high: float
    sure: bool


def tolerated(scores: Scores) -> float:
    return TOLERATED_FLIPS if scores.drop is None else TOLERATED_DROP


def tone_of(scores: Scores) -> Tone:
    """Bad or good only if the whole interval lies on that side of what is tolerated."""
    low, high = scores.harm[1]
    return "bad" if low > tolerated(scores) else "good" if high <= tolerated(scores) else "unclear"


def could_be_cleared(scores: Scores, images: int) -> bool:
    """Whether so many images would prove the harm tolerable, if none of them failed."""
    return bool(1 - TAIL ** (1 / images) <= tolerated(scores))


def class_limit(limit: float) -> float:
    return max(_LEAST_CLASS_LIMIT, _CLASS_ALLOWANCE * limit)


def tone_of_class(weak: WeakClass | None, limit: float) -> Tone:
    """A rare class can collapse while the mean hardly moves. `limit` is the one on the mean."""
    if weak is None or weak.harm[0] <= class_limit(limit):
        return "good"
    if weak.harm[1][0] > class_limit(limit):
        return "bad"
    is_suspect = weak.harm[0] >= _SUSPECT_HARM and round(weak.harm[0] * weak.images) >= _SUSPECT_IMAGES
    return "unclear" if is_suspect else "good"


def tone_of_attack(result: Measured) -> Tone:
    """Over all of its strengths and classes."""
    tones = {tone_of(result), tone_of_class(result.weakest_class, tolerated(result))}
    if result.sweep and any(tone_of(level) != "good" for level in result.sweep.levels):
        tones.add("unclear")
    return "bad" if "bad" in tones else "unclear" if "unclear" in tones else "good"


def rays(sweep: SweepResult) -> Iterator[list[int]]:
    """The levels on either side of neutral along the sweep's first setting, from the mildest outward."""
    if not sweep.neutral:
        return
    (setting, center), *others = sweep.neutral.items()
    offsets = {
        at: level.position[setting] - center
        for at, level in enumerate(sweep.levels)
        if all(level.position[name] == neutral for name, neutral in others)
    }
    for side in (-1, 1):
        yield sorted((at for at in offsets if offsets[at] * side > 0), key=lambda at: abs(offsets[at]))


def within_tolerance(sweep: SweepResult, ray: list[int]) -> list[LevelScores]:
    """The ray's levels up to the first whose measured harm is too much."""
    levels = [sweep.levels[at] for at in ray]
    return levels[: next((at for at, level in enumerate(levels) if level.harm[0] > tolerated(level)), None)]


def working_range(sweep: SweepResult) -> WorkingRange | None:
    if not any(sides := list(rays(sweep))):
        return None
    setting, center = next(iter(sweep.neutral.items()))
    below, above = (within_tolerance(sweep, ray) for ray in sides)
    low, high = (side[-1].position[setting] if side else center for side in (below, above))
    if below or above:
        return WorkingRange(low, high, all(tone_of(side[-1]) == "good" for side in (below, above) if side))
    # To hold only at neutral is a claim about the mildest strengths.
    return WorkingRange(low, high, all(tone_of(sweep.levels[ray[0]]) == "bad" for ray in sides if ray))
