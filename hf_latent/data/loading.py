"""A JSON Lines file or a generated task, as a Dataset of prompt, steps and completion."""

import json
from pathlib import Path
from typing import Any

from .tasks import generate_rows


def load_examples(source: str | Path, split: str | None = None) -> Any:
    if str(source).startswith("task:"):
        name, _, count = (split or "train").rstrip("]").partition("[:")
        return as_examples(generate_rows(str(source)[5:], name, int(count) if count else None))
    return as_examples([json.loads(line) for line in Path(source).read_text().split("\n") if line])


def as_examples(rows: Any) -> Any:
    from datasets import Dataset

    return Dataset.from_list(rows) if isinstance(rows, list) else rows
