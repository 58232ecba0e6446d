"""Small files that users give, or that tintproof stored."""

import json
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from tintproof.errors import InputError, reason
from tintproof.runtime.versions import require_known_format

Stored = TypeVar("Stored", bound=BaseModel)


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
