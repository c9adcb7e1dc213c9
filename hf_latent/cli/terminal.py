"""Printing. Users' text is never read as markup or as terminal escapes."""

import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

# The characters that reorder the text around them.
_DIRECTIONAL = {*map(chr, range(0x202A, 0x202F)), *map(chr, range(0x2066, 0x206A))}


def as_plain_text(value: Any) -> str:
    """`value` as text, with control characters spelt out."""
    return "".join(
        ascii(char)[1:-1]
        if char in _DIRECTIONAL or (unicodedata.category(char) == "Cc" and char not in "\n\t")
        else char
        for char in str(value)
    )


def say(value: Any = "") -> None:
    print(as_plain_text(value), flush=True)


def show_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(title=Text(as_plain_text(title)), title_justify="left", title_style="bold", min_width=len(title))
    for column in columns:
        table.add_column(Text(as_plain_text(column)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(as_plain_text(cell)) for cell in row))
    console = Console()
    # A pipe or a log file has no width to fit.
    (console if console.is_terminal else Console(width=160)).print(table)
