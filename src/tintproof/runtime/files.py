"""Single files: read with one clear error, and written whole or not at all, never over a file of the user's."""

import json
import os
import platform
import re
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from tintproof.errors import InputError, reason

PathLike = str | os.PathLike[str]

_SIGNED_WITHIN_BYTES = 2**16

Stored = TypeVar("Stored", bound=BaseModel)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` once the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_of(path)
    try:
        yield draft
        flush_to_disk(draft)
        draft.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)  # A failed write does not say which file it was.
        raise
    finally:
        draft.unlink(missing_ok=True)


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.tintproof-draft")


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as written:
        os.fsync(written.fileno())


def is_signed(path: Path, signature: bytes) -> bool:
    """Whether the file opens with what only tintproof writes."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return signature in file.read(_SIGNED_WITHIN_BYTES)


def in_the_way(path: Path) -> InputError:
    return InputError(f"{path} is in the way, and nothing shows that tintproof wrote it. Move it, or write elsewhere.")


def require_replaceable(path: Path, is_ours: Callable[[Path], bool], overwrite: bool) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file to write.")
    if not os.path.lexists(path):
        return
    if not is_ours(path):
        raise in_the_way(path)
    if not overwrite:
        raise InputError(f"{path} already exists. Choose another name, or pass --overwrite to replace it.")


def require_apart(out: Path, *sources: PathLike) -> None:
    """Refuse an output that is an input or holds one, since results would replace or mingle with it."""
    for source in map(Path, sources):
        if not os.path.exists(source):  # noqa: PTH110  # Unlike Path's, it takes any text, such as a hub id.
            continue
        if source.resolve().is_relative_to(out.resolve()) or (out.exists() and out.samefile(source)):
            raise InputError(f"Writing to {out} would touch {source}, which is an input. Choose another folder.")


def public_name(name: object) -> str:
    """The name of a model or of data without the folders that lead to it, for whatever may be published."""
    return re.split(r"[/\\]", str(name).rstrip("/\\"))[-1]


def read_json(path: Path, remedy: str = "Restore it.") -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({reason(error)}). {remedy}") from error


def read_stored(path: Path, kind: type[Stored], remedy: str = "Restore it.", newest: int = 1) -> Stored:
    """Read a JSON file of ours, whose format has a version of at most `newest`."""
    stored = read_json(path, remedy)
    require_known_format(path, stored.get("format_version", stored.get("schema_version")), newest)
    try:
        return kind.model_validate(stored)
    except ValidationError as error:
        raise InputError(f"{path} is damaged ({reason(error)}). {remedy}") from error


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read ({reason(error)}). Give a TOML file in UTF-8.") from error


def software_versions() -> dict[str, str]:
    packages = ("tintproof", "torch", "torchvision", "timm", "numpy", "pillow")
    return {**{package: version(package) for package in packages}, "python": platform.python_version()}


def require_known_format(path: Path, stored: object, newest: int) -> None:
    """A version that is no number is damage, which the format's own reader reports."""
    if isinstance(stored, int) and stored > newest:
        raise InputError(f"{path} has format {stored}, from a newer tintproof. Upgrade to open it.")
