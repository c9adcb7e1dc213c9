"""`TokenExits`: their terms, and the ranking of the vocabulary that they choose from."""

from itertools import islice
from typing import Any

import torch

from ....data.summary import spread
from ....model import LatentConfig, LatentForCausalLM
from ....model.backbone.structure import supports_exits
from ...arguments import LatentTrainingArguments
from ...step.method import Part
from ...step.sequences import IGNORED, Collator
from ...step.terms import LossTerm
from .terms import Decisiveness, Exit, Gate, Skip

COUNTED_ROWS, BATCH_ROWS = 10_000, 250


class TokenExits(Part):
    terms = {"gate": Gate, "decisiveness": Decisiveness, "exit": Exit, "skip": Skip}

    @classmethod
    def terms_for(cls, config: LatentConfig, args: LatentTrainingArguments) -> dict[str, tuple[LossTerm, float]]:
        if config.exit_map == "attention" and (args.exit_weight or args.skip_weight):
            raise ValueError("exit_weight and skip_weight train linear maps; set them to 0, or exit_map to 'linear'")
        terms = super().terms_for(config, args)
        if "skip" in terms and not supports_exits(config):
            raise ValueError(f"{config.text_config.model_type} cannot skip layers; set skip_weight to 0")
        return terms

    @classmethod
    def begin_training(cls, model: LatentForCausalLM, trained: set[str], rows: Any, collator: Collator) -> None:
        if model.config.exit_vocab_size and "exit_maps" in trained and rows is not None:
            rank_tokens(model, rows, collator)


def rank_tokens(model: LatentForCausalLM, encoded: Any, collator: Collator) -> None:
    """By how often each is taught, in a sample or the start of a stream. Ties keep the tokenizer's order."""
    if hasattr(encoded, "__len__") and len(encoded) > COUNTED_ROWS:
        encoded = encoded.select(spread(range(len(encoded)), COUNTED_ROWS))
    rows, counts = islice(encoded, COUNTED_ROWS), torch.zeros(model.config.vocab_size, dtype=torch.long)
    while chunk := list(islice(rows, BATCH_ROWS)):
        for name, labels in collator(chunk).items():
            if name in ("teacher_labels", "answer_labels"):
                counts += labels[labels != IGNORED].bincount(minlength=len(counts))
    model.exit_vocab.ranking = counts.argsort(descending=True, stable=True).to(model.device)
