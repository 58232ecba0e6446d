"""The working range: the widest span of each setting within which no tested condition does too much harm."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from tintproof.conditions import SETTING_OF, Range
from tintproof.stats.figures import Condition, Measured, conditions_in

LEADING_SETTINGS = ("kelvin", "stops")  # Those that owners of cameras meet most, and can look up.

# Where several settings do harm only together, these give way. A tint is a lamp's by-product, and comes last.
_LAST_TO_GIVE_WAY = "tint"


class WorkingRange(NamedTuple):
    """`inside` are the conditions within the ranges, and `beyond` those whose harm ended one."""

    ranges: dict[str, Range]
    inside: list[Condition]
    beyond: list[Condition]

    @property
    def edges(self) -> list[Condition]:
        """The conditions on which the ranges of the leading settings rest."""
        alone = [(each, settings) for each in self.inside if len(settings := departures(each)) == 1]
        ends = [each for each, settings in alone for name, (at, _) in settings.items() if at in self.ranges[name]]
        return [each for each in (*ends, *self.beyond) if departures(each).keys() & set(LEADING_SETTINGS)]


def working_range(results: Mapping[str, Measured], is_harmful: Callable[[Condition], bool]) -> WorkingRange:
    """Each harmful condition is cut off, those of a single setting first, and the mild before the strong."""
    conditions = [each for each in conditions_in(results) if departures(each)]
    tested: dict[str, set[float]] = {}
    for condition in conditions:
        for setting, (strength, neutral) in departures(condition).items():
            tested.setdefault(setting, {neutral}).add(strength)

    def is_inside(condition: Condition) -> bool:
        return all(strength in tested[setting] for setting, (strength, _) in departures(condition).items())

    def mildness(condition: Condition) -> tuple[int, float]:
        distances = [abs(strength - neutral) for strength, neutral in departures(condition).values()]
        return len(distances), sum(distances)

    beyond = []
    for condition in sorted(conditions, key=mildness):
        if is_inside(condition) and is_harmful(condition):
            beyond.append(condition)
            settings = departures(condition)
            for setting in [each for each in settings if each != _LAST_TO_GIVE_WAY] or settings:
                strength, neutral = settings[setting]
                tested[setting] = {each for each in tested[setting] if (each - strength) * (strength - neutral) < 0}
    ranges = {setting: (min(strengths), max(strengths)) for setting, strengths in tested.items()}
    return WorkingRange(ranges, list(filter(is_inside, conditions)), beyond)


def departures(condition: Condition) -> dict[str, tuple[float, float]]:
    """For each setting that is not neutral, its strength and its neutral one."""
    sweep, level = condition.result.sweep, condition.level
    if not sweep or not level:
        return {}
    pairs = {SETTING_OF.get(name, name): (level.position[name], neutral) for name, neutral in sweep.neutral.items()}
    return {setting: pair for setting, pair in pairs.items() if pair[0] != pair[1]}
