"""Several labels for one image. Every reader passes them on as one text, so that they share the rules for labels."""

from collections import Counter
from collections.abc import Collection, Iterable

SEPARATOR = "\x1f"  # ASCII's unit separator, which no name holds.


def joined(labels: Iterable[object]) -> str:
    return SEPARATOR.join(map(str, labels))


def parts_of(text: str, delimiter: str = SEPARATOR) -> list[str]:
    return sorted({part.strip() for part in text.split(delimiter)} - {""})


def evident_delimiter(cells: Collection[str]) -> str | None:
    """One whose parts recur elsewhere. Names hold commas and spaces too, so those parts must also stand alone."""
    for delimiter in ";|, ":
        lists = [parts for cell in cells if len(parts := parts_of(cell, delimiter)) > 1]
        uses = Counter(part for parts in lists for part in parts)
        recurring = [part for part in uses if uses[part] + (part in cells) > 1]
        are_names = delimiter in ";|" or (len(lists) > 1 and all(part in cells for part in uses))
        if len(recurring) > 1 and are_names:
            return delimiter
    return None
