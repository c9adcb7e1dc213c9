"""Opens a text file, gzipped or not, in whichever of UTF-8, UTF-16, UTF-32 and Windows-1252 it was saved.

Every kind of line end reads as "\\n". Bytes that do not fit the file's encoding are refused, never replaced.
"""

import gzip
import io
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO, cast

from charset_normalizer import CharsetMatch, from_bytes

from .records import MAX_ROW_SIZE, TOO_LARGE, Notes

ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
BLOCK = 1 << 20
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


def _open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")


@contextmanager
def open_text(path: Path, notes: Notes) -> Iterator[TextIO]:
    try:
        matches = from_bytes(_sample(path), cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
        found = min(matches, key=_preference, default=None)
        if found is None:
            raise ValueError(f"{path.name}: the file is not UTF-8, UTF-16, UTF-32 or Windows-1252; save it as UTF-8")
        if found.encoding == "cp1252":
            if not found.raw.decode(errors="ignore").isascii():
                raise ValueError(
                    f"{path.name}: the file is partly UTF-8 and partly not, or cut short; save it as UTF-8"
                )
            notes.add(path.name, "not UTF-8, so the file was read as Windows-1252")
        with io.TextIOWrapper(_open_bytes(path), found.encoding.replace("utf_8", "utf_8_sig")) as file:
            yield file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path.name}: the gzip data is damaged or cut short ({error}); fetch it again") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{path.name}: not valid {error.encoding} ({error.reason}); save it as UTF-8") from None


def _preference(match: CharsetMatch) -> tuple[bool, ...]:
    """Not `best()`, which goes by how messy the text looks, and takes a short UTF-8 file of formulas for cp1252."""
    return not match.bom, "\0" in str(match)[:2], match.encoding != "utf_8", match.encoding != "cp1252"


def _sample(path: Path) -> bytes:
    """A long file cannot be held whole, so its first block that is not plain ASCII stands for it."""
    with _open_bytes(path) as file:
        block = file.read(BLOCK)
        for magic, what in OTHER_FORMATS.items():
            if block.startswith(magic):
                raise ValueError(f"{path.name}: this is {what}; give the rows as JSON Lines, CSV or Parquet")
        while block.isascii() and b"\0" not in block and (following := file.read(BLOCK)):
            block = following
        # No character of several bytes may be cut, nor a pair of UTF-16's surrogates.
        if b"\0" not in block:
            return block + file.readline(4 * MAX_ROW_SIZE)
        return (
            block + file.read(2) if any(0xD8 <= byte <= 0xDB for byte in block[-2:]) and b"\0\0" not in block else block
        )


def numbered_lines(file: TextIO, name: str) -> Iterator[tuple[int, str]]:
    """Lines with their ends, never holding more than one row's limit."""
    number = 0
    while line := file.readline(MAX_ROW_SIZE + 2):
        number += 1
        if len(line) > MAX_ROW_SIZE + 1:
            raise ValueError(f"{name}, line {number}: {TOO_LARGE}")
        yield number, line
