"""What a model's cameras will see: a range for each setting of the light and the camera."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from tintproof.errors import InputError, typed

Range = tuple[float, float]
ConditionsChoice = str | Mapping[str, Any]

DAYLIGHT = 6500.0  # The user's own photos count as taken in this light.


class Setting(NamedTuple):
    """An audit tries both ends of a range, and those `steps` that lie between."""

    neutral: float
    limits: Range
    steps: tuple[float, ...]


SETTINGS = {
    "kelvin": Setting(DAYLIGHT, (1000, 15000), (2500, 3000, 4000, 5000, DAYLIGHT, 10000)),
    "tint": Setting(0, (-0.05, 0.05), (0,)),
    "stops": Setting(0, (-10, 10), (-8, -6, -4, -3, -2, -1, 1, 2, 3, 4, 6, 8)),
    "gamma": Setting(1, (0.1, 10), (0.5, 0.75, 1.5, 2)),
    "hue": Setting(0, (-180, 180), (-120, -90, -60, -30, -15, -5, 5, 15, 30, 60, 90, 120)),
    "saturation": Setting(1, (0, 10), (0.25, 0.5, 0.75, 1.5, 2)),
    "leak": Setting(0, (0, 1), (0.1, 0.2, 0.4)),
    "stain": Setting(0, (0, 1), (0.1, 0.25, 0.5)),
}
# What the sweeps call their strengths, where that is not the setting's own name.
SETTING_OF = {"power": "gamma", "degrees": "hue", "factor": "saturation", "change": "stain"}

_ONE_SIDED = ("leak", "stain")  # Each is a largest amount, so its range starts at none.
_MOST_NOISE = 1


@dataclass(frozen=True)
class Conditions:
    """The defaults are the preset `everyday`. docs/conditions.md explains each setting."""

    kelvin: tuple[float, float] = (3000, 10000)
    tint: tuple[float, float] = (-0.015, 0.015)
    stops: tuple[float, float] = (-2, 2)
    gamma: tuple[float, float] = (0.5, 2)
    hue: tuple[float, float] = (-15, 15)
    saturation: tuple[float, float] = (0.5, 2)
    leak: tuple[float, float] = (0, 0.2)
    stain: tuple[float, float] = (0, 0)
    noise: float = 0.02  # The deviation of the sensor's shot noise at white. It shows as the light gets less.

    def __post_init__(self) -> None:
        for name, (low, high) in self.ranges.items():
            least, most = SETTINGS[name].limits
            if not least <= low <= high <= most:
                raise InputError(f"{name} must be between {least:g} and {most:g}, not {_range_text((low, high))}")
        if not 0 <= self.noise <= _MOST_NOISE:
            raise InputError(f"noise must be between 0 and {_MOST_NOISE}, not {self.noise:g}")

    def __str__(self) -> str:
        """The text with the fewest parts that `read_conditions` turns into these. A preset that covers them is best."""
        presets = sorted(PRESETS.items(), key=lambda item: not item[1].covers(self))
        spellings = [[name, *self._changes_to(preset)] for name, preset in presets]
        shortest = min([self._changes_to(NEUTRAL), *spellings], key=len)
        return ",".join(shortest)

    @property
    def ranges(self) -> dict[str, Range]:
        return {name: getattr(self, name) for name in SETTINGS}

    @property
    def varied_ranges(self) -> dict[str, Range]:
        return {name: ends for name, ends in self.ranges.items() if ends != NEUTRAL.ranges[name]}

    def strengths(self, name: str) -> tuple[float, ...]:
        low, high = self.ranges[name]
        return tuple(sorted({low, high, *(step for step in SETTINGS[name].steps if low < step < high)}))

    def covers(self, other: "Conditions") -> bool:
        """The user's own photos are always tested, so every range reaches to neutral."""
        for name, (low, high) in other.ranges.items():
            tested = (*self.ranges[name], SETTINGS[name].neutral)
            if low < min(tested) or high > max(tested):
                return False
        return other.noise <= self.noise

    def within(self, ranges: Mapping[str, Range]) -> "Conditions":
        """Narrowed to these ranges. A setting of which nothing is left becomes neutral."""
        narrowed: dict[str, Any] = {}
        for name in ranges.keys() & SETTINGS.keys():
            low, high = max(ranges[name][0], self.ranges[name][0]), min(ranges[name][1], self.ranges[name][1])
            narrowed[name] = (low, high) if low <= high else NEUTRAL.ranges[name]
        return replace(self, **narrowed)

    def scaled(self, factor: float) -> "Conditions":
        """With each end so many times as far from neutral, within its limits. Lamps and factors go by their ratio."""

        def moved(end: float, setting: Setting) -> float:
            neutral, (least, most), _ = setting
            return min(most, max(least, neutral * (end / neutral) ** factor if neutral else end * factor))

        ranges: dict[str, Any] = {
            name: tuple(moved(end, SETTINGS[name]) for end in ends) for name, ends in self.ranges.items()
        }
        return replace(self, **ranges)

    def halved(self) -> "Conditions":
        """With each end halfway to neutral."""
        halves: dict[str, Any] = {
            name: tuple(round((end + SETTINGS[name].neutral) / 2, 4) for end in ends)
            for name, ends in self.ranges.items()
        }
        return replace(self, **halves)

    def _changes_to(self, base: "Conditions") -> list[str]:
        changed = {name: ends for name, ends in self.ranges.items() if ends != base.ranges[name]}
        texts = [f"{name}={_range_text(ends[1:] if name in _ONE_SIDED else ends)}" for name, ends in changed.items()]
        return texts if self.noise == base.noise else [*texts, f"noise={typed(self.noise)}"]


