"""Measuring the mean and spread of the backbone's states, by which new modules standardize their input."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...data.summary import sample_evenly
from ...model import LatentForCausalLM
from ...model.backbone.attention import attention_that_runs_here
from ...model.backbone.decoder import UncachedDecoder
from ...model.backbone.layer_pass import LayerPass

ROWS, TOKENS_PER_ROW = 8, 128
# No coordinate is magnified by more than this beside the average one.
MAX_GAIN = 10


def chain_states(model: LatentForCausalLM, encoded: Iterable[dict[str, Any]], layer: int | None = None) -> list[Tensor]:
    """The final states `[T, D]` on a few rows' written chains, or a `layer`'s outputs. Every rank finds the same."""
    states = []
    with measuring(model):
        for row in sample_evenly(encoded, ROWS):
            ids = [*row["prompt_ids"], *(token for step in row["step_ids"] for token in step), *row["answer_ids"]]
            embeds = model.embed(torch.tensor([ids[-TOKENS_PER_ROW:]], device=model.device))
            layer_pass = None if layer is None else LayerPass(stop_after=lambda index, _: index == layer)
            states.append(UncachedDecoder(model.runner).feed(embeds, layer_pass=layer_pass)[0])
    return states


def fit_scaler(scaler: nn.Module, states: list[Tensor]) -> None:
    std, mean = torch.std_mean(torch.cat(states).float(), dim=0, correction=0)
    scaler.load_state_dict({"mean": mean, "std": std.clamp(min=std.mean().item() / MAX_GAIN or 1.0)})


@contextmanager
def measuring(model: LatentForCausalLM) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad(), attention_that_runs_here(model.backbone):
            yield
    finally:
        model.train(was_training)
