"""Finds the file that a table's cell names: by its path, or by a bare name or id as Kaggle and FiftyOne write them."""

import os
import posixpath
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

from tintproof.data.decoding import is_image_name
from tintproof.data.splits import role_of
from tintproof.data.trees import Tree
from tintproof.errors import InputError, some


@dataclass(frozen=True)
class FileFinder:
    """Paths are from the root of `tree`. Those in the cells are from `folder`, where the table lies."""

    tree: Tree
    folder: str
    may_leave: bool = False  # Whether files may lie outside of the tree.

    def exists(self, cell: str) -> bool:
        return bool(cell) and bool(self._candidates(cell))

    def find(self, cell: str, split: str | None, where: str) -> str:
        """A file that is missing keeps the path that was typed, and is reported when it is read."""
        found = self._candidates(cell)
        if len(found) > 1 and (role := role_of(split or "")):
            found = [path for path in found if role in map(role_of, path.split("/")[:-1])] or found
        if len(found) > 1:
            raise InputError(f"{where}: '{cell}' could be any of {some(found, 3)}. Write its folder and suffix too.")
        return found[0] if found else self._as_typed(cell)

    def _as_typed(self, cell: str) -> str:
        path = cell.replace("\\", "/")
        return posixpath.normpath(path if os.path.isabs(path) else posixpath.join(self.folder, path))  # noqa: PTH117

    def _candidates(self, cell: str) -> list[str]:
        path = self._as_typed(cell)
        if is_image_name(path) and self.tree.has_file(path):
            return [path]
        typed = posixpath.normpath(cell.replace("\\", "/"))
        return self._by_ending.get(_composed(typed)) or self._respelled(path) or self._from_elsewhere(typed)

    def _from_elsewhere(self, typed: str) -> list[str]:
        """Its author stood in a folder above the table's, or on another machine."""
        parts = typed.split("/")
        endings = ["/".join(parts[start:]) for start in range(1, len(parts))]
        above = [f"../{typed}", f"../../{typed}"] if self.may_leave else []
        paths = (posixpath.normpath(posixpath.join(self.folder, each)) for each in (*above, *endings))
        return [path for path in paths if is_image_name(path) and self.tree.has_file(path)][:1]

    def _respelled(self, path: str) -> list[str]:
        """macOS and other systems compose accents differently, and a list may have come from either."""
        spellings = [] if path.isascii() else [_composed(path), unicodedata.normalize("NFD", path)]
        return [each for each in spellings if is_image_name(each) and self.tree.has_file(each)][:1]

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        """`train/cats/1.jpg` under `1.jpg`, `cats/1.jpg` and its whole path, each with and without the suffix."""
        index = defaultdict(list)
        for path in filter(is_image_name, self.tree.walk(self.folder, Counter())):
            parts = _composed(path).split("/")
            for start in range(len(parts)):
                ending = "/".join(parts[start:])
                index[ending].append(path)
                index[ending.rpartition(".")[0]].append(path)
        return dict(index)


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)
