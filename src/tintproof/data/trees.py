"""Files by relative path, in a folder or in an archive. No member of an archive is ever written under its own name."""

import bz2
import gzip
import lzma
import os
import tarfile
import threading
import weakref
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from posixpath import join
from tempfile import TemporaryFile
from typing import IO, NamedTuple

from tintproof.errors import InputError, reason

# What operating systems and network drives add: thumbnails, deleted files and snapshots.
_SYSTEM_FOLDERS = {
    *("__macosx", "__pycache__", "lost+found", "$recycle.bin", "system volume information"),
    *("@eadir", "@tmp", "@sharebin", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@__thumb"),
    *("~snapshot", "network trash folder", "temporary items"),
}

MOST_MEMBERS = 3_000_000
MOST_BYTES = 500 * 10**9
MOST_MEMBER_BYTES = 10**9
# Images barely compress. Past its first gigabyte, an archive that swells more than this is a bomb or a mistake.
_MOST_SWELLING = 100

_DECOMPRESSORS = {".tar.gz": gzip.open, ".tgz": gzip.open, ".tar.bz2": bz2.open, ".tar.xz": lzma.open}
TAR_SUFFIXES = (".tar", *_DECOMPRESSORS)
ARCHIVE_SUFFIXES = (".zip", *TAR_SUFFIXES)


class Entries(NamedTuple):
    """What one folder holds, by name and in order, with a count of what was left out."""

    folders: list[str]
    files: list[str]
    passed_over: Counter[str]


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.casefold() in _SYSTEM_FOLDERS


class Tree(ABC):
    """Paths are joined by `/`, and the root is the empty path."""

    source: Path

    @abstractmethod
    def entries(self, folder: str = "") -> Entries: ...

    @abstractmethod
    def file(self, path: str) -> Path | bytes: ...

    @abstractmethod
    def has_file(self, path: str) -> bool: ...

    @abstractmethod
    def inside(self, folder: str) -> "Tree":
        """The tree whose root is this subfolder."""

    def read(self, path: str) -> bytes:
        file = self.file(path)
        return file.read_bytes() if isinstance(file, Path) else file

    def walk(self, folder: str, passed_over: Counter[str]) -> Iterator[str]:
        entries = self.entries(folder)
        passed_over.update(entries.passed_over)
        folders = set(entries.folders)
        for name in sorted([*folders, *entries.files]):
            yield from self.walk(join(folder, name), passed_over) if name in folders else [join(folder, name)]


@dataclass(frozen=True)
class Folder(Tree):
    source: Path

    def entries(self, folder: str = "") -> Entries:
        path, found = self.source / folder, Entries([], [], Counter())
        for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
            if is_hidden(entry.name):
                found.passed_over["hidden"] += 1
            elif not entry.is_dir():
                found.files.append(entry.name)
            elif entry.is_symlink() and any(Path(entry).samefile(above) for above in (path, *path.parents)):
                found.passed_over["circular link"] += 1
            else:
                found.folders.append(entry.name)
        return found

    def file(self, path: str) -> Path:
        return self.source / path

    def has_file(self, path: str) -> bool:
        return os.path.isfile(self.source / path)  # noqa: PTH113  # Unlike Path's, it takes any text.

    def inside(self, folder: str) -> "Folder":
        return Folder(self.source / folder)


class Member(NamedTuple):
    size: int
    read: Callable[[], bytes]


@dataclass(frozen=True)
class Archive(Tree):
    source: Path
    members: Mapping[str, Member]
    folders: Mapping[str, Entries]
    root: str = ""

    def entries(self, folder: str = "") -> Entries:
        return self.folders.get(join(self.root, folder).strip("/"), Entries([], [], Counter()))

    def file(self, path: str) -> bytes:
        if not self.has_file(path):
            return b""  # It fails in the decoder, which names it.
        member = self.members[join(self.root, path)]
        if member.size > MOST_MEMBER_BYTES:
            raise InputError(f"{path} in {self.source} is over {MOST_MEMBER_BYTES:,} bytes. Shrink or remove it.")
        with _reading(self.source):
            return member.read()

    def has_file(self, path: str) -> bool:
        return join(self.root, path) in self.members

    def inside(self, folder: str) -> "Archive":
        return replace(self, root=join(self.root, folder))


def open_archive(path: Path) -> Archive:
    members: dict[str, Member] = {}
    folders: dict[str, Entries] = defaultdict(lambda: Entries([], [], Counter()))
    size = 0
    with _reading(path):
        listing = _zip_members(path) if path.suffix.lower() == ".zip" else _tar_members(path)
        for count, (name, member) in enumerate(listing, 1):
            size += member.size if member else 0
            _require_within_limits(path, count, size)
            parts = PurePosixPath(name.replace("\\", "/").lstrip("/")).parts
            if ".." in parts:
                raise InputError(f"{path} has a member outside itself ({name}). Pack it again from its top folder.")
            if parts:
                _enter(parts, member, members, folders)
    for entries in folders.values():
        entries.folders.sort()
        entries.files.sort()
    return Archive(path, members, dict(folders))


def _enter(
    parts: tuple[str, ...], member: Member | None, members: dict[str, Member], folders: dict[str, Entries]
) -> None:
    """File a member under its folders, or count why it is left out."""
    folder = ""
    for part in parts[:-1]:
        if is_hidden(part):
            break
        if join(folder, part) not in folders:
            folders[folder].folders.append(part)
        folders.setdefault(folder := join(folder, part), Entries([], [], Counter()))
    if any(map(is_hidden, parts)):
        folders[folder].passed_over["hidden"] += 1
    elif member is None:
        folders[folder].passed_over["link or device"] += 1
    else:
        if (name := "/".join(parts)) in members:
            folders[folder].passed_over["replaced by a later member"] += 1
        else:
            folders[folder].files.append(parts[-1])
        members[name] = member


def _zip_members(path: Path) -> Iterator[tuple[str, Member | None]]:
    # The count stands at the file's end. ZipFile would first parse every entry.
    with path.open("rb") as file:
        if end := zipfile._EndRecData(file):  # type: ignore[attr-defined]
            _require_within_limits(path, end[zipfile._ECD_ENTRIES_TOTAL], 0)  # type: ignore[attr-defined]
    archive = zipfile.ZipFile(path)
    for entry in archive.infolist():
        if not entry.filename.endswith(("/", "\\")):
            yield entry.filename, Member(entry.file_size, partial(archive.read, entry))


def _tar_members(path: Path) -> Iterator[tuple[str, Member | None]]:
    plain, seen = _PlainTar(path), dict[str, Member]()
    with plain.opened() as file, tarfile.open(fileobj=file, mode="r:") as archive:
        while entry := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # It would keep a kilobyte for each.
            if entry.isreg():
                seen[entry.name] = Member(entry.size, partial(plain.read, entry.offset_data, entry.size))
            if not entry.isdir():
                yield entry.name, seen.get(entry.linkname if entry.islnk() else entry.name)
        # tarfile takes a cut between two members for the end, which a whole file marks with zeros.
        if plain.read(archive.offset, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it is cut short")


class _PlainTar:
    """A compressed tar cannot seek, so it is unpacked into one file. That has no name, so no kill leaves it behind."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.RLock()
        self._unpacked: IO[bytes] | None = None
        for suffix, decompress in _DECOMPRESSORS.items():
            if path.name.lower().endswith(suffix):
                self._unpacked = plain = TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, plain.close)
                with decompress(path, "rb") as packed:  # type: ignore[operator]
                    while block := packed.read(2**22):
                        _require_within_limits(path, 0, plain.tell() + len(block))
                        plain.write(block)

    @contextmanager
    def opened(self, offset: int = 0) -> Iterator[IO[bytes]]:
        with self._lock, nullcontext(self._unpacked) if self._unpacked else self._path.open("rb") as file:
            file.seek(offset)
            yield file

    def read(self, offset: int, size: int) -> bytes:
        with self.opened(offset) as file:
            return file.read(size)


def _require_within_limits(path: Path, members: int, size: int) -> None:
    if members > MOST_MEMBERS:
        raise InputError(f"{path} has over {MOST_MEMBERS:,} members. Split it into shards, or unpack it.")
    if size > MOST_MEMBER_BYTES and size > (most := min(MOST_BYTES, _MOST_SWELLING * path.stat().st_size)):
        most = max(most, MOST_MEMBER_BYTES)
        raise InputError(f"{path} unpacks to over {most:,} bytes. If you trust it, unpack it and give the folder.")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, lzma.LZMAError, zlib.error, EOFError) as error:
        raise InputError(f"{path} is damaged or not an archive ({reason(error)}). Copy it again.") from error
    except RuntimeError as error:  # A password, or a compression that Python lacks.
        raise InputError(f"{path} cannot be read ({reason(error)[-80:]}). Unpack it and give the folder.") from error
