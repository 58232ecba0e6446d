"""Networks built by the user's own code, named as `package.module:factory` or `file.py:factory`."""

import importlib
import sys
from pathlib import Path

from torch import nn

from tintproof.errors import InputError, reason


def call_factory(spec: str) -> nn.Module:
    place, _, name = spec.rpartition(":")
    folder, module = (Path(place).parent, Path(place).stem) if place.endswith(".py") else (Path(), place)
    # As `python file.py` and `python -m package.module` would find it and its neighbors.
    sys.path.insert(0, entry := str(folder.resolve()))
    try:
        network = getattr(importlib.import_module(module), name)()
    except Exception as error:  # The user's code may raise anything.
        raise InputError(
            f"The factory {spec} failed ({type(error).__name__}: {reason(error)}). "
            "Name a function or class that builds the network without arguments."
        ) from error
    finally:
        sys.path.remove(entry)
    if not isinstance(network, nn.Module):
        raise InputError(f"The factory {spec} returned a {type(network).__name__}. It must return an nn.Module.")
    return network
