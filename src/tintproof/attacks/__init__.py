"""Attacks propose shifted images. Scoring them is the audit's job."""

from tintproof.attacks.base import Attack, Sweep
from tintproof.attacks.catalog import ATTACKS, SUITES, parse_attack, resolve_attacks
from tintproof.attacks.search import Search

__all__ = ["ATTACKS", "SUITES", "Attack", "Search", "Sweep", "parse_attack", "resolve_attacks"]
