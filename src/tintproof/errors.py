"""The error that users can act on, and the wording that its messages share."""

from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from typing import Any

from pydantic import ValidationError


class InputError(ValueError):
    """A file or option is wrong. The message names it and the remedy; the command line exits with 2."""


class UnreadableImage(InputError):
    """What --skip-unreadable leaves out. A missing extra is not that."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.args[0]} {self.problem}. Replace or remove it, or pass --skip-unreadable."


class NoSafeModel(RuntimeError):
    """Hardening found nothing that beats the original without harm, and wrote nothing. The command line exits with 1.

    `retry_with` holds the options, if any, with which it may find something.
    """

    def __init__(self, message: str, retry_with: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.retry_with = dict(retry_with or {})


class LostRank(RuntimeError):
    """Another process of a distributed job has ended. Its own error says why."""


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


def require_extra(extra: str, needed_by: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise InputError(f"{needed_by} needs tintproof's {extra} extra. In its folder, run: pip install '.[{extra}]'")


def require_at_least(least: int, **options: int | None) -> None:
    for name, value in options.items():
        if value is not None and value < least:
            raise InputError(f"--{name.replace('_', '-')} must be at least {least}, not {value}.")


def require_at_most(most: int, **options: int | None) -> None:
    for name, value in options.items():
        if value is not None and value > most:
            raise InputError(f"--{name.replace('_', '-')} can be at most {most:,}, not {value:,}.")


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """How stored settings differ from today's. Those that a later release adds do not count."""
    changes = []
    for name, old in before.items():
        new = now.get(name)
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            changes.append(differences(old, new))
        elif old != new:
            changes.append(f"{name} was {old!s:.40}, now {new!s:.40}")
    return "; ".join(list(filter(None, changes))[:4])


def is_out_of_memory(error: Exception) -> bool:
    """torch raises a RuntimeError for it, whose words depend on the device."""
    words = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError) or any(each in str(error) for each in words)
