"""Exits in latent steps. Half of the latents leave at a random exit, so that the other terms teach the maps.

The other half teach the gates: how close is the latent that an exit would have made to the one made at full depth?
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from ...model import LatentForCausalLM
from ...model.exits.gates import rms_norm
from ..step.randomness import random_exits
from ..step.states import LatentStates, Update
from .base import LossTerm, Result


class LatentExit(LossTerm):
    passes, needs, trains, moves_backbone = ("student", "latent_exits"), "latent_exits", ("latent_exits",), False

    def prepare(self, model: LatentForCausalLM) -> None:
        self.layers, self.steps = model.config.exit_layers or [], model.config.num_latent_steps - 1
        if not self.steps:
            raise ValueError("latent_exits needs 2 or more latents, since the last never exits; leave it out")
        if self.args.torch_compile:
            raise ValueError("torch_compile's latent step has no exits; leave it out, or set latent_exit_weight to 0")

    def count(self, batch: dict[str, Tensor], update: Update) -> Tensor:
        return (random_exits(batch, self.layers, self.steps, update.step) < 0).sum() * len(self.layers)

    def forward(self, states: LatentStates) -> Result:
        assert states.latents is not None and states.latent_exits is not None
        model, exits = states.model, states.model.latent_exits
        assert exits is not None and model.thinker is not None
        shallow = {
            str(layer): torch.cat([outputs[layer] for outputs in states.latent_layers], dim=1).detach()
            for layer in self.layers
        }
        with torch.no_grad():
            mapped = torch.stack([exits.maps[name](x) for name, x in shallow.items()], dim=2)
            latents = model.thinker(model.runner.final_norm(mapped)).float()
            closeness = (1 + F.cosine_similarity(latents, states.latents[:, 1:, None].float(), dim=-1)) / 2
        logits = torch.cat([exits.gate(int(name)).gate_proj(rms_norm(x)) for name, x in shallow.items()], dim=2)
        losses = F.binary_cross_entropy_with_logits(logits, closeness.clamp(0, 1), reduction="none")
        return (losses * (states.latent_exits[..., None] < 0)).sum(), {}
