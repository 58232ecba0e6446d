"""Files that list images, as people, spreadsheets and labeling tools save them: CSV, JSON lines, FiftyOne's JSON."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

from tintproof.data.columns import LABEL_TITLES, Column, plain_title
from tintproof.data.decoding import is_image_name
from tintproof.data.label_sets import joined
from tintproof.errors import InputError, reason

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json")
IMAGE_TITLES = ("path", "filepath", "imagepath", "file", "filename", "image", "img", "imagename", "imageid", "id")

_ROWS_TO_LOOK_AT = 200

IsFile = Callable[[str], bool]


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
