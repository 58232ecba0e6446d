"""Tables as people and tools save them, and which of their columns hold the labels, the splits and the groups."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from tintproof.data.decoding import is_image_name
from tintproof.data.imageset import evident_delimiter, joined, parts_of
from tintproof.data.source import role_of
from tintproof.errors import InputError, reason, some
from tintproof.options import Layout

LABEL_TITLES = ("label", "labels", "class", "cls", "classname", "labelname", "category", "target")
_NUMBERED_LABEL_TITLES = ("classid", "labelid", "categoryid", "classidx", "labelidx", "y")
_SPLIT_TITLES = ("split", "set", "subset", "partition", "phase", "usage", "dataset")
# For a column of yes and no: the splits that the two stand for.
_SPLIT_FLAGS = {
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), ("val", "train")),
    "istest": ("test", "train"),
    **dict.fromkeys(("istrain", "istraining", "istrainingimage"), ("train", "test")),
}
_GROUP_TITLES = ("group", "groupid", "patient", "patientid", "subject", "subjectid", "scene", "sceneid", "videoid")
# What tables say about an image that is never its class.
_DESCRIPTIONS = {"id", "imageid", "idx", "index", "key", "unnamed0", "width", "height", "url", "caption", "text"}
_FILE_TITLES = {"path", "filepath", "imagepath", "imagefilepath", "file", "filename"}
_YES, _NO = {"1", "true", "yes"}, {"0", "false", "no"}
_NOT_A_NUMBER = {"na", "n/a", "#n/a", "nan", "null", "none"}

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json")
IMAGE_TITLES = ("path", "filepath", "imagepath", "file", "filename", "image", "img", "imagename", "imageid", "id")

_ROWS_TO_LOOK_AT = 200

IsFile = Callable[[str], bool]


class Column(NamedTuple):
    title: str
    cells: Sequence[str]  # An empty one has no value.


@dataclass(frozen=True)
class Meanings:
    """A value for each row, or None where the table has no such column."""

    label_title: str | None
    labels: Sequence[str] | None
    splits: Sequence[str] | None
    groups: Sequence[str] | None


def plain_title(title: str) -> str:
    return re.sub(r"[\W_]", "", title).casefold()


def column_titled(table: object, columns: Sequence[Column], wanted: str, option: str) -> Column:
    for matches in (str.__eq__, lambda title, other: plain_title(title) == plain_title(other)):
        if found := [column for column in columns if matches(column.title, wanted)]:
            return found[0]
    titles = some((column.title for column in columns), 8)
    raise InputError(f"{table} has nothing under '{wanted}'. Pass {option} with one of {titles or 'its columns'}.")


def interpret(
    table: object,
    columns: Sequence[Column],
    layout: Layout,
    place: Callable[[int], str],
    declared_labels: Collection[str] = (),
) -> Meanings:
    """`columns` leave out that of the images. `place` names a row in a message, as in `line 7`."""
    chosen = {
        kind: column_titled(table, columns, wanted, f"--{kind}-column")
        for kind in ("split", "group")
        if (wanted := getattr(layout, f"{kind}_column"))
    }
    named = _named_label_columns(table, columns, layout.label_column) if layout.label_column else []
    free = [column for column in columns if any(column.cells) and column not in (*chosen.values(), *named)]
    split = chosen.get("split") or _split_column(table, free)
    free = [column for column in free if column is not split]
    found = named or (_label_columns(table, free, declared_labels) if layout.labeled else [])
    label = (
        _from_one_hot(table, list(map(_with_zero_for_minus_one, found)), place)
        if len(found) > 1
        else next(iter(found), None)
    )
    group = chosen.get("group") or _first_titled([column for column in free if column is not label], _GROUP_TITLES)
    return Meanings(
        label_title=label and label.title,
        labels=_labels(label.cells) if label and layout.labeled else None,
        splits=split and _splits(table, split, place),
        groups=group and group.cells,
    )


def _first_titled(columns: Sequence[Column], titles: Sequence[str]) -> Column | None:
    return next((column for title in titles for column in columns if plain_title(column.title) == title), None)


def _split_column(table: object, columns: Sequence[Column]) -> Column | None:
    def names_splits(column: Column) -> bool:
        title, values = plain_title(column.title), {cell for cell in column.cells if cell}
        if title in _SPLIT_FLAGS:
            return _is_yes_or_no(column)
        if title in LABEL_TITLES or len(values) > 10:
            return False
        roles = {*map(role_of, values)}
        return bool(roles - {None}) if title in _SPLIT_TITLES else len(roles) > 1 and None not in roles

    if named := _first_titled(columns, ["split"]):
        return named
    if len(found := list(filter(names_splits, columns))) > 1:
        titles = some(column.title for column in found)
        raise InputError(f"{table} has several columns of splits ({titles}). Choose one with --split-column.")
    return found[0] if found else None


def _splits(table: object, column: Column, place: Callable[[int], str]) -> list[str]:
    if "" in column.cells:
        raise InputError(f"{table}, {place(column.cells.index(''))} has no split. Fill it in, or remove the row.")
    if (names := _SPLIT_FLAGS.get(plain_title(column.title))) and _is_yes_or_no(column):
        return [names[_whole(cell).lower() in _NO] for cell in column.cells]
    return [_whole(cell).lower() for cell in column.cells]


def _named_label_columns(table: object, columns: Sequence[Column], wanted: str) -> list[Column]:
    """One title, or one-hot columns as `first..last`."""
    ends = [wanted] if any(column.title == wanted for column in columns) else wanted.split("..", 1)
    places = [columns.index(column_titled(table, columns, title, "--label-column")) for title in ends]
    return list(columns[min(places) : max(places) + 1])


def _label_columns(table: object, columns: Sequence[Column], declared: Collection[str]) -> list[Column]:
    """Several are one-hot."""
    unnamed = [column for column in columns if plain_title(column.title) not in _DESCRIPTIONS | _FILE_TITLES]
    preferences = (
        [column for column in columns if plain_title(column.title) in ("label", "labels") and column.title in declared],
        [column for column in columns if plain_title(column.title) in LABEL_TITLES],
        [column for column in columns if column.title in declared],
        [column for column in columns if plain_title(column.title) in _NUMBERED_LABEL_TITLES],
        [column for column in unnamed if plain_title(column.title) not in _GROUP_TITLES and not _counts_rows(column)],
        [column for column in unnamed if plain_title(column.title) in ("group", "scene", "subject")],
    )
    candidates = next(filter(None, preferences), [])
    if len(candidates) <= 1:
        return candidates
    candidates = list(map(_with_zero_for_minus_one, candidates))
    marks = list(filter(_is_mostly_yes_or_no, candidates))
    if marks == candidates:
        return candidates
    titles = [column.title for column in candidates]
    remedy = f"Pass --label-column with one of {some(titles, 8)}" if any(titles) else "Add a header: path,label"
    if len(marks) > 1 and all(titles):
        remedy = f"For one-hot columns, pass --label-column '{marks[0].title}..{marks[-1].title}'. Or name one"
    raise InputError(f"{table} has several columns that could be the label. {remedy}, or pass --no-labels.")


def _counts_rows(column: Column) -> bool:
    """The nameless index that pandas and R put first."""
    cells = column.cells
    return not column.title and len(cells) > 20 and len(set(cells)) == len(cells) and all(map(str.isdecimal, cells))


def _from_one_hot(table: object, columns: Sequence[Column], place: Callable[[int], str]) -> Column:
    if column := next((each for each in columns if not _is_yes_or_no(each)), None):
        row = next(row for row, cell in enumerate(column.cells) if not _is_a_mark(cell))
        raise InputError(
            f"{table}, {place(row)} has '{column.cells[row]:.40}' under '{column.title}', where one-hot columns take "
            "0 or 1. Mend it, or choose with --label-column."
        )
    rows = zip(*(column.cells for column in columns), strict=True)
    marked = (
        [column.title for column, cell in zip(columns, row, strict=True) if _whole(cell).lower() in _YES]
        for row in rows
    )
    return Column("one-hot columns", list(map(joined, marked)))


def _with_zero_for_minus_one(column: Column) -> Column:
    """CelebA writes no as -1. Beside 0 it would mean unsure."""
    is_signed = set(map(_whole, column.cells)) <= {"-1", "1"}
    return (
        column._replace(cells=["0" if cell.startswith("-") else cell for cell in column.cells]) if is_signed else column
    )


def _is_a_mark(cell: str) -> bool:
    return _whole(cell).lower() in {*_YES, *_NO, ""}


def _is_yes_or_no(column: Column) -> bool:
    return all(map(_is_a_mark, set(column.cells)))


def _is_mostly_yes_or_no(column: Column) -> bool:
    counts = Counter(filter(None, column.cells))
    return 2 * sum(count for cell, count in counts.items() if _is_a_mark(cell)) > counts.total()


def _labels(cells: Sequence[str]) -> list[str]:
    """-1 stands for no label, except beside 1 alone. So does NA among numbers, while among names it is a class."""
    if delimiter := evident_delimiter(set(cells)):
        return [joined(parts_of(cell, delimiter)) for cell in cells]
    spelled = {cell: _whole(cell) for cell in set(cells)}
    others = {name for name in spelled.values() if name and name.lower() not in _NOT_A_NUMBER}
    are_numbers = bool(others) and all(name.lstrip("-").isdecimal() for name in others)
    for cell, name in spelled.items():
        if (name == "-1" and others != {"-1", "1"}) or (are_numbers and name not in others):
            spelled[cell] = ""
    return [spelled[cell] for cell in cells]


def _whole(cell: str) -> str:
    """A column of numbers with a gap is saved as decimals."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", cell)


