"""Single files: written whole or not at all, and never over an input or a file of the user's."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tintproof.errors import InputError

PathLike = str | os.PathLike[str]

_SIGNED_WITHIN_BYTES = 2**16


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
