"""Small files and names that users give."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from tintproof.errors import InputError, reason


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged ({reason(error)}). Restore it.") from error


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read ({reason(error)}). Give a TOML file in UTF-8.") from error


def hub_id(name: str) -> str | None:
    """`owner/name`, unless that looks like a mistyped path here. A prefix of `hf:` or `hf-hub:` insists."""
    if not (match := re.fullmatch(r"(hf:|hf-hub:)?((\w[\w.-]*)/[\w.-]+)", name)):
        return None
    return match[2] if match[1] or not Path(match[3]).exists() else None
