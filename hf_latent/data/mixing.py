"""Several data sets as one, for a run that trains on reasoning and on ordinary chats together."""

from typing import TYPE_CHECKING, Any

from .loading import as_examples

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset


def mix_examples(*sources: Any) -> "Dataset | IterableDataset":
    """Join data sets, with every row once. If one holds chats, a bare question becomes one user message.

    Args:
        *sources: Rows in any shape that `as_examples` takes. If one is a stream, they are read in turns.

    Returns:
        The rows, without the columns that only some of the sources have.
    """
    return join_sources([as_examples(source) for source in sources])


def join_sources(sources: list[Any]) -> Any:
    """As `mix_examples`, for rows that have been read already, with or without answers."""
    from datasets import IterableDataset, concatenate_datasets, interleave_datasets

    if not sources:
        raise ValueError("there is nothing to mix; give at least one data set")
    if len(sources) == 1:
        return sources[0]
    shape = " + ".join(dict.fromkeys(source.info.description for source in sources if source.info.description))
    firsts = [next(iter(source)) for source in sources]
    is_chat = any(not isinstance(first["prompt"], str) for first in firsts)
    features = _features(is_chat, has_answers=all("completion" in first for first in firsts))
    parts = [_conform(source, first, features) for source, first in zip(sources, firsts, strict=True)]
    if any(isinstance(part, IterableDataset) for part in parts):
        streams = [part if isinstance(part, IterableDataset) else part.to_iterable_dataset() for part in parts]
        # Beside a mapped stream, one that is read straight from Arrow would give its messages as JSON text.
        streams = [stream.map(dict, features=features) for stream in streams]
        mixed = interleave_datasets(streams, stopping_strategy="all_exhausted_without_replacement")
    else:
        mixed = concatenate_datasets(parts)
    mixed.info.description = shape
    return mixed


def _features(is_chat: bool, has_answers: bool) -> Any:
    from datasets import Features, Json, List, Value

    texts = [*(["completion"] if has_answers else []), *(["conversation", "tools"] if is_chat else [])]
    prompt = List(Json()) if is_chat else Value("string")
    return Features({"prompt": prompt, "steps": List(Value("string"))} | dict.fromkeys(texts, Value("string")))


def _conform(source: Any, first: dict[str, Any], features: Any) -> Any:
    """`source`, whose first row is `first`, with exactly `features`."""
    source = source.select_columns([name for name in features if name in first])
    if "conversation" in features and isinstance(first["prompt"], str):
        return source.map(_as_chat, features=features)
    return source if source.features == features else source.cast(features)


def _as_chat(row: dict[str, Any]) -> dict[str, Any]:
    return {"prompt": [{"role": "user", "content": row["prompt"]}], "conversation": None, "tools": None}
