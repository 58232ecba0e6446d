"""The versions that a result depends on, and those of stored formats."""

import platform
from importlib.metadata import version
from pathlib import Path

from tintproof.errors import InputError


def software_versions() -> dict[str, str]:
    packages = ("tintproof", "torch", "torchvision", "timm", "numpy", "pillow")
    return {**{package: version(package) for package in packages}, "python": platform.python_version()}


def require_known_format(path: Path, stored: object, newest: int) -> None:
    """A version that is no number is damage, which the format's own reader reports."""
    if isinstance(stored, int) and stored > newest:
        raise InputError(f"{path} has format {stored}, from a newer tintproof. Upgrade to open it.")