class Table(NamedTuple):
    columns: list[Column]
    lines: list[int]  # Where each row starts in the file.
    classes: list[str] | None = None  # All classes in order, if the file says.


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read_table(name: str, content: bytes, is_file: IsFile) -> Table | None:
    """None if the file lists no images. `is_file` tells whether a cell names an image that exists."""
    try:
        text = content.decode("utf-8-sig")
        if name.lower().endswith(".jsonl"):
            lines = enumerate(text.split("\n"), 1)
            return _from_records(name, {number: json.loads(line) for number, line in lines if line.strip()})
        if name.lower().endswith(".json"):
            return _from_fiftyone(name, json.loads(text))
        return _from_csv(name, text, is_file)
    except InputError:
        raise
    except (ValueError, csv.Error) as error:
        kind = "valid JSON" if name.lower().endswith((".json", ".jsonl")) else "CSV, with every quote closed,"
        raise InputError(f"{name} cannot be read ({reason(error)}). Save it as {kind} in UTF-8.") from error


def _from_records(name: str, records: Mapping[int, Any]) -> Table | None:
    if not records or not all(isinstance(record, dict) for record in records.values()):
        return None
    columns = []
    for title in dict.fromkeys(title for record in records.values() for title in record):
        values = [record.get(title) for record in records.values()]
        if not any(isinstance(value, list | dict) for value in values):
            columns.append(Column(title, ["" if value is None else str(value).strip() for value in values]))
        elif plain_title(title) in LABEL_TITLES:
            columns.append(Column(title, listed_labels(name, title, values)))
    return Table(columns, list(records))


