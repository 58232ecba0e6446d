"""Numbers and shifts in the words of someone who owns a camera. The terminal, the pages and the verdicts share them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tintproof.conditions import DAYLIGHT, Range
from tintproof.report.schema import FieldLight, PhysicalShift
from tintproof.stats.figures import MEAN, Condition, Interval, LevelScores, name_of
from tintproof.stats.limits import LEADING_SETTINGS

_MOST_LISTED = 3
# Each is the name for light up to that temperature.
_LAMPS = ((3400, "warm bulbs"), (5200, "warm light"), (7200, "daylight"), (float("inf"), "blue shade"))
_BUGS = {
    "bgr": "swaps red and blue",
    "grayscale": "turns images gray",
    "channel-order": "orders the channels {}",
    "video-range": "decodes video as {}",
}


def points(value: float, signed: bool = False) -> str:
    """A fraction in percentage points, without the minus sign that rounding can leave on zero."""
    return f"{value * 100:+z.1f}" if signed else f"{value * 100:z.1f}"


def percent(value: float) -> str:
    return f"{points(value)}%"


def span(interval: Interval, signed: bool = False) -> str:
    return f"{points(interval[0], signed)} to {points(interval[1], signed)}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def capitalized(name: str) -> str:
    """At the start of a title. A name with capitals of its own, such as mAP, stays as it is."""
    return name.capitalize() if name.islower() else name


def duration(seconds: float) -> str:
    unit, length = ("day", 86_400) if seconds > 172_800 else ("hour", 3600) if seconds > 7200 else ("minute", 60)
    return count(math.ceil(seconds / length), unit)


def listed(names: list[str]) -> str:
    """Such as `a, b, c and 4 more`."""
    shown = names if len(names) <= _MOST_LISTED + 1 else [*names[:_MOST_LISTED], f"{len(names) - _MOST_LISTED} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def under(condition: Condition) -> str:
    """Such as `under warm bulbs (3000 K)`."""
    return under_level(condition.key, condition.result.name, condition.level)


def under_level(key: str, name: str, level: LevelScores | None) -> str:
    match name, level.position if level else {}:
        case "white-balance", {"kelvin": kelvin, "tint": tint}:
            return f"under {_light(kelvin, tint)}"
        case "corners", {"kelvin": kelvin, "tint": tint, "stops": stops}:
            return f"under {_light(kelvin, tint)}, {_exposure(stops)}"
        case "channel-gains", {"kelvin": kelvin}:
            return f"under {_lamp(kelvin)} ({kelvin:g} K, as plain gains)"
        case "field", _:
            return "under the field's shift"
        case "exposure", {"stops": stops}:
            return f"at {_exposure(stops)}"
        case "gamma", {"power": power}:
            return f"with a {'darker' if power > 1 else 'lighter'} tone curve (gamma {power:g})"
        case "hue", {"degrees": degrees}:
            return f"with hues off by {degrees:+g}°"
        case "saturation", {"factor": factor}:
            return f"with {'vivid' if factor > 1 else 'faded'} colors (saturation {factor:g})"
        case "camera-matrix", {"leak": leak}:
            return f"with another sensor (channels mixed by up to {leak:.0%})"
        case "stain", {"change": change}:
            return f"with up to {change:.0%} more or less stain"
    if name == MEAN:
        return "with all settings changed at random"
    return f"under {name_of(key, level.label if level else None)}"


def caption(name: str, strength: str | None) -> str:
    """A strength in a few words that stand on their own, such as `hue +15°`."""
    if strength is None:
        return name
    return f"{name} {strength.split()[-1]}" if name in ("gamma", "hue", "saturation") else strength


def extent(ranges: Mapping[str, Range], also: Iterable[str] = ()) -> str:
    """Such as `from 4000 K to 10000 K and within 2 stops`. Without either, it names the other settings."""
    leading = [setting for setting in LEADING_SETTINGS if setting in ranges]
    parts = [_extent_of(setting, *ranges[setting]) for setting in dict.fromkeys([*(leading or ranges), *also])]
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def _extent_of(setting: str, low: float, high: float) -> str:
    if setting == "kelvin":
        if low == high:
            return "only in your photos' own light" if low == DAYLIGHT else f"at {low:g} K"
        return f"from {low:g} K to {high:g} K"
    if setting == "stops" and low == -high:
        return f"within {_stops(high)}" if high else "only at the right exposure"
    if setting == "stops":
        return f"from {low:+zg} to {high:+zg} stops".replace("+0 ", "0 ")
    if low == high:
        return f"with no change of {setting}"
    return f"with {setting} from {low:g} to {high:g}"


def bug(condition: Condition) -> str:
    """What follows `If your code`."""
    name, label = condition.result.name, condition.level.label if condition.level else ""
    return _BUGS[name].format(label) if name in _BUGS else f"causes {condition.key} {label}".strip()


def field_lights(lights: Sequence[FieldLight]) -> str:
    photos = count(sum(light.photos for light in lights), "field photo")
    if not any(light.shift for light in lights):
        return f"No shift found in the {photos}."
    shifts = [field_shift(light.shift) if light.shift else "like your own" for light in lights]
    if len(lights) == 1:
        return f"The {photos} are {shifts[0]}."
    parts = "; ".join(f"{light.photos} are {shift}" for light, shift in zip(lights, shifts, strict=True))
    return f"The {photos} show {len(lights)} lights: {parts}."


def field_shift(shift: PhysicalShift) -> str:
    """Such as `about 1200 K warmer, half a stop darker`."""
    parts = list(_noticeable(shift))
    return f"about {', '.join(parts)}" if parts else "only slightly different in color"


def _noticeable(shift: PhysicalShift) -> Iterator[str]:
    if abs(warming := round(DAYLIGHT - shift.kelvin, -2)) >= 200:
        yield f"{abs(warming):.0f} K {'warmer' if warming > 0 else 'cooler'}"
    if abs(shift.tint) >= 0.004:
        yield f"{abs(shift.tint):.3f} Duv more {'green' if shift.tint > 0 else 'magenta'}"
    if abs(shift.stops) >= 0.15:
        yield f"{_stops(round(abs(shift.stops), 1))} {'brighter' if shift.stops > 0 else 'darker'}"
    if abs(shift.power - 1) >= 0.07:
        yield f"{'darker' if shift.power > 1 else 'lighter'} in the shadows (gamma {shift.power:g})"
    if abs(shift.factor - 1) >= 0.1:
        yield f"{abs(shift.factor - 1):.0%} {'more' if shift.factor > 1 else 'less'} saturated"
    if abs(shift.degrees) >= 4:
        yield f"{shift.degrees:+.0f}° off in hue"
    if abs(shift.haze) >= 0.02:
        yield f"{abs(shift.haze) * 255:.0f} levels {'lighter' if shift.haze > 0 else 'deeper'} in the blacks"


def _light(kelvin: float, tint: float) -> str:
    cast = ", green tint" if tint > 0 else ", magenta tint" if tint < 0 else ""
    return f"{_lamp(kelvin)} ({kelvin:g} K{cast})"


def _exposure(stops: float) -> str:
    return f"{_stops(abs(stops))} too {'bright' if stops > 0 else 'dark'}"


def _lamp(kelvin: float) -> str:
    return next(lamp for hottest, lamp in _LAMPS if kelvin <= hottest)


def _stops(count: float) -> str:
    return {0.5: "half a stop", 1: "one stop"}.get(count, f"{count:g} stops")
