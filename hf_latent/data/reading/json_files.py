"""Records from JSON: one object a line, an array of objects, or one object that wraps rows or columns.

Lines and arrays are read a row at a time. Only a wrapping object is held in memory whole.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from .columns import Options, listing
from .records import MAX_ROW_SIZE, SKIP_HINT, TOO_DEEP, TOO_LARGE, BadRow, Record
from .text import JOINED

SPACE = re.compile(r"[ \t\n\r]*")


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


class Cursor:
    """A place in a JSON file, with more than one row's limit of text always buffered ahead of it."""

    def __init__(self, file: TextIO, name: str) -> None:
        self.file, self.name = file, name
        self.text, self.at, self.line, self.ended = "", 0, 1, False

    @property
    def where(self) -> str:
        return f"{self.name}, line {self.line}"

    def move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            if space := SPACE.match(self.text, self.at):
                self.move(space.end())
            if self.ended or len(self.text) - self.at > MAX_ROW_SIZE:
                return self.text[self.at : self.at + 1]
            more = self.file.read(2 * MAX_ROW_SIZE)
            self.text, self.at, self.ended = self.text[self.at :] + more, 0, len(more) < 2 * MAX_ROW_SIZE

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.at += found
        return found

    def value(self, unbounded: bool = False, hint: str = "") -> Record:
        self.peek()
        where = self.where
        try:
            value, end = DECODER.raw_decode(self.text, self.at)
        except json.JSONDecodeError as error:
            cut_by_buffer = error.msg.startswith("Unterminated") or error.pos - self.at >= MAX_ROW_SIZE
            if self.ended or not cut_by_buffer:
                raise ValueError(f"{self._syntax_error(error)}{hint}") from None
            if not unbounded:
                raise ValueError(f"{where}: {TOO_LARGE}") from None
            self.text, self.ended = self.text + self.file.read(), True
            return self.value()
        except RecursionError:
            raise ValueError(f"{where}: {TOO_DEEP}") from None
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None
        self.move(end)
        return where, value

    def line_value(self) -> Record:
        """The next value, or a `BadRow` in place of a line that holds none."""
        where = self.where
        try:
            return self.value()
        except ValueError as error:
            while (end := self.text.find("\n", self.at)) < 0 and not self.ended:
                self.move(len(self.text))
                self.peek()
            self.move(len(self.text) if end < 0 else end)
            return where, BadRow(str(error).partition(": ")[2])

    def _syntax_error(self, error: json.JSONDecodeError) -> ValueError:
        line = self.line + self.text.count("\n", self.at, error.pos)
        near = self.text[error.pos : error.pos + 20].partition("\n")[0]
        if near.startswith("\ufeff"):
            return ValueError(f"{self.name}, line {line}: {JOINED}")
        start = f" in the row that starts on line {self.line}" if line > self.line else ""
        return ValueError(
            f"{self.name}, line {line}: not valid JSON{start} ({error.msg.removesuffix(' at')} at {near!r}); "
            "JSON needs closed double quotes, and has no comments, code fences or trailing commas"
        )


def json_records(file: TextIO, name: str, options: Options, may_wrap: bool) -> Iterator[Record]:
    cursor = Cursor(file, name)
    if may_wrap and cursor.peek() == "{":
        where, first = cursor.value(unbounded=True)
        yield from [(where, first)] if cursor.peek() else _unwrap(first, where, name, options)
    while cursor.peek():
        if (may_wrap or not options.by_index) and cursor.take("["):
            yield from _array(cursor)
        elif may_wrap or options.on_bad_rows == "error":
            yield cursor.value(hint="" if may_wrap else f". {SKIP_HINT}")
        else:
            yield cursor.line_value()


def _array(cursor: Cursor) -> Iterator[Record]:
    count = 0
    while not cursor.take("]"):
        if not cursor.peek():
            raise ValueError(f"{cursor.where}: the file ends before its closing ']'; it was cut short, so save it anew")
        where, value = cursor.value()
        count += 1
        # A minified array is all on line 1.
        yield f"{where}, row {count}", value
        if not cursor.take(",") and cursor.peek() not in ("]", ""):
            raise ValueError(f"{cursor.where}: not valid JSON after row {count}; put ',' or ']' there")


def _unwrap(whole: dict[str, Any], where: str, name: str, options: Options) -> Iterator[Record]:
    """The rows of a file that is one object: {"data": [rows]}, {"question": [...], "answer": [...]}, or one row."""
    rows: Any = None
    if not options.roles_among(whole):
        tables = [key for key, value in whole.items() if value and isinstance(value, list) and _is_row(value[0])]
        if len(tables) > 1:
            raise ValueError(f"{name}: {listing(tables)} each hold rows; save each as a file of its own")
        rows = whole[tables[0]] if tables else None
    elif all(isinstance(column, list) and not any(map(_is_row, column[:1])) for column in whole.values()):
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


def _is_row(value: Any) -> bool:
    return isinstance(value, dict)