def listed_labels(table: object, title: str, values: Iterable[Any]) -> list[str]:
    """Labels that are stored as lists."""
    labels = []
    for value in values:
        items = value if isinstance(value, list) else [] if value is None else [value]
        if any(isinstance(item, list | dict) for item in items):
            raise InputError(
                f"{table} has more than classes under '{title}' ({value!s:.40}). "
                "Give boxes in COCO's JSON or YOLO's layout, or pass --no-labels."
            )
        labels.append(joined(items))
    return labels


def _from_fiftyone(name: str, stored: Any) -> Table | None:
    """`labels` maps each file's stem to a name, to a number in `classes`, or to a dict with either as `label`."""
    if not isinstance(stored, dict) or not isinstance(stored.get("labels"), dict):
        return None
    classes = stored.get("classes") or None

    def spelled(label: Any) -> Any:
        label = label.get("label") if isinstance(label, dict) else label
        return classes[label] if classes and isinstance(label, int) and 0 <= label < len(classes) else label

    labels = listed_labels(name, "labels", map(spelled, stored["labels"].values()))
    columns = [Column("file", list(stored["labels"])), Column("label", labels)]
    return Table(columns, list(range(1, len(labels) + 1)), classes)


def _from_csv(name: str, text: str, is_file: IsFile) -> Table | None:
    def fit(delimiter: str) -> tuple[int, int]:
        """The right delimiter is the one that cuts out files that exist."""
        cells = [cell for row in _rows(text, delimiter, _ROWS_TO_LOOK_AT) for cell in row.cells]
        return sum(map(is_file, cells)), sum(map(is_image_name, cells))

    delimiter = max(",;\t|", key=fit)
    rows = _rows(text, delimiter)
    has_suffixes = any(is_image_name(cell) for row in rows for cell in row.cells)
    names_an_image = is_image_name if has_suffixes else is_file
    for row in rows:
        _require_closed_quotes(name, row, delimiter, names_an_image)
    first = next((at for at, row in enumerate(rows) if any(map(names_an_image, row.cells))), None)
    if first is None:
        return None
    header, rows = _part_header(rows, first)
    for row in rows:
        if header and len(row.cells) > len(header):
            raise InputError(
                f"{name}, line {row.line} has more cells than the header. Name each column, and quote text."
            )
    width = max((len(row.cells) for row in rows), default=0)
    columns = [
        Column(header[at] if header else "", [row.cells[at] if at < len(row.cells) else "" for row in rows])
        for at in range(width)
    ]
    return Table(columns, [row.line for row in rows])


def _rows(text: str, delimiter: str, most: int | None = None) -> list[_Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows, line = [], 1
    for raw in islice(reader, most):
        cells = [cell.strip() for cell in raw]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append(_Row(line, cells))
        line = reader.line_num + 1
    return rows


def _require_closed_quotes(name: str, row: _Row, delimiter: str, names_an_image: IsFile) -> None:
    """A note may run over several lines. A cell that runs over other images has swallowed their rows."""
    for cell in row.cells:
        if "\n" in cell and any(
            names_an_image(part.strip(' "')) for line in cell.split("\n")[1:] for part in line.split(delimiter)
        ):
            raise InputError(f"{name}, line {row.line} opens a quote that it does not close. Close or remove it.")


def _part_header(rows: list[_Row], first_image: int) -> tuple[list[str], list[_Row]]:
    """The header, if any, and the rows below it. A title above them does no harm."""
    above = rows[:first_image]
    titled = [at for at, row in enumerate(above) if {*map(plain_title, row.cells)} & {*IMAGE_TITLES, *LABEL_TITLES}]
    if titled:
        header, rows = rows[titled[-1]].cells, rows[titled[-1] + 1 :]
    else:
        header = above[-1].cells if above and len(above[-1].cells) > 1 else []
        rows = rows[first_image:]
    return header, [row for row in rows if row.cells != header]
