"""The error that users can act on, and the wording that its messages share."""

from collections.abc import Iterable

from pydantic import ValidationError


class InputError(ValueError):
    """A file or option is wrong. The message names it and the remedy; the command line exits with 2."""


def some(names: Iterable[object], most: int = 5) -> str:
    """List the first few names, and count the rest."""
    quoted = [f"'{name}'" for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def typed(value: object) -> str:
    """A setting's value as a user would type it."""
    if isinstance(value, tuple | list):
        return "/".join(map(typed, value))
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def reason(error: BaseException) -> str:
    """Reduce another library's error to one line that fits inside a message of ours."""
    if isinstance(error, ValidationError):
        return "; ".join(
            ": ".join([*map(str, problem["loc"][:2]), problem["msg"].removeprefix("Value error, ")])
            for problem in error.errors()[:3]
        )
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def require_at_least(least: int, **options: int | None) -> None:
    for name, value in options.items():
        if value is not None and value < least:
            raise InputError(f"--{name.replace('_', '-')} must be at least {least}, not {value}.")
