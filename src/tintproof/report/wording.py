"""Shifts in the words of someone who owns a camera."""

from tintproof.report.record import LevelScores, Measured
from tintproof.report.tolerance import WorkingRange

# Each is the name for light up to that temperature.
_LAMPS = ((3400, "warm bulbs"), (5200, "warm light"), (7200, "daylight"), (float("inf"), "blue shade"))
_RANGES = {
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
            lamp = next(lamp for hottest, lamp in _LAMPS if kelvin <= hottest)
            cast = ", green tint" if tint > 0 else ", magenta tint" if tint < 0 else ""
            return f"under {lamp} ({kelvin:g} K{cast})"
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


def bug(key: str, result: Measured) -> str:
    """What follows `If your code`."""
    label = result.sweep.worst_level.label if result.sweep else ""
    return _BUGS[result.name].format(label) if result.name in _BUGS else f"causes {key} {label}".strip()


def _stops(count: float) -> str:
    return "one stop" if count == 1 else f"{count:g} stops"
