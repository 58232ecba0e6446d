"""Images that a table lists: one that is given as DATA, or those that lie in a folder or an archive."""

import os
import posixpath
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from tintproof.data.decoding import is_image_name
from tintproof.data.folders import find_images, list_files, list_folder, split_folders
from tintproof.data.imageset import ImageSet
from tintproof.data.source import Source, role_of
from tintproof.data.tables import (
    IMAGE_TITLES,
    TABLE_SUFFIXES,
    Column,
    Table,
    column_titled,
    interpret,
    plain_title,
    read_table,
)
from tintproof.data.trees import Folder, Tree
from tintproof.errors import InputError, some
from tintproof.options import Layout

# Hugging Face's, Roboflow's and FiftyOne's. Other tables count only where no class folders give the labels.
_STANDARD_NAMES = ("metadata.csv", "metadata.jsonl", "_classes.csv", "labels.json")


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


class _Entry(NamedTuple):
    file: str
    label: str
    split: str | None
    group: str
    where: str


class _Listing(NamedTuple):
    table: str
    entries: list[_Entry]
    form: str
    classes: Sequence[str]


def open_manifest(path: Path, layout: Layout) -> Source:
    tree: Tree = Folder(path.parent)
    if not (listing := _read_listing(tree, path.name, None, layout, may_leave=True)):
        raise InputError(f"{path} lists no image files. Give it a column of paths such as cats/1.jpg, in UTF-8.")
    tree, listing = _under_one_root(path.parent, listing)
    splits = {entry.split for entry in listing.entries if entry.split}
    return Source(str(path), splits, lambda split: _list_split(tree, [listing], split).named(path))


def open_labeled_folder(tree: Tree, layout: Layout) -> Source | None:
    """A folder whose labels are in tables, at its top or in the folder of each split."""
    folders = split_folders(tree, layout)
    tables: dict[str, str | None] = dict.fromkeys(_tables_in(tree, "", folders, layout))
    tables = tables or {name: folder for folder in folders for name in _tables_in(tree, folder, [], layout)}
    listings = [listing for name, split in tables.items() if (listing := _read_listing(tree, name, split, layout))]
    entries = [entry for listing in listings for entry in listing.entries]
    # A table that says nothing of use, such as one of captions, leaves the images to their folders.
    says_more = any(entry.label or entry.group or (entry.split and not folders) for entry in entries)
    if not entries or not (says_more or layout.format or layout.named_columns):
        return None
    listings = [_with_implied_splits(listing, folders, alone=len(listings) == 1) for listing in listings]
    listed = {entry.split for listing in listings for entry in listing.entries}
    if len(listings) > 1 and None in listed:
        names = some(listing.table for listing in listings)
        raise InputError(f"{tree.source} has several tables of images ({names}). Give the one to use as DATA.")
    used = {entry.file.partition("/")[0] for listing in listings for entry in listing.entries}
    unlisted = [folder for folder in folders if folder not in used and folder not in listed]

    def list_split(split: str | None) -> ImageSet:
        if split in unlisted:
            return list_folder(tree, split, layout.labeled)
        images = _list_split(tree, listings, split)
        present, passed_over = find_images(tree, split if split in folders else None)
        known = {entry.file for listing in listings for entry in listing.entries}
        passed_over["not in the table"] = sum(
            path not in known and path.partition("/")[0] not in unlisted for path in present
        )
        passed_over["not an image file"] = 0
        return images.counting(+passed_over)

    return Source(str(tree.source), {*filter(None, listed), *unlisted}, list_split)


def _tables_in(tree: Tree, folder: str, splits: Sequence[str], layout: Layout) -> list[str]:
    names = [name for name in tree.entries(folder).files if name.lower().endswith(TABLE_SUFFIXES)]
    chosen = [name for name in names if name.lower() in _STANDARD_NAMES]
    if not chosen and (layout.format or layout.named_columns or not _has_class_folders(tree, folder, splits)):
        # Kaggle's sample submission lists the test images, with labels that mean nothing.
        chosen = [name for name in names if "submission" not in name.lower() and not name.lower().endswith(".json")]
    return [posixpath.join(folder, name) for name in chosen]


def _has_class_folders(tree: Tree, folder: str, splits: Sequence[str]) -> bool:
    return any(len(tree.entries(top).folders) > 1 for top in splits or [folder])


