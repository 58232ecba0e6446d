"""Users' text in a terminal."""

from rich.text import Text


def plain(text: object, style: str = "") -> Text:
    """Users' text as text: no markup, and no control characters that a terminal would obey."""
    return Text("".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text)), style)
