"""The versions that a result depends on."""

import platform
from importlib.metadata import version


def software_versions() -> dict[str, str]:
    packages = ("tintproof", "torch", "torchvision", "timm", "numpy", "pillow")
    return {**{package: version(package) for package in packages}, "python": platform.python_version()}