def _read_listing(tree: Tree, name: str, split: str | None, layout: Layout, may_leave: bool = False) -> _Listing | None:
    finder, shown = FileFinder(tree, posixpath.dirname(name), may_leave), str(tree.source / name)
    table = read_table(shown, tree.read(name), finder.exists)
    if table is None or (images := _image_column(shown, table, finder, layout)) is None:
        return None

    def place(row: int) -> str:
        return f"line {table.lines[row]}"

    others = [column for column in table.columns if column is not images]
    meanings = interpret(shown, others, layout, place)
    has_suffixes, entries = any(map(is_image_name, images.cells)), []
    for row, cell in enumerate(images.cells):
        where = f"{shown}, {place(row)}"
        if not cell or (has_suffixes and not is_image_name(cell) and not finder.exists(cell)):
            raise InputError(f"{where}: '{cell}' is no image file's name. Mend that row.")
        own_split = meanings.splits[row] if meanings.splits else split
        file = finder.find(cell, own_split or Path(name).stem, where)
        label, group = (values[row] if values else "" for values in (meanings.labels, meanings.groups))
        entries.append(_Entry(file, label, own_split, group, where))
    form = f"a table, labels from '{meanings.label_title}'" if meanings.label_title else "a table"
    return _Listing(name, entries, form, table.classes or ())


def _image_column(name: str, table: Table, finder: FileFinder, layout: Layout) -> Column | None:
    if layout.image_column:
        return column_titled(name, table.columns, layout.image_column, "--image-column")
    with_suffix = [column for column in table.columns if any(map(is_image_name, column.cells[:200]))]
    candidates = with_suffix or [column for column in table.columns if any(map(finder.exists, column.cells[:200]))]
    if len(candidates) > 1:
        titled = [column for title in IMAGE_TITLES for column in candidates if plain_title(column.title) == title]
        candidates = titled[:1] or candidates
    if len(candidates) > 1:
        titles = some(column.title for column in candidates)
        raise InputError(f"{name} has several columns that could name the images ({titles}). Pass --image-column.")
    return candidates[0] if candidates else None


def _with_implied_splits(listing: _Listing, folders: Sequence[str], alone: bool) -> _Listing:
    """Without a column of splits, `train.csv` is one, and so is the split folder that an image lies in."""
    stem = Path(listing.table).stem
    named = stem if role_of(stem) and (folders or not alone) else None

    def split_of(entry: _Entry) -> str | None:
        top = entry.file.partition("/")[0]
        if top in folders and (not named or role_of(top) == role_of(named)):
            return top
        return named

    return listing._replace(entries=[entry._replace(split=entry.split or split_of(entry)) for entry in listing.entries])


def _under_one_root(folder: Path, listing: _Listing) -> tuple[Tree, _Listing]:
    """Ids are relative to a folder that holds every image, so none can lead out of another folder."""
    # Unlike resolve, abspath keeps the names of links.
    files = [Path(os.path.abspath(folder / entry.file)) for entry in listing.entries]  # noqa: PTH100
    holders, root = {file.parent for file in files}, Path(os.path.abspath(folder))  # noqa: PTH100
    if not all(holder.is_relative_to(root) for holder in holders):
        with suppress(ValueError):
            root = Path(os.path.commonpath(list(holders)))
    if not all(holder.is_relative_to(root) for holder in holders):
        raise InputError(f"{folder / listing.table} lists images on several drives. Gather them on one.")
    paths = (file.relative_to(root).as_posix() for file in files)
    entries = [entry._replace(file=path) for entry, path in zip(listing.entries, paths, strict=True)]
    return Folder(root), listing._replace(entries=entries)


def _list_split(tree: Tree, listings: Sequence[_Listing], split: str | None) -> ImageSet:
    everything = [entry for listing in listings for entry in listing.entries]
    chosen = [entry for entry in everything if entry.split == split]
    entries = sorted(_once_each(chosen))
    twice = +Counter({"listed twice": len(chosen) - len(entries)})
    form = next(listing.form for listing in listings if any(entry.split == split for entry in listing.entries))
    images = list_files(tree, [entry.file for entry in entries], split, twice, form)
    classes = {entry.label for entry in everything if entry.label}.union(*(listing.classes for listing in listings))
    grouped = images.with_groups([entry.group for entry in entries])
    return grouped.with_labels([entry.label or None for entry in entries], sorted(classes))


def _once_each(entries: Iterable[_Entry]) -> list[_Entry]:
    first: dict[str, _Entry] = {}
    for entry in entries:
        if (above := first.setdefault(entry.file, entry)).label != entry.label:
            raise InputError(f"{entry.where}: {entry.file} is '{entry.label}', and above '{above.label}'. Keep one.")
    return list(first.values())
