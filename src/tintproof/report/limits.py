"""The limits that a gate holds a run to, as users type them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from tintproof.errors import InputError, some

Share = float | str
LimitChoice = Share | Sequence[Share] | Mapping[str, Share] | None

_EVERY_ATTACK = ""


def read_share(option: str, given: Share, ceiling: bool = False) -> float:
    """Read `5%`, `0.05`, or a bare number above 1 as a percentage."""
    text = str(given).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = float("nan")
    if not 0 <= number <= 100:
        raise InputError(f"{option} takes a share such as 5% or 0.05, not '{given}'.")
    if text.endswith("%") or number > 1:
        return number / 100
    # As a fraction, such a ceiling would pass nearly any model, when a small one was probably meant.
    if ceiling and number >= 0.5:
        raise InputError(f"{option} {text} is ambiguous. Write {number:g}% or {number * 100:g}%.")
    return number


@dataclass(frozen=True)
class Limit:
    """One option's limits, each for all attacks, for a scope or kind, or for an attack by name or key."""

    option: str
    shares: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def read(cls, option: str, given: LimitChoice, ceiling: bool) -> Self:
        if isinstance(given, Mapping):
            pairs = list(given.items())
        else:
            entries = [given] if isinstance(given, int | float | str) else list(given or ())
            pairs = [(scope.strip(), share) for scope, _, share in (str(entry).rpartition("=") for entry in entries)]
        return cls(option, {scope: read_share(option, share, ceiling) for scope, share in pairs})

    def require_known(self, scopes: Sequence[str]) -> None:
        """A mistyped name must not quietly check nothing."""
        if unknown := [scope for scope in self.shares if scope not in (_EVERY_ATTACK, *scopes)]:
            raise InputError(
                f"{self.option} names {some(unknown)}, but this run has {some(dict.fromkeys(scopes), 12)}."
            )

    def for_attack(self, *names: str) -> float | None:
        """The limit under the first of these names that has one, from the most specific to the least."""
        return next((self.shares[scope] for scope in (*names, _EVERY_ATTACK) if scope in self.shares), None)
