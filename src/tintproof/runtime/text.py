"""Users' text in a terminal."""

from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.text import Text


def plain(text: object, style: str = "") -> Text:
    """Users' text as text: no markup, and no control characters that a terminal would obey."""
    return Text("".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text)), style)


class Unwrapped:
    """One line that the terminal may fold but that has no breaks of its own, so that it can be pasted."""

    def __init__(self, text: str) -> None:
        self._text = plain(text).plain

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Segment(self._text)
        yield Segment.line()
