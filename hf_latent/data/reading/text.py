"""Opens a text file, gzipped or not. It is in the encoding of its byte-order mark, or the one that was named, or UTF-8.

Every kind of line end reads as "\\n". Bytes that do not fit the encoding are refused, never replaced.
"""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from .records import MAX_ROW_SIZE, TOO_LARGE

# The codecs that read a byte-order mark.
MARKED = ("utf-8-sig", "utf-16", "utf-32")
REMEDY = "save it as UTF-8, or name its encoding, as in encoding='cp1252' or --encoding cp1252"
JOINED = "a byte-order mark stands inside the file, as when files are joined; remove it, or load their folder"
OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"\x1f\x8b": "gzipped twice",
    b"PAR1": "gzipped Parquet",
    b"\x80\x04\x95": "a pickle",
    b"\x80\x05\x95": "a pickle",
    b"version https://git-lfs": "a Git LFS pointer, not the data",
}


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    try:
        with path.open("rb") as raw, gzip.open(raw) if raw.peek().startswith(b"\x1f\x8b") else raw as binary:
            head = binary.peek(4096)
            for magic, what in OTHER_FORMATS.items():
                if head.startswith(magic):
                    raise ValueError(f"{path.name}: this is {what}; give the rows as JSON Lines, CSV or Parquet")
            if (by_mark := json.detect_encoding(head)) in MARKED:
                encoding = by_mark
            if encoding is None and b"\0" in head.partition(b"\n")[0]:
                raise ValueError(f"{path.name}: the first line has zero bytes, as in UTF-16 without its mark; {REMEDY}")
            yield io.TextIOWrapper(binary, encoding or "utf-8")
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path.name}: the gzip data is damaged or cut short ({error}); fetch it again") from None
    except UnicodeError as error:
        reason = getattr(error, "reason", error)
        raise ValueError(f"{path.name}: the file is not valid {encoding or 'UTF-8'} ({reason}); {REMEDY}") from None


def numbered_lines(file: TextIO, name: str) -> Iterator[tuple[int, str]]:
    """Lines with their ends, never holding more than one row's limit."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_SIZE + 2), ""), 1):
        if len(line) > MAX_ROW_SIZE + 1:
            raise ValueError(f"{name}, line {number}: {TOO_LARGE}")
        if line.startswith("\ufeff"):
            raise ValueError(f"{name}, line {number}: {JOINED}")
        yield number, line
