"""Early exits in a training pass. Every layer runs and masks do the rest, so they save no work and need no sync."""

from torch import Tensor

from ...model import LatentForCausalLM
from ...model.backbone.layer_pass import EarlyExit


class GatedTokenExits(EarlyExit):
    """What `early_exit="skip"` computes, for all positions at once. Only those in `may_exit` `[B, T]` can exit."""

    def __init__(self, model: LatentForCausalLM, may_exit: Tensor) -> None:
        super().__init__(model.exit_maps)
        self.gate, self.threshold, self.may_exit = model.exit_gate, model.config.exit_threshold, may_exit

    def exiting(self, layer: int, states: Tensor) -> Tensor:
        return (self.gate(layer).fires(states, self.threshold) & self.may_exit.to(states.device))[..., None]


class DrawnLatentExits(EarlyExit):
    """One latent step, in which each row exits after its layer in `layers` `[B]`, or never at -1."""

    def __init__(self, model: LatentForCausalLM, layers: Tensor) -> None:
        assert model.latent_exits is not None
        super().__init__(model.latent_exits.maps)
        self.layers = layers[:, None, None]

    def exiting(self, layer: int, states: Tensor) -> Tensor:
        return self.layers == layer
