"""Files by relative path, whether they lie in a folder or in an archive."""

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from posixpath import join
from typing import NamedTuple

# What operating systems and network drives add: thumbnails, deleted files and snapshots.
_SYSTEM_FOLDERS = {
    *("__macosx", "__pycache__", "lost+found", "$recycle.bin", "system volume information"),
    *("@eadir", "@tmp", "@sharebin", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@__thumb"),
    *("~snapshot", "network trash folder", "temporary items"),
}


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
