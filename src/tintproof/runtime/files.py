"""Writes that happen whole or not at all, and that never cost the user a file."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout

from tintproof.errors import InputError, some

PathLike = str | os.PathLike[str]

_DRAFT = ".draft"


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` once the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def require_free(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file to write.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} already exists. Choose another name, or pass --overwrite to replace it.")


def require_apart(out: Path, *sources: PathLike) -> None:
    """Refuse an output folder that holds an input, since results would replace or mingle with it."""
    for source in map(Path, sources):
        if source.exists() and source.resolve().is_relative_to(out.resolve()):
            raise InputError(f"Writing to {out} would touch {source}, which is an input. Choose another folder.")


@dataclass(frozen=True)
class FolderFormat:
    """A kind of output folder. It is complete when it holds `marker`; `others` are its remaining entries."""

    kind: str
    marker: str
    others: tuple[str, ...]

    def require_writable(self, folder: Path, overwrite: bool) -> None:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file. Give a folder for the {self.kind}.")
        if (folder / self.marker).exists():
            if not overwrite:
                raise InputError(f"{folder} already holds a {self.kind}. Choose another folder, or pass --overwrite.")
            return
        # A job that was killed while moving its results in leaves its draft and some of its entries.
        ours = self.others if (folder / _DRAFT / self.marker).exists() else ()
        if entries := sorted(entry.name for entry in folder.glob("[!.]*") if entry.name not in ours):
            raise InputError(
                f"{folder} holds other files ({some(entries, 3)}) and no {self.kind}. Choose a new folder."
            )

    @contextmanager
    def writing(self, folder: Path, overwrite: bool) -> Iterator[Path]:
        """Yield a hidden draft folder whose entries move into `folder` once the block succeeds.

        Until then an earlier result stays whole. Files that the user put beside it always stay.
        """
        self.require_writable(folder, overwrite)
        with _reserved(folder):
            draft = folder / _DRAFT
            if draft.exists():
                if not (folder / self.marker).exists() and (draft / self.marker).exists():
                    self._retire(folder, draft)
                shutil.rmtree(draft)
            draft.mkdir()
            try:
                yield draft
                self._retire(folder, draft)
                for name in (*self.others, self.marker):
                    if (draft / name).exists():
                        (draft / name).rename(folder / name)
            finally:
                shutil.rmtree(draft)

    def _retire(self, folder: Path, draft: Path) -> None:
        # The marker goes first and returns last, so a mix of old and new never looks complete.
        for name in (self.marker, *self.others):
            if (folder / name).exists():
                (folder / name).rename(draft / f".old-{uuid4().hex}")


@contextmanager
def _reserved(folder: Path) -> Iterator[None]:
    """Create the folder and keep other jobs out of it. A new folder that stays empty is removed."""
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"Another job is writing to {folder}. Wait for it, or choose another folder.") from error
    try:
        yield
    finally:
        lock.release()
        (folder / ".lock").unlink(missing_ok=True)
        if created and not any(folder.iterdir()):
            folder.rmdir()
