"""Fitting the scalers of a new projection, halting head and latent exits."""

from collections.abc import Iterable
from typing import Any

import torch

from ....data.summary import sample_evenly
from ....model import LatentForCausalLM
from ....model.backbone.decoder import UncachedDecoder
from ....model.backbone.layer_pass import LayerPass
from ....model.latents.options import ReasoningOptions
from ....model.latents.rollout import LatentRollout
from ...step.scaling import ROWS, TOKENS_PER_ROW, chain_states, fit_scaler, measuring


def fit_state_scalers(model: LatentForCausalLM, encoded: Iterable[dict[str, Any]]) -> None:
    assert model.thinker is not None and model.halt_head is not None
    states = chain_states(model, encoded)
    for reader in (model.thinker, model.halt_head):
        fit_scaler(reader.scaler, states)


def fit_exit_scalers(model: LatentForCausalLM, encoded: Iterable[dict[str, Any]]) -> None:
    """Those of new exits, on a few rows' prompts, and on the latents that the model now makes for them."""
    heads = {} if model.latent_exits is None else model.latent_exits.heads()
    if not (heads := {layer: head for layer, head in heads.items() if not head.state_scaler.mean.any()}):
        return
    options = ReasoningOptions.resolve(model.config, {"latent_exit_threshold": None, "reasoning": "latent"})
    embeds, layers = [], []
    with measuring(model):
        for row in sample_evenly(encoded, ROWS):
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
        fit_scaler(head.prompt_scaler, embeds)
        fit_scaler(head.state_scaler, [hidden[layer + 1][:, -1] for hidden in layers])