NEUTRAL = Conditions(**{name: (each.neutral, each.neutral) for name, each in SETTINGS.items()})  # type: ignore[arg-type]
EVERYDAY = Conditions()

# How one camera's own processing differs from another's. docs/conditions.md has the sources of the presets.
_ANY_CAMERA = Conditions(tint=(-0.006, 0.006), gamma=(0.75, 1.5), hue=(-5, 5), saturation=(0.75, 1.5), leak=(0, 0.1))
PRESETS = {
    "everyday": EVERYDAY,
    "phone": replace(_ANY_CAMERA, kelvin=(5000, 7500), stops=(-1, 1)),
    "indoor": replace(_ANY_CAMERA, kelvin=(2700, DAYLIGHT), stops=(-2, 1)),
    "outdoor": replace(_ANY_CAMERA, kelvin=(5000, 12000), stops=(-2, 2)),
    "night": replace(_ANY_CAMERA, kelvin=(2000, DAYLIGHT), stops=(-4, 0), noise=0.05),
    "microscope": replace(_ANY_CAMERA, kelvin=(3000, DAYLIGHT), stops=(-1, 1), stain=(0, 0.3)),
}


def read_conditions(given: ConditionsChoice | Conditions, option: str = "--conditions") -> Conditions:
    """A preset, ranges, or both, as in `phone,stops=-3..1`. With ranges alone, what is not named stays neutral."""
    if isinstance(given, Conditions):
        return given
    try:
        entries = _entries(given)
        preset = str(entries.pop("preset", "")).lower()
        if preset and preset not in PRESETS:
            raise InputError(f"there is no preset '{preset}'. Choose from: {', '.join(PRESETS)}")
        conditions = replace(
            PRESETS.get(preset, NEUTRAL), **{name: _value(name, each) for name, each in entries.items()}
        )
    except InputError as error:
        raise InputError(f"{option} '{given!s:.80}': {error}.") from error
    if not conditions.varied_ranges:
        raise InputError(f"{option} '{given!s:.80}' changes nothing. Give a preset, or a range such as stops=-2..1.")
    return conditions


def _entries(given: ConditionsChoice) -> dict[str, Any]:
    if isinstance(given, Mapping):
        return {str(name).lower(): value for name, value in given.items()}
    if not isinstance(given, str):
        raise InputError("write them as text, such as 'phone,stops=-3..1'")
    entries = {}
    for part in filter(str.strip, given.split(",")):
        name, is_range, value = (each.strip() for each in part.lower().partition("="))
        name, value = (name, value) if is_range else ("preset", name)
        if name in entries:
            raise InputError(f"it has more than one {name}. Write each range as in kelvin=3000..6500, and one preset")
        entries[name] = value
    return entries


def _value(name: str, given: Any) -> Any:
    if name not in (names := [field.name for field in fields(Conditions)]):
        raise InputError(f"there is no setting '{name}'. Choose from: {', '.join(names)}")
    parts = given if isinstance(given, list | tuple) else str(given).split("..")
    try:
        numbers = sorted(float(str(part).strip().rstrip("kK°")) for part in parts)
    except ValueError:
        numbers = []
    if not 1 <= len(numbers) <= 2 or not all(map(math.isfinite, numbers)):
        raise InputError(f"{name} takes a number, or a range with two dots as in stops=-2..1, and not '{given}'")
    if name == "noise":
        return numbers[-1]
    return (min(0.0, numbers[0]) if name in _ONE_SIDED else numbers[0]), numbers[-1]


def _range_text(ends: tuple[float, ...]) -> str:
    return "..".join(map(typed, dict.fromkeys(ends)))
