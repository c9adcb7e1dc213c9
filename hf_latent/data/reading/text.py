"""Opens a text file, gzipped or not, in whichever of UTF-8, UTF-16, UTF-32 and Windows-1252 it was saved.

Every kind of line end reads as "\\n". Bytes that fit none of these encodings are refused, never replaced.
"""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO, cast

from .records import MAX_ROW_SIZE, TOO_LARGE, Notes

# UTF-32 comes first: its little-endian mark starts with UTF-16's.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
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
NOT_UTF8 = re.compile("[\udc80-\udcff]")
MULTIBYTE_UTF8 = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text has no long runs of accented letters, and Windows-1252 leaves these five bytes undefined.
NOT_WESTERN = re.compile("[\udcc0-\udcff]{4}|[\udc80-\udcff]{6}|[\udc81\udc8d\udc8f\udc90\udc9d]")


def _open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")


@contextmanager
def open_text(path: Path, notes: Notes) -> Iterator[TextIO]:
    try:
        encoding = _declared_encoding(path) or _byte_encoding(path, notes)
        with io.TextIOWrapper(_open_bytes(path), encoding) as file:
            yield file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path.name}: the gzip data is damaged or cut short ({error}); fetch it again") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{path.name}: not valid {error.encoding} ({error.reason}); save it as UTF-8") from None


def _declared_encoding(path: Path) -> str | None:
    with _open_bytes(path) as file:
        head = file.read(4096)
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    for magic, what in OTHER_FORMATS.items():
        if head.startswith(magic):
            raise ValueError(f"{path.name}: this is {what}; give the rows as JSON Lines, CSV or Parquet")
    # UTF-16 without a mark: the ASCII letters that open any data file have a zero in every other byte.
    even, odd = head[0:8:2], head[1:8:2]
    if odd and all(even) and not any(odd):
        return "utf-16-le"
    if odd and all(odd) and not any(even):
        return "utf-16-be"
    return None


def _byte_encoding(path: Path, notes: Notes) -> str:
    """UTF-8 or Windows-1252. The whole file decides, as its only accent may be on the last line."""
    first_bad, has_utf8, lines = "", False, 1
    with io.TextIOWrapper(_open_bytes(path), "utf-8", errors="surrogateescape") as file:
        while chunk := file.read(1 << 20):
            if not chunk.isascii():
                has_utf8 = has_utf8 or bool(MULTIBYTE_UTF8.search(chunk))
                if bad := NOT_UTF8.search(chunk):
                    line = lines + chunk.count("\n", 0, bad.start())
                    first_bad = first_bad or f"{path.name}, line {line}"
                if first_bad and (has_utf8 or NOT_WESTERN.search(chunk)):
                    raise ValueError(f"{first_bad}: the file is neither all UTF-8 nor Windows-1252; save it as UTF-8")
            lines += chunk.count("\n")
    if not first_bad:
        return "utf-8-sig"
    notes.add(first_bad, "not UTF-8, so the file was read as Windows-1252")
    return "cp1252"


def numbered_lines(file: TextIO, name: str) -> Iterator[tuple[int, str]]:
    """Lines with their ends, never holding more than one row's limit."""
    number = 0
    while line := file.readline(MAX_ROW_SIZE + 2):
        number += 1
        if len(line) > MAX_ROW_SIZE + 1:
            raise ValueError(f"{name}, line {number}: {TOO_LARGE}")
        yield number, line
