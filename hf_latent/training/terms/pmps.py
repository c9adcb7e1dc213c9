"""PMPS as a term: the model's supervisor, with the run's target and position bias, and its sums over all ranks."""

from ..step.states import LatentStates
from .base import LossTerm, Result


class Pmps(LossTerm):
    trains = ("pmps",)

    def forward(self, states: LatentStates) -> Result:
        supervisor, bias = states.model.pmps, self.args.position_bias(states.progress)
        masks = states.latent_mask, states.chain_mask
        target = states.chain_embeds if self.args.pmps_target == "embeddings" else None
        assert supervisor is not None
        with supervisor.over_ranks(self.args.world_size > 1):
            loss, stats = supervisor(states.latent_states, states.chain_states, *masks, bias, target)
        return loss, stats | {"position_bias": bias}
