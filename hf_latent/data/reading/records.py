"""What every reader yields, the limits on it, and the notes that tell the user what was left out."""

import logging
import re
from functools import lru_cache
from typing import Any

MAX_ROW_SIZE = 8_000_000
MAX_NESTING = 32
TOO_LARGE = f"the row is over the limit of {MAX_ROW_SIZE:,} characters; shorten or remove it"
TOO_DEEP = f"the row is nested over the limit of {MAX_NESTING} levels; flatten or remove it"

# Where the record stands ("train.csv, line 3"), and its columns.
Record = tuple[str, Any]

SKIPPED = "skipped as a bad row"
SKIP_HINT = "To leave such rows out, pass on_bad_rows='skip'"


class BadRow(ValueError):
    """A row that cannot be read. A file's reader yields one in place of its columns, and goes on with the next."""


class Ambiguous(ValueError):
    """The source has two readings. Skipping the row would be a guess too, so `on_bad_rows` does not apply."""


logger = logging.getLogger("hf_latent.data")


class Notes:
    """Counts what was skipped or assumed, to report each kind once with its first place."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[str, int]] = {}

    def add(self, where: str, what: str) -> None:
        first, count = self._seen.get(what, (where, 0))
        self._seen[what] = (first, count + 1)

    def lines(self) -> list[str]:
        return [
            f"{where}{f' and {count - 1:,} more' if count > 1 else ''}: {what}"
            for what, (where, count) in self._seen.items()
        ]


class LiveNotes(Notes):
    """For streams, which may never end: reports each kind when it first occurs, and bad rows as they double."""

    def add(self, where: str, what: str) -> None:
        super().add(where, what)
        if (count := self._seen[what][1]).bit_count() == 1 and (count == 1 or what.startswith(SKIPPED)):
            logger.warning("%s: %s%s", where, what, f" ({count:,} so far)" if count > 1 else "")


def check_limits(value: Any, depth: int = 1) -> int:
    """Refuse what is too large, too deep, or holds text that UTF-8 cannot store. Returns its size."""
    if isinstance(value, str):
        if not value.isascii() and (half := re.search("[\ud800-\udfff]", value)):
            raise ValueError(f"{half[0]!a} is half of a character, as in a cut emoji; remove it")
        return len(value)
    if not isinstance(value, (list, tuple, dict)):
        return 1
    if depth > MAX_NESTING:
        raise ValueError(TOO_DEEP)
    size = sum(check_limits(inner, depth + 1) for inner in (value.values() if isinstance(value, dict) else value))
    if size > MAX_ROW_SIZE:
        raise ValueError(TOO_LARGE)
    return size + 1


@lru_cache(maxsize=4096)
def normalize_column_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def brief(value: Any, size: int = 60) -> str:
    """A value short enough, and escaped, for a one-line message. A long `size` keeps its end too."""
    text, end = repr(value), size // 2 if size > 60 else 0
    return text if len(text) <= size else f"{text[: size - end - 3]}...{text[len(text) - end :]}"
