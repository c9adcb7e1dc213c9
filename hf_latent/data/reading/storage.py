"""Rows as a Dataset: in memory, or memory-mapped from the datasets cache under a key of all that shaped them.

Rows are written a batch at a time. A kept column whose values have no common Arrow type is stored as JSON text.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from ...atomic import replacing
from .arrow import BATCH_SIZE
from .columns import Options
from .fields import to_json
from .records import Notes, Record, logger
from .rows import Row, RowReader

if TYPE_CHECKING:
    from datasets import Dataset

# Starts a source from its beginning, each time it is called.
Records = Callable[[Notes], Iterable[Record]]

MESSAGES = pa.list_(pa.json_())
STEPS = pa.list_(pa.string())


def digest(paths: Iterable[Path]) -> Iterator[tuple[str, str]]:
    for path in paths:
        with path.open("rb") as file:
            yield path.name, hashlib.file_digest(file, "sha256").hexdigest()


@cache
def reader_version() -> list[tuple[str, str]]:
    """The reader's own source, so that no change to it can forget to retire old caches."""
    folder = Path(__file__).parent
    return [*digest([*sorted(folder.glob("*.py")), *map(folder.with_name, ("sentences.py", "tool_calls.py"))])]


def memory_dataset(records: Records, name: str, options: Options) -> "Dataset":
    sinks = []

    def new_sink() -> Any:
        sinks.append(pa.BufferOutputStream())
        return sinks[-1]

    facts = _write(records, name, options, new_sink)
    from datasets.table import InMemoryTable

    buffer = sinks[-1].getvalue()
    return _dataset(InMemoryTable.from_buffer(buffer), facts, hashlib.sha256(buffer).hexdigest()[:32])


def cached_dataset(records: Records, name: str, options: Options, identify: Callable[[], Any]) -> "Dataset":
    """`identify` returns JSON that changes whenever the records do."""
    from datasets import config
    from datasets.table import MemoryMappedTable

    identity = identify()
    key = hashlib.sha256(json.dumps([reader_version(), repr(options), identity]).encode()).hexdigest()[:32]
    folder = Path(config.HF_DATASETS_CACHE).expanduser().resolve() / "hf_latent" / key
    rows_file, facts_file = folder / "rows.arrow", folder / "facts.json"
    if not (rows_file.exists() and facts_file.exists()):
        with replacing(facts_file) as facts_draft, replacing(rows_file) as draft:
            facts_draft.write_text(json.dumps(_write(records, name, options, lambda: pa.OSFile(str(draft), "wb"))))
            if identify() != identity:
                raise OSError(f"{name} changed while it was being read; load it again once it is complete")
    return _dataset(MemoryMappedTable.from_file(str(rows_file)), json.loads(facts_file.read_text()), key)


def _dataset(table: Any, facts: dict[str, Any], fingerprint: str) -> "Dataset":
    from datasets import Dataset, DatasetInfo

    for note in facts["notes"]:
        logger.warning("%s", note)
    if table.column("completion").null_count == table.num_rows:
        table = table.drop(["completion"])
    return Dataset(table, info=DatasetInfo(description=facts["shape"]), fingerprint=fingerprint)


def _write(records: Records, name: str, options: Options, new_sink: Callable[[], Any]) -> dict[str, Any]:
    """Write with the first batch's types. If a later batch widens them, learn them all and start again."""
    columns = ColumnTypes()
    while True:
        notes = Notes()
        reader = RowReader(options, notes)
        with new_sink() as sink:
            if _write_batches(reader.read_all(records(notes), name), columns, sink):
                for column in sorted(columns.as_text):
                    notes.add(name, f"the column {column!r} has values of mixed types, and is kept as JSON text")
                return {"shape": reader.shape, "notes": notes.lines()}


def _write_batches(rows: Iterator[Row], columns: "ColumnTypes", sink: Any) -> bool:
    first = columns.batch(list(islice(rows, BATCH_SIZE)))
    as_text, fits = set(columns.as_text), True
    with pa.ipc.new_stream(sink, first.schema) as writer:
        writer.write_batch(first)
        while chunk := list(islice(rows, BATCH_SIZE)):
            batch = columns.batch(chunk)
            fits = fits and batch.schema == first.schema and columns.as_text == as_text
            if fits:
                writer.write_batch(batch)
    return fits


class ColumnTypes:
    """The narrowest Arrow type of each column that holds every value seen so far."""

    def __init__(self) -> None:
        self.types: dict[str, Any] = {"prompt": pa.string(), "steps": STEPS, "completion": pa.string()}
        self.as_text: set[str] = set()

    def batch(self, rows: list[Row]) -> Any:
        is_chat = isinstance(rows[0]["prompt"], list)
        for name in dict.fromkeys(name for row in rows for name in row):
            self.types.setdefault(name, pa.string() if is_chat and name == "tools" else pa.null())
        return pa.record_batch({name: self._array(name, [row.get(name) for row in rows]) for name in self.types})

    def _array(self, name: str, values: list[Any]) -> Any:
        if name == "prompt" and isinstance(values[0], list):
            return pa.array([list(map(to_json, prompt)) for prompt in values], STEPS).cast(MESSAGES)
        if name in ("prompt", "steps", "completion"):
            return pa.array(values, self.types[name])
        if name not in self.as_text:
            try:
                array = pa.array(values)
                schemas = [pa.schema({name: kind}) for kind in (self.types[name], array.type)]
                kind = self.types[name] = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
                return array if array.type == kind else pa.array(values, kind)
            except (pa.ArrowException, OverflowError):
                self.as_text.add(name)
        return pa.array([v if v is None or isinstance(v, str) else to_json(v) for v in values], pa.string())
