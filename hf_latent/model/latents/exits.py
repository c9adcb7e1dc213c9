"""Exits inside latent steps: a latent whose gate fires is frozen, and the next is made from its mapped state.

The last latent is fed together with END and the cue, so it has nothing to save, and never exits.
"""

from typing import TYPE_CHECKING, cast

from torch import Tensor, nn

from ..exits.gates import ExitGate, ExitMap
from ..exits.skip import RowEarlyExit

if TYPE_CHECKING:
    from ..modeling_latent import LatentForCausalLM


class LatentExits(nn.Module):
    """A gate and a map for each exit layer. They are apart from the tokens', since a latent hands on a whole vector."""

    def __init__(self, hidden_size: int, layers: list[int]) -> None:
        super().__init__()
        self.gates = nn.ModuleDict({str(layer): ExitGate(hidden_size) for layer in layers})
        self.maps = nn.ModuleDict({str(layer): ExitMap(hidden_size) for layer in layers})

    def gate(self, layer: int) -> ExitGate:
        return cast(ExitGate, self.gates[str(layer)])


class LatentEarlyExit(RowEarlyExit):
    def __init__(self, model: "LatentForCausalLM", rows: int, threshold: float) -> None:
        assert model.latent_exits is not None
        super().__init__(model.latent_exits.maps, rows, model.runner.depth)
        self.gate, self.threshold = model.latent_exits.gate, threshold

    def rows_exiting(self, layer: int, states: Tensor) -> list[bool]:
        return self.gate(layer).fires(states[:, -1], self.threshold).tolist()
