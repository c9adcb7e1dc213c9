"""What `compare` must know about its rows before it trains: which the training reads, and that each test row fits."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from ..data import as_examples
from ..data.encoding import Encoder
from ..data.holdout import STREAM_ROWS, prompt_key
from ..evaluation.controls import Rows
from ..evaluation.predicting import room_after
from ..model import LatentConfig
from ..training import LatentTrainingArguments

COLUMNS = ("prompt", "steps", "completion", "tools", "conversation")
# How much of a stream a model that was trained elsewhere is taken to have read.
UNKNOWN_RUN_ROWS = 100_000


class Scan(NamedTuple):
    digest: str | None
    # The `prompt_key` of each test question that is among the rows.
    shared: set[str]


def scan(rows: Any, args: LatentTrainingArguments, test: Rows, has_other_runs: bool = False) -> Scan:
    """One pass over `rows`, which may be None. Of a stream it reads all that the run can reach."""
    if rows is None:
        return Scan(None, set())
    asked, shared, digest = {prompt_key(row["prompt"]) for row in test}, set(), hashlib.sha256()
    for row, is_read in _reachable(as_examples(rows), args, has_other_runs):
        shared |= {prompt_key(row["prompt"])} & asked
        if is_read:
            digest.update(json.dumps([row.get(name) for name in COLUMNS]).encode())
    return Scan(digest.hexdigest(), shared)


def _reachable(examples: Any, args: LatentTrainingArguments, has_other_runs: bool) -> Iterator[tuple[Any, bool]]:
    if hasattr(examples, "__len__"):
        yield from ((row, True) for row in examples.select_columns([*{*COLUMNS} & {*examples.column_names}]))
        return
    batch = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    # The run also reads the rows that it holds out, or drops as too long.
    count = STREAM_ROWS + int(max(args.max_steps, 0) * batch / max(1 - args.max_dropped_ratio, 0.1))
    # Each worker of the data loader reads its own shards.
    workers = min(max(args.dataloader_num_workers, 1), examples.num_shards)
    for worker in range(workers):
        rows = examples.shard(workers, worker, contiguous=False) if workers > 1 else examples
        for number, row in enumerate(islice(rows, max(count, UNKNOWN_RUN_ROWS * has_other_runs))):
            yield row, number < count


def check_test_rows(rows: Mapping[int, Any], tokenizer: PreTrainedTokenizerBase, config: LatentConfig) -> None:
    """Refuse a row, by its number, that this model could not answer."""
    from jinja2 import TemplateError

    encoder, layout = Encoder(tokenizer, config), config.reply_layout(config.reasoning)
    for number, row in rows.items():
        try:
            (prompt,) = encoder.prompt_ids([row])
            if config.position_limit is not None:
                room_after(config, layout, len(prompt))
        except (ValueError, TemplateError) as error:
            raise ValueError(f"test row {number} cannot be answered: {error}; mend or remove it") from error
