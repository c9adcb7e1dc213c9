"""Records from Arrow: Parquet files, Arrow files and Datasets, with what Arrow did to the values undone."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from .records import Record

BATCH_SIZE = 1000
MAGIC = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")


def arrow_file_records(path: Path, magic: bytes) -> Iterator[Record]:
    import pyarrow.parquet as pq
    from datasets import Features

    try:
        with pa.memory_map(str(path)) as file:
            if magic.startswith(b"PAR1"):
                parquet = pq.ParquetFile(file)
                schema, batches = parquet.schema_arrow, parquet.iter_batches(BATCH_SIZE)
            else:
                table = (pa.ipc.open_file if magic.startswith(b"ARROW1") else pa.ipc.open_stream)(file).read_all()
                schema, batches = table.schema, table.to_batches(BATCH_SIZE)
            described = b"huggingface" in (schema.metadata or {})
            yield from _records(batches, path.name, Features.from_arrow_schema(schema) if described else {})
    except (pa.ArrowException, OSError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"{path.name}: the file is damaged or cut short ({cause}); fetch it again") from None


def dataset_records(dataset: Any, name: str) -> Iterator[Record]:
    if dataset.format["type"] == "custom":
        # The user's transform exists only on the way out of Arrow.
        return ((f"{name}, row {number}", row) for number, row in enumerate(dataset, 1))
    return _records(dataset.with_format("arrow").iter(BATCH_SIZE), name, dataset.features)


def _records(batches: Iterable[Any], name: str, features: Any) -> Iterator[Record]:
    number = 0
    for batch in batches:
        names = batch.schema.names
        if len(set(names)) < len(names):
            raise ValueError(f"{name}: two columns have the same name; rename one")
        columns = [_values(batch.column(column), features.get(column)) for column in names]
        for values in zip(*columns, strict=True):
            number += 1
            yield f"{name}, row {number}", dict(zip(names, values, strict=True))


def _values(column: Any, feature: Any) -> list[Any]:
    if pa.types.is_float32(column.type):
        # Through text, or 0.1 would read as 0.10000000149.
        column = column.cast(pa.string()).cast(pa.float64())
    values = column.to_pylist()
    if pa.types.is_nested(column.type) or isinstance(column.type, pa.JsonType):
        return [restore(value, column.type, parse_json=True) for value in values]
    return [label_name(value, feature) for value in values] if hasattr(feature, "int2str") else values


def label_name(value: Any, feature: Any) -> Any:
    """A ClassLabel's name in place of its index, which is -1 for a row with no label."""
    if value is None or not hasattr(feature, "int2str"):
        return value
    return feature.int2str(value) if value >= 0 else None


def restore(value: Any, kind: Any, parse_json: bool) -> Any:
    """Drop the null keys that a struct gives each dict for the keys of all the others."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value) if parse_json else value
    if pa.types.is_struct(kind) and isinstance(value, dict):
        present = (field for field in kind if value.get(field.name) is not None)
        return {field.name: restore(value[field.name], field.type, parse_json) for field in present}
    if isinstance(value, list) and hasattr(kind, "value_type") and not pa.types.is_string(kind.value_type):
        return [restore(item, kind.value_type, parse_json) for item in value]
    return value
