"""Writes the study's tables and figures as HTML, Markdown, CSV and LaTeX."""

import base64
import csv
import io
from collections.abc import Sequence
from pathlib import Path

from tintproof.paper.figures import Picture
from tintproof.paper.tables import Cell, Table
from tintproof.report.html import render
from tintproof.report.schema import Summary
from tintproof.runtime.files import atomic_file

PAGE, _MARKDOWN = "study.html", "study.md"

_LATEX = str.maketrans({char: f"\\{char}" for char in "%&#_$"})


def publish(out: Path, about: Summary, tables: Sequence[Table], pictures: Sequence[Picture]) -> Path:
    """No user's text reaches a table: its names are the study's own."""
    images = {picture.file: _png(picture) for picture in pictures}
    texts = {f"tables/table-{table.number}.csv": _csv(table) for table in tables}
    texts |= {f"tables/table-{table.number}.tex": _latex(table) for table in tables}
    sections = [f"# {about.headline}", "\n".join(f"- {detail}" for detail in about.details), about.advice]
    sections += [f"## {picture.title}\n\n{picture.caption}.\n\n![]({picture.file})" for picture in pictures]
    texts[_MARKDOWN] = "\n\n".join([*sections, *map(_markdown, tables)]) + "\n"
    encoded = {file: base64.b64encode(content).decode() for file, content in images.items()}
    texts[PAGE] = render("study.html", verdict=about, tables=tables, pictures=pictures, images=encoded, text=_text)
    for name, content in (images | {name: text.encode() for name, text in texts.items()}).items():
        with atomic_file(out / name) as draft:
            draft.write_bytes(content)
    return out / PAGE


def _png(picture: Picture) -> bytes:
    picture.figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()


def _text(cell: Cell) -> str:
    return "" if cell is None else f"{cell:z.2f}" if isinstance(cell, float) else str(cell)


def _cells(table: Table) -> list[list[str]]:
    return [table.headers, *([_text(cell) for cell in row] for row in table.rows)]


def _csv(table: Table) -> str:
    csv.writer(text := io.StringIO()).writerows(_cells(table))
    return text.getvalue()


def _markdown(table: Table) -> str:
    header, *rows = (f"| {' | '.join(row)} |" for row in _cells(table))
    return "\n".join([f"## Table {table.number}\n\n{table.title}.\n", header, "|---" * len(table.headers) + "|", *rows])


def _latex(table: Table) -> str:
    columns = "".join("l" if table.holds_words(column) else "r" for column in range(len(table.headers)))
    headers, *body = ([cell.translate(_LATEX) for cell in row] for row in _cells(table))
    header, *rows = (" & ".join(row) + r" \\" for row in (map(_stacked, headers, columns), *body))
    lines = [r"% Needs \usepackage{booktabs,graphicx}.", r"\begin{table}", rf"\caption{{{table.title}.}}"]
    lines += [r"\resizebox{\linewidth}{!}{%", rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule"]
    return "\n".join([*lines, *rows, r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""])


def _stacked(header: str, side: str) -> str:
    """One word to a line, or the headers would set the table's width and shrink its figures."""
    words = r"\strut\\".join(header.split())
    return rf"\shortstack[{side}]{{{words}\strut}}"
