"""Attacks by name, and the `name:setting=value,...` text that users type."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from pydantic import TypeAdapter, ValidationError

from tintproof.attacks.adversarial import FGSM, PGD, Noise, OnePixel, RandomPixel
from tintproof.attacks.base import Attack
from tintproof.attacks.camera import CameraMatrix, ChannelGains, Exposure, Gamma, Hue, Saturation, WhiteBalance
from tintproof.attacks.ccp import CCPFixed, CCPVariable
from tintproof.attacks.channels import BGR, Grayscale, Identity
from tintproof.attacks.color_searches import CCPWorst, HSVSearch, MixSearch, UniversalMix
from tintproof.attacks.domains import Stain, Underwater
from tintproof.attacks.field import FieldShift
from tintproof.attacks.pipeline import ChannelOrder, VideoRange
from tintproof.errors import InputError, reason, require_at_least, require_at_most, typed

_Group = tuple[type[Attack], ...]
_SCHEMES: _Group = (CCPVariable, CCPFixed)
_QUICK: _Group = (*_SCHEMES, Grayscale, BGR)
_EVERYDAY: _Group = (
    WhiteBalance,
    ChannelGains,
    Exposure,
    Gamma,
    Hue,
    Saturation,
    ChannelOrder,
    CameraMatrix,
    VideoRange,
)
_STANDARD: _Group = (*_QUICK, *_EVERYDAY, CCPWorst, MixSearch)
_CAMERA: _Group = (WhiteBalance, ChannelGains, Exposure, Gamma, Hue, Saturation, CameraMatrix)
_COMPARISONS: _Group = (FGSM, PGD, OnePixel, Noise, RandomPixel)
_FULL: _Group = (*_STANDARD, Identity, Stain, Underwater, UniversalMix, HSVSearch, *_COMPARISONS)

ATTACKS = {attack.name: attack for attack in _FULL}
SUITES = {
    suite: [attack.name for attack in group]
    for suite, group in (
        ("quick", _QUICK),
        ("camera", _CAMERA),
        ("standard", _STANDARD),
        ("paper", _SCHEMES + _COMPARISONS),
        ("full", _FULL),
    )
}
DEFAULT_SUITE = "standard"

# These suites are there to reach a verdict, and spend passes only while that is open.
_VERDICT_SUITES = ("standard", "camera")
# In them, sweeps keep to the errors that cameras make. On their own they go further.
_WITHIN_REACH_OF_CAMERAS = {
    "hue": Hue((-15, -5, 5, 15)),
    "saturation": Saturation((0.5, 0.75, 1.5, 2)),
    "camera-matrix": CameraMatrix((0.1, 0.2)),
}
MOST_TRIALS = 1000

AttackChoice = str | Attack | Sequence[str | Attack] | Mapping[str, Attack]


@dataclass(frozen=True)
class Shifts:
    """Which attacks to run.

    Attributes:
        attacks: Names such as `"ccp-variable:scale=1,bias=30"`, or Attack objects. They add to `suite`.
        trials: Full passes for each random attack; the paper makes 30. The default spends about one.
        scale: For attacks given by name that have this setting. Likewise `bias`.
        full_budget: Give each of a suite's attacks its whole sample, with no early stopping.
    """

    attacks: AttackChoice | None = None
    suite: str | None = None
    trials: int | None = None
    scale: float | None = None
    bias: float | None = None
    full_budget: bool = False

    def __post_init__(self) -> None:
        require_at_least(1, trials=self.trials)
        require_at_most(MOST_TRIALS, trials=self.trials)

    def resolve(self) -> dict[str, Attack]:
        chosen = resolve_attacks(self.attacks, self.suite, self.scale, self.bias)
        return chosen | {key: each for key, each in _WITHIN_REACH_OF_CAMERAS.items() if key in self._for_the_verdict}

    @property
    def economical(self) -> set[str]:
        """The keys of the attacks that get only as many images as the verdict needs."""
        repeated = {scheme.name for scheme in _SCHEMES if self.trials}
        return set() if self.full_budget else self._for_the_verdict - repeated

    @property
    def _for_the_verdict(self) -> set[str]:
        suite = self.suite or (None if self.attacks else DEFAULT_SUITE)
        if suite is None or suite not in _VERDICT_SUITES:
            return set()
        return set(SUITES[suite]) - set(resolve_attacks(self.attacks) if self.attacks else ())


def parse_attack(text: str, defaults: Mapping[str, float] | None = None) -> Attack:
    """Build the attack that `text` names. `defaults` fill the settings that it has and `text` leaves out."""
    name, _, pairs = (part.strip() for part in text.partition(":"))
    if name == FieldShift.name:
        raise InputError("The attack 'field' is measured from photos. Pass them as --field PHOTOS.")
    if name not in ATTACKS:
        raise InputError(f"There is no attack '{name}'. Choose from: {', '.join(ATTACKS)}.")
    known = {
        field.name: field.default for field in sorted(fields(ATTACKS[name]), key=lambda field: field.kw_only is True)
    }
    settings: dict[str, object] = {key: value for key, value in (defaults or {}).items() if key in known}
    for pair in filter(str.strip, pairs.split(",")):
        key, _, value = (part.strip() for part in pair.partition("="))
        if key not in known or not value:
            remedy = (
                f"Write setting=value, or a/b/c for several, with: {', '.join(known)}"
                if known
                else "It has no settings"
            )
            raise InputError(f"Attack '{text}' cannot take '{pair.strip()}'. {remedy}.")
        settings[key] = [each.strip() for each in value.split("/")] if isinstance(known[key], tuple) else value
    try:
        return TypeAdapter(ATTACKS[name]).validate_python(settings)
    except ValidationError as error:
        raise InputError(f"Attack '{text:.60}': {reason(error)}.") from error


def resolve_attacks(
    attacks: AttackChoice | None = None, suite: str | None = None, scale: float | None = None, bias: float | None = None
) -> dict[str, Attack]:
    """Return a suite's attacks and the named ones, each under its key in the report."""
    if isinstance(attacks, Mapping):
        return (resolve_attacks(None, suite, scale, bias) if suite else {}) | dict(attacks)
    chosen = [attacks] if isinstance(attacks, str | Attack) else list(attacks or [])
    if suite is not None and suite not in SUITES:
        raise InputError(f"There is no suite '{suite}'. Choose from: {', '.join(SUITES)}.")
    if suite or not chosen:
        chosen = [*SUITES[suite or DEFAULT_SUITE], *chosen]
    defaults = {key: value for key, value in (("scale", scale), ("bias", bias)) if value is not None}
    return {
        choice if isinstance(choice, str) else _key(choice): (
            parse_attack(choice, defaults) if isinstance(choice, str) else choice
        )
        for choice in chosen
    }


def rebuilt_attack(name: str, settings: Mapping[str, Any], own: Mapping[str, type[Attack]]) -> Attack:
    """The attack that a report describes. `own` are the user's own kinds of attack, by name."""
    if (kind := (ATTACKS | {FieldShift.name: FieldShift} | dict(own)).get(name)) is None:
        raise InputError(f"The run has an attack of your own, '{name}'. Pass that object among `attacks` too.")
    return TypeAdapter(kind).validate_python(settings)


def _key(attack: Attack) -> str:
    """The text that a user would type for this attack."""
    changed = [
        f"{field.name}={typed(getattr(attack, field.name))}"
        for field in fields(attack)
        if getattr(attack, field.name) != field.default
    ]
    return f"{attack.name}:{','.join(changed)}" if changed else attack.name
