"""An IterableDataset of any shape as one of rows. It stays lazy and keeps its shards.

Its `features` are None only if the source's are and it has columns to keep, whose later values cannot be foreseen.
"""

from typing import TYPE_CHECKING, Any

from .reading.arrow import label_name, restore
from .reading.columns import Options
from .reading.records import LiveNotes
from .reading.rows import RowReader

if TYPE_CHECKING:
    from datasets import IterableDataset

PEEK = 100


class BatchReader:
    """The function that `map` calls; a class, so that it can be sent to data-loader workers."""

    def __init__(self, name: str, options: Options, features: Any) -> None:
        self.name, self.features = name, features or {}
        self.types = {field.name: field.type for field in features.arrow_schema} if features else {}
        self.reader = RowReader(options, LiveNotes())
        self.columns: list[str] = []
        self.consumed: list[str] = []

    def rows(self, record: dict[str, Any], index: int) -> list[dict[str, Any]]:
        record = dict(record)
        for name in self.types.keys() & record.keys():
            record[name] = label_name(restore(record[name], self.types[name], parse_json=False), self.features[name])
        return self.reader.read(f"{self.name}, row {index + 1}", record)

    def __call__(self, batch: dict[str, list[Any]], indices: list[int]) -> dict[str, list[Any]]:
        rows = self.rows({name: values[0] for name, values in batch.items()}, indices[0])
        # `map` keeps, at its old length, any input column that is neither removed nor returned.
        unremoved = [name for name in batch if name not in self.consumed]
        names = dict.fromkeys([*self.columns, *(name for row in rows for name in row), *unremoved])
        return {name: [row.get(name) for row in rows] for name in names}


def stream_rows(stream: "IterableDataset", name: str, options: Options) -> "IterableDataset":
    """The first records are read at once, to refuse an unknown shape now and to type the columns."""
    stream = stream.with_format(None)
    convert = BatchReader(name, options, stream.features)
    head = list(stream.take(PEEK))
    rows = [row for index, record in enumerate(head) for row in convert.rows(record, index)]
    if not rows:
        raise ValueError(f"{name}: there are no rows among its first {PEEK} records; check the source and the split")
    convert.reader.check_indices(name)
    convert.columns = list(dict.fromkeys(column for row in rows for column in row))
    features = _features(convert.columns, convert.features, is_chat=not isinstance(rows[0]["prompt"], str))
    kept = features or convert.columns
    convert.consumed = [key for key in dict.fromkeys(key for record in head for key in record) if key not in kept]
    result = stream.map(
        convert, batched=True, batch_size=1, with_indices=True, remove_columns=convert.consumed, features=features
    )
    result.info.description = convert.reader.shape
    return result


def _features(columns: list[str], source: Any, is_chat: bool) -> Any:
    from datasets import Features, Json, List, Value

    types = {"prompt": List(Json()) if is_chat else Value("string"), "steps": List(Value("string"))}
    types |= dict.fromkeys(["completion", *(["conversation", "tools"] if is_chat else [])], Value("string"))
    for column in columns:
        if column not in types:
            known = source.get(column) or source.get(column.removeprefix("source_"))
            if known is None:
                return None
            types[column] = Value("string") if hasattr(known, "int2str") else known
    return Features(types)
