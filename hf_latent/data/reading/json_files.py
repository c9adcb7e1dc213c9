"""Records from JSON: one object a line, an array of objects, or one object that wraps rows or columns.

JSON Lines are read a line at a time, and any other JSON whole.
"""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, TextIO

from .chats import is_message
from .columns import Options, listing
from .records import MAX_ROW_SIZE, TOO_DEEP, BadRow, Record
from .text import JOINED, numbered_lines

VALUE_START, CUT_SHORT = re.compile(r"[^ \t\n\r]"), "it is cut short"
RULES = "JSON needs closed double quotes, and has no comments, code fences or trailing commas"


class WrittenFloat(float):
    """A float that remembers its digits, so that an answer is not rounded to a double."""

    written: str


def _float(text: str) -> float:
    number = WrittenFloat(text)
    number.written = text
    return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ValueError(f"a key appears twice among {listing(key for key, _ in pairs)}; keep one")
    return result


DECODER = json.JSONDecoder(parse_float=_float, object_pairs_hook=_object)


def json_records(file: TextIO, name: str, options: Options, may_wrap: bool) -> Iterator[Record]:
    first = next((line for line in iter(lambda: file.readline(MAX_ROW_SIZE), "") if line.strip()), "")
    file.seek(0)
    goes_on = any(isinstance(value, BadRow) and CUT_SHORT in str(value) for _, value in _values(first, name, 1))
    is_whole = goes_on or len(first) >= MAX_ROW_SIZE
    texts = [(1, file.read())] if is_whole else numbered_lines(file, name)
    values = (record for number, text in texts for record in _values(text, name, number, is_whole))
    head = list(islice(values, 2))
    for where, value in chain(head, values):
        is_only = may_wrap and len(head) == 1
        is_chat = isinstance(value, list) and any(is_message(one) and not options.roles_among(one) for one in value[:1])
        if isinstance(value, list) and not is_chat and (is_only or not options.by_index):
            yield from ((f"{where}, row {number}", row) for number, row in enumerate(value, 1))
        else:
            yield from _unwrap(value, where, name, options) if is_only and isinstance(value, dict) else [(where, value)]


def _values(text: str, name: str, line: int, is_whole: bool = False) -> Iterator[Record]:
    """Those in `text`, which starts on that `line`. A fault in one line is a `BadRow`, and in a whole file an error."""
    at = end = 0
    while found := VALUE_START.search(text, end):
        at, line = found.start(), line + text.count("\n", at, found.start())
        try:
            value, end = DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            fault = TOO_DEEP if isinstance(error, RecursionError) else str(error)
            if isinstance(error, json.JSONDecodeError):
                line, rest = line + is_whole * text.count("\n", at, error.pos), text[error.pos :].rstrip()
                cause = f"{error.msg.removesuffix(' at')} at {rest[:20]!r}" if rest else CUT_SHORT
                fault = JOINED if rest.startswith("\ufeff") else f"not valid JSON ({cause}); {RULES}"
            if is_whole:
                raise ValueError(f"{name}, line {line}: {fault}") from None
            value, end = BadRow(fault), len(text)
        yield f"{name}, line {line}", value


def _unwrap(whole: dict[str, Any], where: str, name: str, options: Options) -> Iterator[Record]:
    """The rows of a file that is one object: {"data": [rows]}, {"question": [...], "answer": [...]}, or one row."""
    rows: Any = None
    if not options.roles_among(whole):
        tables = [
            key for key, value in whole.items() if value and isinstance(value, list) and isinstance(value[0], dict)
        ]
        if len(tables) > 1:
            raise ValueError(f"{name}: {listing(tables)} each hold rows; save each as a file of its own")
        rows = whole[tables[0]] if tables else None
    elif all(isinstance(column, list) and dict not in map(type, column[:1]) for column in whole.values()):
        if len({len(column) for column in whole.values()}) > 1:
            raise ValueError(f"{name}: the columns {listing(whole)} differ in length; give each one value a row")
        rows = (dict(zip(whole, values, strict=True)) for values in zip(*whole.values(), strict=True))
    elif all(isinstance(column, dict) for column in whole.values()):
        # What pandas writes by default: each column maps an index to a value.
        index = dict.fromkeys(label for column in whole.values() for label in column)
        rows = ({key: column.get(label) for key, column in whole.items()} for label in index)
    if rows is None:
        yield where, whole
    else:
        yield from ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
