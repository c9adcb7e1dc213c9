"""Measuring the mean and spread of the backbone's states, by which new latents' modules standardize their input."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from ....model import LatentForCausalLM
from ....model.backbone.attention import attention_that_runs_here
from ....model.backbone.decoder import UncachedDecoder
from ....model.backbone.layer_pass import LayerPass
from ....model.latents.options import ReasoningOptions
from ....model.latents.rollout import LatentRollout

ROWS, TOKENS_PER_ROW = 8, 128
# No coordinate is magnified by more than this beside the average one.
MAX_GAIN = 10


def fit_state_scalers(model: LatentForCausalLM, encoded: Iterable[dict[str, Any]]) -> None:
    """On the first rows' written chains. Every rank reads the same rows, and so finds the same values."""
    states = []
    with measuring(model):
        for row in islice(encoded, ROWS):
            ids = [*row["prompt_ids"], *(token for step in row["step_ids"] for token in step), *row["answer_ids"]]
            embeds = model.embed(torch.tensor([ids[-TOKENS_PER_ROW:]], device=model.device))
            states.append(UncachedDecoder(model.runner).feed(embeds)[0])
    assert model.thinker is not None and model.halt_head is not None
    for reader in (model.thinker, model.halt_head):
        _fit(reader.scaler, states)


def fit_exit_scalers(model: LatentForCausalLM, encoded: Iterable[dict[str, Any]]) -> None:
    """Those of new exits, on the first rows' prompts, and on the latents that the model now makes for them."""
    heads = {} if model.latent_exits is None else model.latent_exits.heads()
    if not (heads := {layer: head for layer, head in heads.items() if not head.state_scaler.mean.any()}):
        return
    options = ReasoningOptions.resolve(model.config, {"latent_exit_threshold": None, "reasoning": "latent"})
    embeds, layers = [], []
    with measuring(model):
        for row in islice(encoded, ROWS):
            ids = torch.tensor([row["prompt_ids"][-TOKENS_PER_ROW:]], device=model.device)
            rollout = LatentRollout(model, UncachedDecoder(model.runner), options, model.config.reply_layout())
            rollout.think(model.embed(ids), new_pass=lambda _: LayerPass(record=True))
            embeds.append(model.get_input_embeddings()(ids)[0])
            layers += [
                layer_pass.hidden_states
                for layer_pass in rollout.passes[1:] or rollout.passes
                if layer_pass is not None
            ]
    for layer, head in heads.items():
        _fit(head.prompt_scaler, embeds)
        _fit(head.state_scaler, [hidden[layer + 1][:, -1] for hidden in layers])


def _fit(scaler: nn.Module, states: list[Tensor]) -> None:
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
