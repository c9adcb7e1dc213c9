"""Records from CSV and its relatives. Every cell is text, as typed but for the spaces that pad it.

The header is the first line that names known columns, which also settles the delimiter.
"""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from .columns import Options, listing, normalize_column_name
from .records import MAX_ROW_SIZE, TOO_LARGE, BadRow, Notes, Record

# Half of a character, which no decoded text holds.
DELIMITERS, HIDDEN = ",\t;|", "\ud800"
TOTAL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)


class Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]
    roles: int
    is_padded: bool = False


def find_header(head: list[tuple[int, str]], options: Options) -> Header | None:
    """The likeliest header among a file's first lines; None if they are all empty."""
    if options.by_index and head:
        return _numbered_header(head, options)
    found = []
    for number, line in head:
        for delimiter in DELIMITERS:
            # No header is this long, and csv would raise on a field over its default limit.
            cells = [cell.strip() for cell in next(csv.reader([line[:100_000]], _dialect(delimiter, strict=False)))]
            if any(cells):
                found.append(Header(number, delimiter, cells, options.roles_among(cells), f"{delimiter} " in line))
    # One known name among several is enough, or a later row of such words could pass for the header.
    ranks = [(one.roles and min(2, sum(map(bool, one.cells))), -one.line, one.roles, len(one.cells)) for one in found]
    return found[ranks.index(max(ranks))] if found else None


def _numbered_header(head: list[tuple[int, str]], options: Options) -> Header:
    """Columns by their place, from 0. The delimiter is that which gives most rows the first one's width."""
    lines = [line[:100_000] for _, line in head]
    tables = {mark: [*filter(any, csv.reader(lines, _dialect(mark, strict=False)))] or [[]] for mark in "\t,;|"}
    mark = max(tables, key=lambda m: sum(len(row) == len(tables[m][0]) > 1 for row in tables[m]))
    first, line = [cell.strip() for cell in tables[mark][0]], next((n for n, text in head if text.strip()), 0)
    # The numbers may be names after all, as pandas writes them.
    if options.roles_among(first) == 2 or ("".join(first).isdigit() and options.roles_among(first)):
        return Header(line, mark, first, 2)
    return Header(line if Options().roles_among(first) == 2 else 0, mark, list(map(str, range(len(first)))), 2)


def _dialect(delimiter: str, strict: bool) -> type[csv.Dialect]:
    return type("Table", (csv.excel,), {"delimiter": delimiter, "skipinitialspace": True, "strict": strict})


def table_records(
    lines: Iterator[tuple[int, str]], name: str, header: Header, options: Options, notes: Notes
) -> Iterator[Record]:
    for number, line in islice(lines, header.line):
        if number < header.line and line.strip(DELIMITERS + ' \n"') and not line.startswith("sep="):
            notes.add(f"{name}, line {number}", "skipped, as it stands above the header")
    named = [cell for cell in header.cells if cell]
    if len(set(named)) < len(named):
        raise ValueError(f"{name}, line {header.line}: the header {listing(named)} repeats a name; rename one")
    prompts = [i for i, column in enumerate(header.cells) if normalize_column_name(column) in options.prompt_names]
    where, last, width = "", [""], None
    for place, cells in _rows(lines, name, header):
        if cells == header.cells:
            notes.add(place, "skipped, as it repeats the header")
        elif fault := _width_fault(cells, width or len(cells), header):
            yield place, BadRow(fault)
        else:
            where, last, width = place, cells, len(cells)
            columns = enumerate(zip(header.cells, cells, strict=False), 1)
            yield where, {column or f"column_{index}": cell for index, (column, cell) in columns if column or cell}
    if any(TOTAL.fullmatch(last[index]) for index in prompts if index < len(last)):
        raise ValueError(f"{where}: the last row's prompt is that of a row of totals; remove it")
    if TOTAL.fullmatch(first := next(filter(None, last), "")) or first.casefold() == "sum":
        notes.add(where, f"the last row starts with {first!r}; if it is a row of totals, remove it")


def _rows(lines: Iterator[tuple[int, str]], name: str, header: Header) -> Iterator[tuple[str, list[str]]]:
    # The limit is the process's own, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    # Padding is skipped. But unless the header has some, several spaces are indentation, and are hidden from that.
    indented = re.compile("(?!)" if header.is_padded else rf'(?:^|(?<={re.escape(header.delimiter)})) {{2,}}+(?!")')
    hidden = (indented.sub(lambda found: HIDDEN * len(found[0]), line) for _, line in lines)
    reader = csv.reader(hidden, _dialect(header.delimiter, strict=True))
    start = header.line + 1
    try:
        for raw in reader:
            cells = [cell.replace(HIDDEN, " ").rstrip("" if "\n" in cell else " ") for cell in raw]
            if "".join(cells).strip():
                yield f"{name}, line {start}", cells
            start = header.line + reader.line_num + 1
    except csv.Error as error:
        cause = str(error).replace("\t", "\\t")
        if "field limit" in cause:
            raise ValueError(f"{name}, line {start}: a quote is never closed, or {TOO_LARGE}") from None
        raise ValueError(
            f"{name}, line {start}: a quoted cell does not close where it should ({cause}); "
            "put the whole cell in quotes and double the quotes inside it"
        ) from None


def _width_fault(cells: list[str], width: int, header: Header) -> str | None:
    """An unquoted delimiter shifts every later cell, so rows may differ from the header only all alike."""
    size = len(header.cells)
    if any(cells[size:]) or any(header.cells[len(cells) :]):
        other = f"the header on line {header.line} has {size}" if header.line else f"the first has {size}"
    elif len(cells) != width:
        other = f"the rows above have {width}"
    else:
        return None
    return (
        f"this row has {len(cells)} cells, but {other}; "
        f"give every row all its cells, and quote any cell that contains {header.delimiter!r}"
    )
