"""Holds out part of a Dataset so that no conversation and no prompt is on both sides."""

import random
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from .reading.records import logger

if TYPE_CHECKING:
    from datasets import Dataset

# A stream counts as if it ended here.
STREAM_ROWS = 2000
# Fewer different questions cannot spare any.
FEWEST_ROWS = 100


def split_examples(dataset: "Dataset", size: int | float, seed: int = 0) -> tuple["Dataset", "Dataset"]:
    """Hold rows out. Those that share a conversation or a prompt move together, so the size may be missed.

    Args:
        dataset: Rows as `load_examples` gives them.
        size: A number of rows, or a share of them.
        seed: For the choice.

    Returns:
        The training rows and the held-out ones, each in the original order.
    """
    if not hasattr(dataset, "select"):
        raise ValueError("only a Dataset can be split, not a stream or a list; give a separate held-out set")
    total = len(dataset)
    wanted = max(1, round(size * total)) if isinstance(size, float) and 0 < size < 1 else size
    if not isinstance(wanted, int) or not 0 < wanted < total:
        raise ValueError(f"size is {size!r} of {total} rows; give a share between 0 and 1, or fewer rows than that")
    groups = _groups(dataset)
    if len(groups) < 2:
        raise ValueError(f"all {total} rows share one conversation or prompt; give a separate held-out set")
    random.Random(seed).shuffle(groups)
    held: set[int] = set()
    for group in groups:
        if len(held) + len(group) <= wanted:
            held.update(group)
    if not held:
        smallest = min(groups, key=len)
        held.update(smallest)
    if abs(len(held) - wanted) > wanted / 10:
        logger.warning("held out %d rows, not %d, to keep conversations and equal prompts together", len(held), wanted)
    return dataset.select([row for row in range(total) if row not in held]), dataset.select(sorted(held))


def hold_out(examples: Any, most: int, seed: int) -> tuple[Any, Any]:
    """The training rows, and a tenth of them up to `most`, or None. A stream gives up its first rows."""

    def size_for(count: int) -> int:
        return min(count // 10, most) if count >= FEWEST_ROWS else 0

    if not hasattr(examples, "select"):
        first = {prompt_key(row["prompt"]): row for row in islice(examples, size_for(STREAM_ROWS) and STREAM_ROWS)}
        held = dict(islice(first.items(), size_for(len(first))))
        return (examples.filter(partial(_is_not_among, set(held))), [*held.values()]) if held else (examples, None)
    # Rows that mostly repeat a few prompts cannot spare one.
    size = size_for(len(examples)) and size_for(len(_groups(examples)))
    return split_examples(examples, size, seed) if size else (examples, None)


def _is_not_among(keys: set[str], row: dict[str, Any]) -> bool:
    return prompt_key(row["prompt"]) not in keys


def _groups(dataset: "Dataset") -> list[list[int]]:
    """Rows joined by any chain of shared conversations and prompts, by union-find."""
    parent = list(range(len(dataset)))

    def root(row: int) -> int:
        while parent[row] != row:
            parent[row] = parent[parent[row]]
            row = parent[row]
        return row

    first: dict[tuple[str, str], int] = {}
    for row, key in _keys(dataset):
        parent[root(row)] = root(first.setdefault(key, row))
    groups: dict[int, list[int]] = {}
    for row in range(len(parent)):
        groups.setdefault(root(row), []).append(row)
    return list(groups.values())


def _keys(dataset: "Dataset") -> Iterator[tuple[int, tuple[str, str]]]:
    if "prompt" not in dataset.column_names:
        raise ValueError(f"the columns are {dataset.column_names}, with no 'prompt'; pass them to as_examples first")
    for name in ("prompt", "conversation"):
        if name in dataset.column_names:
            batches = dataset.select_columns(name).with_format(None).iter(1000)
            for row, value in enumerate(value for batch in batches for value in batch[name]):
                if value not in (None, ""):
                    yield row, (name, prompt_key(value) if name == "prompt" else str(value))


def question_groups(rows: Iterable[Mapping[str, Any]]) -> list[list[int]]:
    """The indices of the rows that count as one piece of evidence: a conversation, or a question with its repeats.

    A conversation's question is its user's longest message, so that those which only open alike stay apart.
    """
    conversations: dict[object, list[tuple[int, Any]]] = {}
    for index, row in enumerate(rows):
        owner = index if row.get("conversation") in (None, "") else str(row["conversation"])
        conversations.setdefault(owner, []).append((index, row["prompt"]))
    groups: dict[tuple[str, str], list[int]] = {}
    for turns in conversations.values():
        chats = ([{"role": "user", "content": text}] if isinstance(text, str) else text for _, text in turns)
        messages = [message for chat in chats for message in chat]
        system, question = (
            max((prompt_key([one]) for one in messages if one["role"] == role), key=len, default="")
            for role in ("system", "user")
        )
        groups.setdefault((system, question), []).extend(index for index, _ in turns)
    return list(groups.values())


def prompt_key(prompt: Any) -> str:
    """Spacing, case and message ids do not make a question new."""
    text = prompt if isinstance(prompt, str) else " ".join(str(message.get("content")) for message in prompt)
    return " ".join(text.casefold().split())
