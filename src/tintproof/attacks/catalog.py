"""Attacks by name, and the `name:setting=value,...` text that users type."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

from pydantic import TypeAdapter, ValidationError

from tintproof.attacks.adversarial import FGSM, PGD, Noise, OnePixel, RandomPixel
from tintproof.attacks.base import Attack
from tintproof.attacks.camera import (
    CameraMatrix,
    ChannelGains,
    Combined,
    Corners,
    Exposure,
    FieldShift,
    Gamma,
    Hue,
    Saturation,
    Stain,
    Underwater,
    WhiteBalance,
)
from tintproof.attacks.ccp import CCPFixed, CCPVariable
from tintproof.attacks.pipeline import BGR, ChannelOrder, Grayscale, Identity, VideoRange
from tintproof.attacks.search import CCPWorst, HSVSearch, MixSearch, UniversalMix
from tintproof.conditions import EVERYDAY, SETTINGS, Conditions, read_conditions
from tintproof.errors import InputError, reason, typed
from tintproof.options import ShiftOptions

_Group = tuple[type[Attack], ...]
_SCHEMES: _Group = (CCPVariable, CCPFixed)
_QUICK: _Group = (*_SCHEMES, Grayscale, BGR)
_CAMERA: _Group = (WhiteBalance, ChannelGains, Exposure, Gamma, Hue, Saturation, CameraMatrix, Corners, Combined)
_STANDARD: _Group = (*_QUICK, *_CAMERA, ChannelOrder, VideoRange, CCPWorst, MixSearch)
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
_DEFAULT_SUITE = "standard"

# These suites are there to reach a verdict, and spend passes only while that is open.
_VERDICT_SUITES = ("standard", "camera")

AttackChoice = str | Attack | Sequence[str | Attack] | Mapping[str, Attack]


@dataclass(frozen=True)
class Shifts(ShiftOptions):
    """The attacks that the options stand for."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.conditions_tested()  # Checks them.

    def resolve(self, usual: Conditions | None = None) -> dict[str, Attack]:
        """`usual` are the conditions that the model came with."""
        chosen = resolve_attacks(self.attacks, self.suite, self.scale, self.bias)
        if (conditions := self.conditions_tested(usual)) is None:
            return chosen
        named = self._named_outright
        others = {key: attack for key, attack in chosen.items() if key in named or key not in SUITES["camera"]}
        return camera_attacks(conditions) | others

    def conditions_tested(self, usual: Conditions | None = None) -> Conditions | None:
        """None if only attacks that were asked for by name, or by another suite, are run."""
        if self.conditions is not None:
            return read_conditions(self.conditions)
        return usual or EVERYDAY if self._suite in _VERDICT_SUITES else None

    def is_named(self, key: str) -> bool:
        """Whether the user asked for this attack. Otherwise it was added for the verdict, and may stop early."""
        if key in self._named_outright:
            return True
        is_for_the_conditions = self.conditions is not None and key in (*SUITES["camera"], Stain.name)
        return not (is_for_the_conditions or self._suite in _VERDICT_SUITES)

    @property
    def _suite(self) -> str | None:
        return self.suite or (None if self.attacks else _DEFAULT_SUITE)

    @property
    def _named_outright(self) -> list[str]:
        return list(resolve_attacks(self.attacks)) if self.attacks else []


def camera_attacks(conditions: Conditions) -> dict[str, Attack]:
    """What an audit tries under these conditions: each setting on its own, then the corners, then all at once."""

    def shifted(name: str) -> tuple[float, ...]:
        return tuple(each for each in conditions.strengths(name) if each != SETTINGS[name].neutral)

    attacks: list[Attack] = []
    if conditions.varied_ranges.keys() & {"kelvin", "tint"}:
        attacks.append(WhiteBalance(conditions.strengths("kelvin"), conditions.strengths("tint")))
    if lamps := [each for each in shifted("kelvin") if each in (*conditions.kelvin, *ChannelGains.kelvin)]:
        attacks.append(ChannelGains(tuple(lamps)))
    sweeps: dict[str, Callable[[tuple[float, ...]], Attack]] = {
        "stops": Exposure,
        "gamma": Gamma,
        "hue": Hue,
        "saturation": Saturation,
        "leak": CameraMatrix,
        "stain": Stain,
    }
    attacks += [sweep(shifted(name)) for name, sweep in sweeps.items() if shifted(name)]
    if stops := tuple(each for each in conditions.stops if each):
        attacks.append(Corners(conditions.kelvin, conditions.tint, stops, conditions.noise))
    attacks.append(Combined(**asdict(conditions)))
    return {attack.name: attack for attack in attacks}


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
        chosen = [*SUITES[suite or _DEFAULT_SUITE], *chosen]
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
