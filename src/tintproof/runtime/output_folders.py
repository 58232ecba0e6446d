"""Folders of results. An old result gives way to a new one in a single step, and the user's own files always stay.

A job writes into a hidden draft. Once that is whole, a plan lists which files go and which come. From then on the
new result counts: if the job is killed while it moves the files, whoever opens the folder next finishes the plan.
"""

import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from filelock import FileLock, Timeout
from pydantic import BaseModel

from tintproof.errors import InputError, some
from tintproof.runtime.files import atomic_file, flush_to_disk, in_the_way, read_stored

_WORK, _LOCK = ".tintproof-draft", ".tintproof-lock"
_DRAFT, _PLAN = f"{_WORK}/files", f"{_WORK}/plan.json"
_SECONDS_FOR_A_SWAP = 30


class _Plan(BaseModel):
    """Paths from the folder. The marker goes first and comes last, so a mix of old and new never looks complete."""

    remove: list[str]
    add: list[str]


@dataclass(frozen=True)
class FolderFormat:
    """A kind of output folder, complete when it holds `marker`.

    `recorded_files` lists the files that the folder's own record shows tintproof to have written. Only those are
    ever removed. It lists none if the marker is someone else's.
    """

    kind: str
    marker: str
    recorded_files: Callable[[Path], Iterable[str]]

    def require_writable(self, folder: Path, overwrite: bool, planned: Collection[str] = ()) -> None:
        """`planned` are files that the job is sure to write, so that it is refused before its work and not after."""
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file. Give a folder for the {self.kind}.")
        finish_interrupted_write(folder)
        if not (folder / self.marker).exists():
            if entries := sorted(entry.name for entry in folder.glob("[!.]*")):
                raise InputError(
                    f"{folder} holds other files ({some(entries, 3)}) and no {self.kind}. Choose a new folder."
                )
            return
        _require_room(folder, [self.marker, *planned], self._ours(folder))
        if not overwrite:
            raise InputError(f"{folder} already holds a {self.kind}. Choose another folder, or pass --overwrite.")

    @contextmanager
    def writing(self, folder: Path, overwrite: bool, planned: Collection[str] = ()) -> Iterator[Path]:
        """Yield a draft folder whose files move into `folder` once the block succeeds."""
        self.require_writable(folder, overwrite, planned)
        with _reserved(folder):
            _carry_out_plan(folder)
            self.require_writable(folder, overwrite, planned)  # Another job may have finished in between.
            (folder / _DRAFT).mkdir(parents=True)
            try:
                yield folder / _DRAFT
                self._commit(folder)
            except OSError as error:
                error.filename = error.filename or str(folder)
                raise
            finally:
                _carry_out_plan(folder)

    def remove(self, folder: Path) -> None:
        """The recorded files, and the folder if nothing else is in it."""
        for name in self._ours(folder):
            _remove(folder, name)
        with suppress(OSError):
            folder.rmdir()

    def _commit(self, folder: Path) -> None:
        new, old = files_under(folder / _DRAFT), self._ours(folder)
        _require_room(folder, new, old)
        flush_to_disk(folder / _DRAFT / self.marker)
        plan = _Plan(
            remove=sorted(old, key=lambda name: name != self.marker),
            add=sorted(new, key=lambda name: name == self.marker),
        )
        with atomic_file(folder / _PLAN) as draft:
            draft.write_text(plan.model_dump_json(), "utf-8")

    def _ours(self, folder: Path) -> set[str]:
        with suppress(FileNotFoundError):  # Another job may be replacing the record just now.
            if (folder / self.marker).is_file():
                return {name for name in self.recorded_files(folder) if _lies_inside(folder, name)}
        return set()


def finish_interrupted_write(folder: Path) -> None:
    """Call this before reading a folder of results."""
    if os.path.exists(folder / _PLAN):  # noqa: PTH110  # Unlike Path's, it takes any text.
        with _reserved(folder, _SECONDS_FOR_A_SWAP):
            _carry_out_plan(folder)


def files_under(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _carry_out_plan(folder: Path) -> None:
    """Safe to repeat from any point. A draft without a plan was never finished, and is dropped."""
    if (folder / _PLAN).exists():
        plan = read_stored(folder / _PLAN, _Plan, f"Delete {folder / _WORK}.")
        arrived = {name for name in plan.add if not (folder / _DRAFT / name).exists()}
        for name in plan.remove:
            if name not in arrived and _lies_inside(folder, name):
                _remove(folder, name)
        for name in plan.add:
            if name not in arrived and _lies_inside(folder, name):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / _DRAFT / name).replace(folder / name)
        (folder / _PLAN).unlink()
    if (folder / _WORK).exists():
        shutil.rmtree(folder / _WORK)


def _remove(folder: Path, name: str) -> None:
    """Remove a file, and the folders that this leaves empty."""
    if not (folder / name).is_dir():
        with suppress(FileNotFoundError, NotADirectoryError):
            (folder / name).unlink()
    with suppress(OSError):
        for parent in PurePosixPath(name).parents[:-1]:
            (folder / parent).rmdir()


def _require_room(folder: Path, names: Iterable[str], ours: Collection[str]) -> None:
    for name in names:
        if os.path.lexists(folder / name) and name not in ours:
            raise in_the_way(folder / name)
        for parent in PurePosixPath(name).parents[:-1]:
            if (folder / parent).is_symlink() or ((folder / parent).is_file() and str(parent) not in ours):
                raise in_the_way(folder / parent)


def _lies_inside(folder: Path, name: str) -> bool:
    """A record may have been edited, and a folder replaced by a link to somewhere else."""
    return (folder / name).parent.resolve().is_relative_to(folder.resolve()) and Path(name).name != ".."


@contextmanager
def _reserved(folder: Path, patience: float = 0) -> Iterator[None]:
    """Create the folder and keep other jobs out of it. A new folder that stays empty is removed."""
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / _LOCK)
    try:
        lock.acquire(patience)
    except Timeout as error:
        raise InputError(f"Another job is writing to {folder}. Wait for it, or choose another folder.") from error
    try:
        yield
    finally:
        # Only its holder may remove the file. A job that has just opened it sees that it is gone, and tries anew.
        with suppress(OSError):  # Windows refuses, and removes it on release.
            (folder / _LOCK).unlink()
        lock.release()
        if created:
            with suppress(OSError):
                folder.rmdir()
