"""Exits inside latent steps: a latent whose gate fires is frozen, and the next is made from its mapped state.

The last latent is fed together with `end` and the cue, so it has nothing to save, and never exits.
"""

from collections.abc import Iterator
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .backbone_layers import Plan
from .exit_gate import ExitGate, ExitMap
from .exit_skip import Freezing


class LatentExits(nn.Module):
    """A gate and a map for each exit layer. They are apart from the tokens', since a latent hands on a whole vector."""

    def __init__(self, hidden_size: int, layers: list[int]) -> None:
        super().__init__()
        self.gates = nn.ModuleDict({str(layer): ExitGate(hidden_size) for layer in layers})
        self.maps = nn.ModuleDict({str(layer): ExitMap(hidden_size) for layer in layers})


class _LatentFreezing(Freezing):
    def __init__(self, model: PreTrainedModel, rows: int, threshold: float) -> None:
        super().__init__(model, model.latent_exits.maps, rows)
        self.threshold = threshold

    def leavers(self, layer: int, states: Tensor) -> list[bool]:
        return self.model.latent_exits.gates[str(layer)].fires(states[:, -1], self.threshold).tolist()


class LatentDepths:
    """The plans for one latent pass of `steps` latents, and afterwards the layers that each latent ran."""

    def __init__(self, model: PreTrainedModel, rows: int, steps: int, threshold: float | None) -> None:
        self.steps, self.depth = steps, len(model.exit_gates)
        self.exits = [] if threshold is None else [_LatentFreezing(model, rows, threshold) for _ in range(steps - 1)]
        # The first pass is the prompt's.
        self.plans: Iterator[Any] = chain([None], self.exits, repeat(None))

    def next_plan(self) -> Plan | None:
        return next(self.plans)

    def of(self, counts: Tensor) -> Tensor:
        """`[B, N]`, and 0 after the `counts` `[B]` latents that each row used."""
        depths = counts.new_full((len(counts), self.steps), self.depth)
        for step, plan in enumerate(self.exits):
            depths[:, step] = counts.new_tensor(plan.depths)
        return depths * (torch.arange(self.steps, device=counts.device) < counts[:, None])
