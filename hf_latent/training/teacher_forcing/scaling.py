"""Measuring the mean and spread of the backbone's states, by which new latents' modules standardize their input."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import torch

from ...model import LatentForCausalLM
from ...model.backbone.attention import attention_that_runs_here
from ...model.backbone.decoder import UncachedDecoder
from ...model.latents.modules import set_state_scalers

ROWS, TOKENS_PER_ROW = 8, 128
# No coordinate is magnified by more than this beside the average one.
MAX_GAIN = 10


def fit_state_scalers(model: LatentForCausalLM, encoded: Iterable[dict[str, Any]]) -> None:
    """On the first rows' written chains. Every rank reads the same rows, and so finds the same values."""
    was_training, states = model.training, []
    model.eval()
    try:
        with torch.no_grad(), attention_that_runs_here(model.backbone):
            for row in islice(encoded, ROWS):
                ids = [*row["prompt_ids"], *(token for step in row["step_ids"] for token in step), *row["answer_ids"]]
                embeds = model.embed(torch.tensor([ids[-TOKENS_PER_ROW:]], device=model.device))
                states.append(UncachedDecoder(model.runner).feed(embeds)[0].float())
    finally:
        model.train(was_training)
    std, mean = torch.std_mean(torch.cat(states), dim=0, correction=0)
    set_state_scalers(model, True)
    assert model.thinker is not None and model.halt_head is not None
    for reader in (model.thinker, model.halt_head):
        reader.scaler.load_state_dict({"mean": mean, "std": std.clamp(min=std.mean().item() / MAX_GAIN or 1.0)})
