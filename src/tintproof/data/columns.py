"""Which of a table's columns hold the labels, the splits and the groups. CSV, JSON and parquet share these rules."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tintproof.data.label_sets import evident_delimiter, joined, parts_of
from tintproof.data.layout import Layout
from tintproof.data.splits import role_of
from tintproof.errors import InputError, some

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
