"""A file, a folder, a Hub id, a generated task or rows in memory, as a Dataset of prompt, steps and completion.

Problems raise ValueError or OSError with the place, the cause and the remedy. What is skipped or assumed is logged
as a warning on "hf_latent.data", on every load.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import tasks
from .hub import from_hub
from .reading.columns import OWN_COLUMNS, Options
from .reading.files import SUFFIXES
from .reading.marks import POSSIBLE, marks_in, may_mark
from .reading.records import LiveNotes, Notes, Record, brief
from .reading.splits import Part, files_of, parse_split
from .reading.storage import cached_dataset, digest, memory_dataset
from .sources import from_dataset, from_files
from .streams import stream_rows

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
FILE_SUFFIXES = (*SUFFIXES, ".gz", ".zip", ".zst", ".bz2", ".xz", ".xlsx", ".xls", ".pkl", ".yaml", ".xml")


def load_examples(
    source: str | os.PathLike[str],
    split: str | None = None,
    *,
    config: str | None = None,
    streaming: bool = False,
    prompt_column: str | None = None,
    steps_column: str | None = None,
    completion_column: str | None = None,
    steps: str = "prose",
    step_separator: str | None = None,
    prompt_template: str | None = None,
    completion: str = "final",
    on_bad_rows: str = "error",
    answer_index: str = "auto",
    encoding: str | None = None,
    marked_rows: str = "error",
    revision: str | None = None,
    token: str | bool | None = None,
) -> "Dataset | IterableDataset":
    """Load rows of `prompt` (text or messages), `steps` and `completion`, keeping other columns.

    Args:
        source: A file, a folder, a saved Dataset, a Hub id, or "task:NAME".
        split: As in `datasets`: "test", "train[:10%]", "train+test". By default "train", or the only split.
        config: A Hub data set's config, or a folder's subfolder.
        streaming: Return an IterableDataset. A Hub data set is then not downloaded first.
        prompt_column, steps_column, completion_column: For columns that are not recognised, or are ambiguous. Each
            is a name, a dotted path such as "reward.truth", or in a file with no header an index such as "0".
        steps: "prose" drops the <<...>> annotations inside sentences; "equations" keeps only them.
        step_separator: What a trace is split on, in place of blank lines or lines.
        prompt_template: Makes the prompt from several columns, as in "{Body} {Question}".
        completion: "final" takes a worked reply's final answer; "whole" keeps the reply.
        on_bad_rows: "error" stops at a row that cannot be read; "skip" leaves it out, and reports the count.
        answer_index: Whether a number beside lettered choices is an index, and so becomes a letter: "from_0",
            "from_1" or "never". "auto" counts from 0 if some row has it, and all allow it.
        encoding: That of text files without a byte-order mark, as in `open`. By default UTF-8.
        marked_rows: Where a key such as `rejected` may mark a reply as no target: "error", "skip" or "keep".
        revision, token: For the Hub.

    Returns:
        The rows. The name of the recognised shape is in `dataset.info.description`.
    """
    options = Options(
        prompt_column,
        steps_column,
        completion_column,
        steps,
        step_separator,
        True,
        prompt_template,
        completion,
        on_bad_rows,
        answer_index,
        encoding,
        marked_rows,
    )
    return _load(source, split, options, config, streaming, revision, token)


def load_prompts(
    source: str | os.PathLike[str],
    split: str | None = None,
    *,
    config: str | None = None,
    streaming: bool = False,
    revision: str | None = None,
    token: str | bool | None = None,
    **options: Any,
) -> "Dataset | IterableDataset":
    """As `load_examples`, but answers are optional, and a text file may hold one prompt a line.

    Args:
        source, split, config, streaming, revision, token, **options: As for `load_examples`.

    Returns:
        The rows. `completion` is None in a row that has none, and a Dataset in which no row has one lacks the column.
    """
    return _load(source, split, Options(**options, needs_completion=False), config, streaming, revision, token)


def _load(
    source: Any, split: str | None, options: Options, config: str | None, streaming: bool, revision: Any, token: Any
) -> Any:
    if not isinstance(source, (str, os.PathLike)) or not os.fspath(source):
        raise ValueError(f"source is {brief(source)}; give a path or a Hub id, or pass rows to as_examples")
    name, parts = os.fspath(source), parse_split(split)
    path = Path(name).expanduser()
    if not name.startswith("task:") and not path.exists():
        if not isinstance(source, str) or not HUB_ID.fullmatch(name) or name.lower().endswith(FILE_SUFFIXES):
            raise FileNotFoundError(f"{name} does not exist (looked for {path.absolute()}); check the path")
        return from_hub(name, parts, options, name=config, streaming=streaming, revision=revision, token=token)
    if revision is not None:
        raise ValueError(f"revision is {revision!r}, but {name} is not on the Hub; leave revision out")
    if config is not None and not (path := path / config).is_dir():
        raise ValueError(f"config is {config!r}, but {name} has no such subfolder; leave config out")
    dataset = _from_task(name, parts, options) if name.startswith("task:") else _from_path(path, parts, options)
    # Local rows are already on disk, so their stream can be checked whole before training starts.
    return dataset.to_iterable_dataset(num_shards=min(64, len(dataset))) if streaming else dataset


def _from_path(path: Path, parts: list[Part], options: Options) -> "Dataset":
    if not (path.is_file() or path.is_dir()):
        raise ValueError(f"{path} is a pipe or a device, which cannot be read twice; save its rows to a file")
    return from_files(path.absolute().name, parts, files_of(path, parts, LiveNotes()), options)


def _from_task(source: str, parts: list[Part], options: Options) -> "Dataset":
    def records(notes: Notes) -> Iterator[Record]:
        for part in parts:
            split = part.name or "train"
            start, stop = part.bounds(tasks.SPLIT_SIZES.get(split, 0))
            rows = tasks.generate_rows(source.removeprefix("task:"), split, stop)
            yield from _numbered(rows[start:], f"{source}, row")

    code = sorted(Path(tasks.__file__).parent.glob("*.py"))
    dataset = cached_dataset(records, source, options, lambda: [source, list(map(asdict, parts)), *digest(code)])
    dataset.info.dataset_name = source
    return dataset


def _numbered(rows: Iterable[Any], label: str) -> Iterator[Record]:
    return ((f"{label} {number}", row) for number, row in enumerate(rows, 1))


def as_examples(rows: Any, **options: Any) -> "Dataset | IterableDataset":
    """Rows of any supported shape as `load_examples` would give them.

    Args:
        rows: A list, a DataFrame, a Dataset or an IterableDataset.
        **options: The reading options of `load_examples`, such as `marked_rows`.

    Returns:
        The rows, as a stream if they were one. What already has that form is returned as it is.
    """
    return _from_rows(rows, Options(**options, is_load=False), may_be_final=not options)


def as_prompts(rows: Any) -> "Dataset | IterableDataset":
    """As `as_examples`, but answers are optional, and a row may be only its question."""
    return _from_rows(rows, Options(needs_completion=False, is_load=False))


def _from_rows(rows: Any, options: Options, may_be_final: bool = True) -> Any:
    from datasets import Dataset, IterableDataset

    if isinstance(rows, IterableDataset):
        is_final = _has_final_types(rows.features) and not any(map(may_mark, rows.features))
        return rows if may_be_final and is_final else stream_rows(rows, "the stream", options)
    if isinstance(rows, Dataset):
        return rows if may_be_final and _is_final(rows) else from_dataset(rows, "the dataset", options)
    if isinstance(rows, Mapping):
        raise ValueError(f"the rows are a mapping of {brief(list(rows))}; pass one split, or a list of rows")
    if isinstance(rows, (str, bytes, os.PathLike)) or not isinstance(rows, Iterable):
        raise ValueError(f"the rows are {brief(rows)}; pass a list or a Dataset, or read a file with load_examples")
    frame: Any = rows
    listed = frame.to_dict("records") if hasattr(frame, "iterrows") else list(rows)
    return memory_dataset(lambda notes: _numbered(listed, "row"), "the list", options)


def _has_final_types(features: Any) -> bool:
    from datasets import Json, List, Value

    texts = (Value("string"), Value("large_string"))
    if not features or not set(OWN_COLUMNS) <= set(features):
        return False
    is_chat = features["prompt"] == List(Json()) and "conversation" in features
    has_steps = getattr(features["steps"], "feature", None) in texts
    return (is_chat or features["prompt"] in texts) and has_steps and features["completion"] in texts


def _is_final(dataset: "Dataset") -> bool:
    """The right types and nothing missing or empty; the slow path names the row where something is."""
    import pyarrow.compute as pc

    if dataset.format["type"] is not None or not len(dataset) or not _has_final_types(dataset.features):
        return False
    prompt, steps, completion = (dataset.data.column(name) for name in OWN_COLUMNS)
    if any(column.null_count for column in (prompt, steps, completion, pc.list_flatten(steps))):
        return False
    marked = dataset.select_columns(marks) if (marks := [*filter(may_mark, dataset.features)]) else ()
    if any(any(marks_in(row, POSSIBLE)) for row in marked):
        return False
    texts = [completion] if hasattr(prompt.type, "value_type") else [prompt, completion]
    return all(pc.min(pc.binary_length(column)).as_py() for column in texts)
