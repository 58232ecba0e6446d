"""CSV files that list images and their labels, as people and spreadsheets save them."""

import csv
import io
import os
import re
import unicodedata
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tintproof.data.decoding import is_image_name
from tintproof.data.folders import list_files
from tintproof.data.imageset import ImageSet
from tintproof.data.source import Source
from tintproof.data.trees import Folder
from tintproof.errors import InputError, reason, some

MANIFEST_SUFFIXES = (".csv", ".tsv")

_LABEL_HEADERS = ("label", "labels", "class", "classname", "labelname", "category", "target")
_PATH_HEADERS = ("path", "filepath", "imagepath", "file", "filename", "image", "img")
_ROWS_TO_LOOK_AT = 200


class _Row(NamedTuple):
    line: int
    cells: list[str]

    def at(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""


def open_manifest(path: Path, labeled: bool, label_column: str | None) -> Source:
    header, rows = _read_table(path)
    names = [_plain(name) for name in header]
    path_at = _path_column(path, names, rows[0])
    split_at = names.index("split") if "split" in names else None
    label_at = _label_column(path, header, rows, {path_at, split_at}, label_column) if labeled else None
    for row in rows:
        if not is_image_name(row.at(path_at)):
            raise InputError(f"{path}, line {row.line}: '{row.at(path_at)}' is no image file's name. Mend that row.")
        if header and len(row.cells) > len(header):
            raise InputError(
                f"{path}, line {row.line} has more cells than the header. Name each column, and quote text."
            )
        if split_at is not None and not row.at(split_at):
            raise InputError(f"{path}, line {row.line} has no split. Fill it in, or remove the row.")

    # Ids are relative to a folder that holds every image, so none can lead out of another folder.
    folder = os.path.abspath(path.parent)  # noqa: PTH100  # Unlike resolve, it keeps the names of links.
    files = {row.line: _file(folder, row.at(path_at)) for row in rows}
    holders = {os.path.dirname(file) for file in files.values()}  # noqa: PTH120
    root = Path(folder if os.path.commonpath([folder, *holders]) == folder else os.path.commonpath(holders))
    classes = sorted({_label(row.at(label_at)) for row in rows} - {""})

    def list_split(split: str | None) -> ImageSet:
        labels: dict[str, str] = {}
        chosen = [row for row in rows if row.at(split_at).lower() == (split or "")]
        for row in chosen:
            name, label = Path(files[row.line]).relative_to(root).as_posix(), _label(row.at(label_at))
            if labels.setdefault(name, label) != label:
                raise InputError(f"{path}, line {row.line}: {name} is '{label}', and above '{labels[name]}'. Keep one.")
        listed = sorted(labels)
        images = list_files(Folder(root), listed, split, +Counter({"listed twice": len(chosen) - len(listed)}))
        return images.named(path).with_labels([labels[name] or None for name in listed], classes)

    return Source(str(path), {row.at(split_at).lower() for row in rows} - {""}, list_split)


def _read_table(path: Path) -> tuple[list[str], list[_Row]]:
    """The header, if any, and the rows. These start at the first image, so a title above them does no harm."""
    try:
        text = path.read_text("utf-8-sig")
        rows = _rows(text, max(",;\t|", key=lambda delimiter: _fit(path, _rows(text, delimiter, _ROWS_TO_LOOK_AT))))
    except (UnicodeError, csv.Error) as error:
        raise InputError(f"{path} cannot be read ({reason(error)}). Save it as CSV in UTF-8.") from error
    first = next((at for at, row in enumerate(rows) if any(map(is_image_name, row.cells))), None)
    if first is None:
        raise InputError(f"{path} lists no image files. Give it a column of paths such as cats/1.jpg, in UTF-8.")
    above = rows[:first]
    named = [at for at, row in enumerate(above) if {*map(_plain, row.cells)} & {*_PATH_HEADERS, *_LABEL_HEADERS}]
    if named:
        header, rows = rows[named[-1]].cells, rows[named[-1] + 1 :]
    else:
        header, rows = above[-1].cells if above and len(above[-1].cells) > 1 else [], rows[first:]
    return header, [row for row in rows if row.cells != header]


def _rows(text: str, delimiter: str, most: int | None = None) -> list[_Row]:
    reader, rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), []
    for raw in islice(reader, most):
        cells = [cell.strip() for cell in raw]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append(_Row(reader.line_num, cells))
    return rows


def _fit(path: Path, rows: list[_Row]) -> tuple[int, int]:
    """The right delimiter is the one that cuts out files that exist."""
    names = [cell.replace("\\", "/") for row in rows for cell in row.cells if is_image_name(cell)]
    return sum(os.path.isfile(path.parent / name) for name in names), len(names)  # noqa: PTH113


def _path_column(path: Path, names: list[str], first: _Row) -> int:
    columns = [at for at, cell in enumerate(first.cells) if is_image_name(cell)]
    named = [names.index(name) for name in _PATH_HEADERS if name in names]
    if len(columns) != 1:
        columns = [at for at in named if at in columns or not columns][:1]
    if not columns:
        raise InputError(f"{path}, line {first.line}: it is unclear which column holds the images. Head it 'path'.")
    return columns[0]


def _label_column(
    path: Path, header: list[str], rows: list[_Row], taken: set[int | None], wanted: str | None
) -> int | None:
    width = max(len(row.cells) for row in rows)
    free = [at for at in range(width) if at not in taken and any(row.at(at) for row in rows)]
    titles = {at: header[at] if at < len(header) else "" for at in free}
    named = [at for at in free if _plain(titles[at]) in ([_plain(wanted)] if wanted else _LABEL_HEADERS)]
    if len(candidates := named if named or wanted else free) == 1:
        return candidates[0]
    if not candidates and not wanted:
        return None
    problem = f"has no labels under '{wanted}'" if wanted else "has several columns that could be the label"
    remedy = f"Pass --label-column with one of {some(titles.values(), 8)}" if header else "Add a header: path,label"
    raise InputError(f"{path} {problem}. {remedy}, or pass --no-labels.")


def _file(folder: str, typed: str) -> str:
    """macOS and other systems compose accents differently, and a list may have come from either."""
    path = os.path.normpath(Path(folder, typed.replace("\\", "/")))
    spellings = [] if path.isascii() else [path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD"))]
    return next(filter(os.path.exists, spellings), path)


def _plain(header: str) -> str:
    return re.sub(r"[\W_]", "", header).casefold()


def _label(cell: str) -> str:
    """A column of numbers with a gap is saved as decimals. -1 stands for no label."""
    whole = re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", cell)
    return "" if whole == "-1" else whole
