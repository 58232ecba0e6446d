"""Numbers as people read them. The terminal, the pages and the verdicts share these."""

import math

from tintproof.report.record import Interval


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
