"""Files, or a Dataset, as a cached Dataset of rows."""

import sys
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .reading.arrow import dataset_records
from .reading.columns import Options
from .reading.files import file_records
from .reading.records import Notes, Record
from .reading.splits import Part
from .reading.storage import cached_dataset, digest, memory_dataset

if TYPE_CHECKING:
    from datasets import Dataset

Labels = dict[str, list[str]]


def part_records(part: Part, files: Sequence[Path], options: Options, labels: Labels, notes: Notes) -> Iterator[Record]:
    """`labels` has the names of the classes, for each column that holds their indices."""

    def whole(notes: Notes) -> Iterator[Record]:
        return chain.from_iterable(file_records(file, options, notes) for file in files)

    size = sum(1 for _ in whole(Notes())) if part.needs_size else sys.maxsize
    classes = {
        column: {str(n): name for n, name in enumerate(names)} | {"-1": None} for column, names in labels.items()
    }
    for where, record in islice(whole(notes), *part.bounds(size)):
        for column in classes.keys() & record.keys() if isinstance(record, dict) else ():
            if record[column] not in labels[column]:
                record[column] = classes[column].get(str(record[column]), record[column])
        yield where, record


def from_files(
    name: str, parts: list[Part], groups: list[list[Path]], options: Options, labels: Labels | None = None
) -> "Dataset":
    """`groups` has the files of each part."""

    def records(notes: Notes) -> Iterator[Record]:
        for part, files in zip(parts, groups, strict=True):
            yield from part_records(part, files, options, labels or {}, notes)

    def identify() -> Any:
        return [labels, *((part.start, part.stop, *digest(files)) for part, files in zip(parts, groups, strict=True))]

    return cached_dataset(records, name, options, identify)


def from_dataset(dataset: "Dataset", name: str, options: Options) -> "Dataset":
    def records(notes: Notes) -> Iterator[Record]:
        return dataset_records(dataset, name)

    if dataset.cache_files and dataset.format["type"] != "custom":
        return cached_dataset(records, name, options, lambda: [dataset._fingerprint, dataset.cache_files])
    return memory_dataset(records, name, options)
