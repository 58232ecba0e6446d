"""Shifts in the words of someone who owns a camera."""

from collections.abc import Iterator

from tintproof.report.record import LevelScores, Measured, PhysicalShift, Scores
from tintproof.report.tolerance import WorkingRange

_DAYLIGHT = 6500
# Each is the name for light up to that temperature.
_LAMPS = ((3400, "warm bulbs"), (5200, "warm light"), (7200, "daylight"), (float("inf"), "blue shade"))
_RANGES = {
    "channel-gains": "plain gains of {:g} K to {:g} K",
    "gamma": "gamma {:g} to {:g}",
    "hue": "hue {:+zg}° to {:+zg}°",
    "saturation": "saturation {:g} to {:g}",
}
_BUGS = {
    "bgr": "swaps red and blue",
    "grayscale": "turns images gray",
    "channel-order": "orders the channels {}",
    "video-range": "decodes video as {}",
}


def condition(key: str, name: str, level: LevelScores | None) -> str:
    """Such as `under warm bulbs (3000 K)`."""
    match name, level.position if level else {}:
        case "white-balance", {"kelvin": kelvin, "tint": tint}:
            cast = ", green tint" if tint > 0 else ", magenta tint" if tint < 0 else ""
            return f"under {_lamp(kelvin)} ({kelvin:g} K{cast})"
        case "channel-gains", {"kelvin": kelvin}:
            return f"under {_lamp(kelvin)} ({kelvin:g} K, as plain gains)"
        case "field", _:
            return "under the field's shift"
        case "exposure", {"stops": stops}:
            return f"at {_stops(abs(stops))} too {'bright' if stops > 0 else 'dark'}"
        case "gamma", {"power": power}:
            return f"with a {'darker' if power > 1 else 'lighter'} tone curve (gamma {power:g})"
        case "hue", {"degrees": degrees}:
            return f"with hues off by {degrees:+g}°"
        case "saturation", {"factor": factor}:
            return f"with {'vivid' if factor > 1 else 'faded'} colors (saturation {factor:g})"
        case "camera-matrix", {"leak": leak}:
            return f"with another sensor (leak {leak:g})"
    return f"under {key} at {level.label}" if level else f"under {key}"


def worst_condition(key: str, result: Measured) -> str:
    return condition(key, result.name, result.sweep.worst_level if result.sweep else None)


def extent(name: str, setting: str, found: WorkingRange) -> str:
    """Such as `from 4000 K to 10000 K`. It may be empty, if there is no range to speak of."""
    low, high, _ = found
    if name == "white-balance":
        return f"from {low:g} K to {high:g} K" if low < high else "only in daylight"
    if name == "exposure" and low == -high:
        return f"within {_stops(high)}" if high else "only at the right exposure"
    if name == "exposure":
        return f"from {low:+zg} to {high:+zg} stops".replace("+0 ", "0 ")
    if low == high:
        return ""
    return _RANGES.get(name, f"{name} {setting} {{:g}} to {{:g}}").format(low, high).replace("+0°", "0°")


def fall(scores: Scores, score_name: str) -> str:
    if scores.score is None:
        return f"{scores.flip_rate:.0%} of the answers change"
    return f"{score_name} falls from {scores.score + scores.harm[0]:.0%} to {scores.score:.0%}"


def bug(key: str, result: Measured) -> str:
    """What follows `If your code`."""
    label = result.sweep.worst_level.label if result.sweep else ""
    return _BUGS[result.name].format(label) if result.name in _BUGS else f"causes {key} {label}".strip()


def field_shift(shift: PhysicalShift) -> str:
    """Such as `about 1200 K warmer, half a stop darker`."""
    parts = list(_noticeable(shift))
    return f"about {', '.join(parts)}" if parts else "only slightly different in color"


def _noticeable(shift: PhysicalShift) -> Iterator[str]:
    if abs(warming := round(_DAYLIGHT - shift.kelvin, -2)) >= 200:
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


def _lamp(kelvin: float) -> str:
    return next(lamp for hottest, lamp in _LAMPS if kelvin <= hottest)


def _stops(count: float) -> str:
    return {0.5: "half a stop", 1: "one stop"}.get(count, f"{count:g} stops")
