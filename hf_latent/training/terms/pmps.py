"""PMPS as a term: the model's supervisor, with the run's target and position bias, and its sums over all ranks."""

from ..states import LatentStates
from .base import LossTerm, Result


class Pmps(LossTerm):
    trains = ("pmps",)

    def forward(self, states: LatentStates) -> Result:
        supervisor, bias = states.model.pmps, self.args.position_bias(states.progress)
        masks = states.latent_mask, states.chain_mask
        target = states.chain_embeds if self.args.pmps_target == "embeddings" else None
        supervisor.across_ranks = self.args.world_size > 1
        try:
            loss, stats = supervisor(states.latent_states, states.chain_states, *masks, bias, target)
        finally:
            supervisor.across_ranks = False
        return loss, stats | {"position_bias": bias}
