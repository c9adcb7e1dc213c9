"""Generated tasks: rows of prompt, steps and completion that need no download.

A question belongs to one split by a hash of its text, so no seed or size can put a held-out question in training.
"""

import hashlib
import random
from collections.abc import Callable
from functools import partial
from typing import Any

from .arithmetic import MOST_STEPS, draw_arithmetic
from .chain import draw_chain
from .graph import draw_graph
from .refunds import draw_refund
from .shuffle import draw_shuffle
from .swaps import draw_swaps

TASKS: dict[str, Callable[[random.Random], dict[str, Any]]] = {
    "arithmetic": draw_arithmetic,
    "arithmetic16": partial(draw_arithmetic, fewest=MOST_STEPS),
    "arithmetic_terse": partial(draw_arithmetic, is_terse=True),
    "chain": draw_chain,
    "chain3": partial(draw_chain, longest=3),
    "graph": draw_graph,
    "shuffle": draw_shuffle,
    "swaps": draw_swaps,
    "swaps5": partial(draw_swaps, people=5),
}
# These keep whole wordings and names for each split.
TASKS_BY_SPLIT = {"refunds": draw_refund}
SPLIT_SIZES = {"train": 200_000, "validation": 1_000, "test": 1_000}


def split_of(prompt: str) -> str:
    bucket = hashlib.sha256(prompt.encode()).digest()[0] % 16
    return "test" if bucket < 2 else "validation" if bucket == 2 else "train"


def generate_rows(task: str, split: str = "train", size: int | None = None, seed: int = 0) -> list[dict[str, Any]]:
    """Draw rows of a task. Training rows may repeat; held-out rows are distinct."""
    if task not in (names := sorted([*TASKS, *TASKS_BY_SPLIT])):
        raise ValueError(f"there is no generated task {task!r}; choose from {', '.join(names)}")
    if split not in SPLIT_SIZES:
        raise ValueError(f"task {task!r} has no split {split!r}; choose from {', '.join(SPLIT_SIZES)}")
    size = SPLIT_SIZES[split] if size is None else size
    # A terse task has the questions of the wordy one.
    rng = random.Random(f"{task.removesuffix('_terse')}/{split}/{seed}")
    if task in TASKS_BY_SPLIT:
        return [TASKS_BY_SPLIT[task](rng, split) for _ in range(size)]
    rows: list[dict[str, Any]] = []
    seen: set[str] = set()
    misses = 0
    while len(rows) < size:
        row = TASKS[task](rng)
        if split_of(row["prompt"]) == split and (split == "train" or row["prompt"] not in seen):
            seen.add(row["prompt"])
            rows.append(row)
            misses = 0
        elif (misses := misses + 1) > 10_000:
            raise ValueError(f"task {task!r} has only about {len(rows)} distinct {split} questions, not {size}")
    return rows
