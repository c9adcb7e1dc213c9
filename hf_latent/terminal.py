"""Printing. Users' text is never read as markup or as terminal escapes."""

import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from .model import LatentConfig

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


def say_if_nothing_is_familiar(config: LatentConfig) -> None:
    if config.familiar is None:
        print(
            "This model cannot flag unfamiliar questions until `hf-latent calibrate --familiar` has run.",
            file=sys.stderr,
        )


def show_thoughts(thoughts: Iterable[str]) -> str:
    """On one line, with a bar between two latents."""
    return "│".join(filter(None, thoughts)).replace("\n", "↵")


def show_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """A column that is empty in every row is left out."""
    table = Table(title=Text(as_plain_text(title)), title_justify="left", title_style="bold", min_width=len(title))
    cells = [[as_plain_text(cell) for cell in row] for row in rows]
    shown = [index for index in range(len(columns)) if not cells or any(row[index] for row in cells)]
    for index in shown:
        table.add_column(Text(as_plain_text(columns[index])), overflow="fold")
    for row in cells:
        table.add_row(*(Text(row[index]) for index in shown))
    console = Console()
    # A pipe or a log file has no width to fit.
    (console if console.is_terminal else Console(width=160)).print(table)
