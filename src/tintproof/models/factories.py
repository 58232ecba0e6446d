"""Networks built by the user's own code, named as `package.module:factory` or `file.py:factory`."""

import hashlib
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from torch import nn

from tintproof.errors import InputError, reason


def call_factory(spec: str) -> tuple[nn.Module, list[Path]]:
    """The network, and the user's source files that were read to build it."""
    place, _, name = spec.rpartition(":")
    file = Path(place).resolve() if place.endswith(".py") else None
    try:
        with _importing_from(file.parent if file else Path.cwd(), forget=bool(file)) as neighbors:
            module = _run(file) if file else importlib.import_module(place)
            network = getattr(module, name)()
    except Exception as error:  # The user's code may raise anything.
        raise InputError(
            f"The factory {spec} failed ({type(error).__name__}: {reason(error)}). "
            "Name a function or class that builds the network without arguments."
        ) from error
    if not isinstance(network, nn.Module):
        raise InputError(f"The factory {spec} returned a {type(network).__name__}. It must return an nn.Module.")
    own = [Path(module.__file__)] if module.__file__ else []
    return network, sorted({*own, *neighbors}) if file else own


def _run(file: Path) -> ModuleType:
    """From its source as it is now, under a name that no other file has."""
    module = ModuleType(f"{file.stem}_{hashlib.sha256(bytes(file)).hexdigest()[:8]}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module


@contextmanager
def _importing_from(folder: Path, forget: bool) -> Iterator[list[Path]]:
    """Find modules as `python file.py` would, and list those that came from the folder.

    With `forget`, Python does not keep them, since another folder's `layers.py` is another module.
    """
    before, files = set(sys.modules), list[Path]()
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield files
    finally:
        sys.path.remove(str(folder))
        for name in set(sys.modules) - before:
            file, top = getattr(sys.modules[name], "__file__", None), folder / name.partition(".")[0]
            places = [file] if isinstance(file, str) else list(vars(sys.modules[name]).get("__path__", ()))
            if any(Path(place).is_relative_to(top) or Path(place) == top.with_suffix(".py") for place in places):
                files += [Path(file)] if file else []
                if forget:
                    del sys.modules[name]
