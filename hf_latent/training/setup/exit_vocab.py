"""Ranking the vocabulary by how often the model is taught to write each token."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from ...model import LatentForCausalLM
from ..step.collator import IGNORED

COUNTED_ROWS = 10_000
BATCH_ROWS = 250


def rank_tokens(model: LatentForCausalLM, encoded: Any, collator: Callable[[list[Any]], dict[str, Tensor]]) -> None:
    """From evenly spaced rows, or the start of a stream. Ties keep the tokenizer's order, which follows frequency."""
    if hasattr(encoded, "__len__") and len(encoded) > COUNTED_ROWS:
        encoded = encoded.select([index * len(encoded) // COUNTED_ROWS for index in range(COUNTED_ROWS)])
    vocab_size = model.config.get_text_config().vocab_size
    rows, counts = islice(encoded, COUNTED_ROWS), torch.zeros(vocab_size, dtype=torch.long)
    while chunk := list(islice(rows, BATCH_ROWS)):
        batch = collator(chunk)
        for labels in (batch["teacher_labels"], batch["answer_labels"]):
            counts += labels[labels != IGNORED].bincount(minlength=vocab_size)
    model.exit_vocab.ranking = counts.argsort(descending=True, stable=True).to(model.device)
