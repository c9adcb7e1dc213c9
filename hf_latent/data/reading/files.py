"""One file as records. Its first bytes, then its extension, then its first lines say which reader it needs."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from .arrow import MAGIC, arrow_file_records
from .columns import Options
from .json_files import json_records
from .records import BadRow, Notes, Record, brief
from .tables import Header, find_header, table_records
from .text import numbered_lines, open_text

JSON_LINES = (".jsonl", ".ndjson")
TABLES = (".csv", ".tsv")
ARROW = (".parquet", ".arrow")
SUFFIXES = (".json", ".txt", *JSON_LINES, *TABLES, *ARROW)
HEAD_LINES = 50
LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
ICOT, BEFORE_EQUATIONS = re.compile(r"\A(?>.*?\|\|).*####"), re.compile(r"\|\|(?=\s*(?:<<|####))")


class IcotRecord(dict[str, str]):
    """Its columns are GSM8k-Aug's, so it carries its own name."""

    shape = "iCoT text"


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def file_records(path: Path, options: Options, notes: Notes) -> Iterator[Record]:
    with path.open("rb") as binary:
        magic = binary.read(6)
    suffix = suffix_of(path)
    if magic.startswith(MAGIC):
        yield from arrow_file_records(path, magic)
        return
    with open_text(path, options.encoding) as file:
        if suffix in ARROW:
            raise ValueError(f"{path.name}: the file does not start as {suffix} files do; fetch or rename it")
        is_json = suffix in (".json", *JSON_LINES) or LOOKS_LIKE_JSON.match(file.read(4096))
        file.seek(0)
        if is_json:
            yield from json_records(file, path.name, options, may_wrap=suffix not in JSON_LINES)
        else:
            is_table = suffix in TABLES or options.by_index
            yield from _line_records(numbered_lines(file, path.name), path.name, is_table, options, notes)


def _line_records(
    lines: Iterator[tuple[int, str]], name: str, is_table: bool, options: Options, notes: Notes
) -> Iterator[Record]:
    head = list(islice(lines, HEAD_LINES))
    lines = chain(head, lines)
    header = find_header(head, options)
    if header and (is_table or (header.roles and sum(map(bool, header.cells)) > 1 and _leads(header, head))):
        yield from table_records(lines, name, header, options, notes)
        return
    is_icot = options.needs_completion or any(ICOT.search(line) for _, line in head)
    for number, line in lines:
        if text := line.strip():
            where = f"{name}, line {number}"
            yield where, _icot(text) if is_icot else {"prompt": text}


def _leads(header: Header, head: list[tuple[int, str]]) -> bool:
    """In a text file, a header is believed only if it is neither a row nor a sentence, and follows no row."""
    if any(ICOT.search(line) for number, line in head if number <= header.line):
        return False
    # A prompt such as "Answer, briefly: ..." has a known name before a comma, but its other cell is no name.
    if re.search(r"[?.!:]", head[header.line - 1][1]):
        return False
    if header.delimiter != ",":
        return True
    # Commas are also prose's. A table's next line has as many, and a header's cells are short.
    following = next((line for number, line in head if number > header.line and line.strip()), "")
    has_as_many = '"' in following or following.count(",") >= sum(map(bool, header.cells)) - 1
    return header.roles == 2 or (has_as_many and all(len(cell.split()) <= 2 for cell in header.cells))


def _icot(line: str) -> dict[str, str] | BadRow:
    if not ICOT.search(line):
        return BadRow(
            f"{brief(line)} is not 'question||steps #### answer'; "
            "write one such row a line, or name the file .csv or .jsonl if that is what it is"
        )
    parts = line.split("||") if line.count("||") == 1 and "|||" not in line else BEFORE_EQUATIONS.split(line)
    if len(parts) != 2 or parts[1].count("####") != 1:
        return BadRow("'||' or '####' appears twice, so the row's parts are unclear; use JSON Lines")
    steps, _, answer = parts[1].partition("####")
    return IcotRecord(question=parts[0].strip(), cot=steps, answer=answer)
