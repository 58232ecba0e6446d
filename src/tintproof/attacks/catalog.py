"""Attacks by name, and the `name:setting=value,...` text that users type."""

from collections.abc import Mapping, Sequence
from dataclasses import fields

from pydantic import TypeAdapter, ValidationError

from tintproof.attacks.adversarial import FGSM, PGD, Noise, OnePixel, RandomPixel
from tintproof.attacks.base import Attack
from tintproof.attacks.camera import CameraMatrix, Exposure, Gamma, Hue, Saturation, WhiteBalance
from tintproof.attacks.ccp import CCPFixed, CCPVariable
from tintproof.attacks.channels import BGR, Grayscale, Identity
from tintproof.attacks.color_searches import CCPWorst, HSVSearch, MixSearch, UniversalMix
from tintproof.attacks.fields import Stain, Underwater
from tintproof.attacks.pipeline import ChannelOrder, VideoRange
from tintproof.errors import InputError, reason, typed

_Group = tuple[type[Attack], ...]
_SCHEMES: _Group = (CCPVariable, CCPFixed)
_QUICK: _Group = (*_SCHEMES, Grayscale, BGR)
_EVERYDAY: _Group = (WhiteBalance, Exposure, Gamma, Hue, Saturation, ChannelOrder, CameraMatrix, VideoRange)
_STANDARD: _Group = (*_QUICK, *_EVERYDAY, CCPWorst, MixSearch)
_COMPARISONS: _Group = (FGSM, PGD, OnePixel, Noise, RandomPixel)
_FULL: _Group = (*_STANDARD, Identity, Stain, Underwater, UniversalMix, HSVSearch, *_COMPARISONS)

ATTACKS = {attack.name: attack for attack in _FULL}
SUITES = {
    suite: [attack.name for attack in group]
    for suite, group in (
        ("quick", _QUICK),
        ("standard", _STANDARD),
        ("paper", _SCHEMES + _COMPARISONS),
        ("full", _FULL),
    )
}
DEFAULT_SUITE = "standard"

AttackChoice = str | Attack | Sequence[str | Attack]


def parse_attack(text: str, defaults: Mapping[str, float] | None = None) -> Attack:
    """Build the attack that `text` names. `defaults` fill the settings that it has and `text` leaves out."""
    name, _, pairs = (part.strip() for part in text.partition(":"))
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
        raise InputError(f"Attack '{text}': {reason(error)}.") from error


def resolve_attacks(
    attacks: AttackChoice | None = None, suite: str | None = None, scale: float | None = None, bias: float | None = None
) -> dict[str, Attack]:
    """Return a suite's attacks and the named ones, each under its key in the report."""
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


def _key(attack: Attack) -> str:
    """The text that a user would type for this attack."""
    changed = [
        f"{field.name}={typed(getattr(attack, field.name))}"
        for field in fields(attack)
        if getattr(attack, field.name) != field.default
    ]
    return f"{attack.name}:{','.join(changed)}" if changed else attack.name
