"""Attacks propose shifted images. Judging them is the audit's job."""

from tintproof.attacks.base import Attack
from tintproof.attacks.catalog import ATTACKS, SUITES, parse_attack, resolve_attacks
from tintproof.attacks.ccp import CCPFixed, CCPVariable
from tintproof.attacks.channels import BGR, Grayscale, Identity

__all__ = [
    "ATTACKS",
    "BGR",
    "SUITES",
    "Attack",
    "CCPFixed",
    "CCPVariable",
    "Grayscale",
    "Identity",
    "parse_attack",
    "resolve_attacks",
]
