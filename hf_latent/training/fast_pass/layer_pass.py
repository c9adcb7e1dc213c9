"""The plan for a training pass: record each layer's output, leave padding out, and checkpoint on request."""

import copy
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...model.backbone_layers import LayerCall, Recorder
from ...model.backbone_stream import fork_layer
from .padding import Padding


class LayerPass(Recorder):
    def __init__(self, checkpoints: bool, padding: Padding | None = None) -> None:
        super().__init__()
        self.checkpoints, self.padding = checkpoints, padding

    def output_of(self, call: LayerCall, states: Tensor) -> Tensor:
        return self._checkpointed(call, states) if self.checkpoints else self._run(call, states)

    def _run(self, call: LayerCall, states: Tensor) -> Tensor:
        with nullcontext() if self.padding is None else self.padding.left_out(call.hook.module, states.shape[-1]):
            return call.run(states)

    def _checkpointed(self, call: LayerCall, states: Tensor) -> Tensor:
        """The second run must see this layer's cache as the first did, and must not append to the live one."""
        before, calls = _snapshot(call.cache, call.layer), [call]

        def run(states: Tensor) -> Tensor:
            return self._run(calls.pop() if calls else call.with_cache(_snapshot(before, call.layer)), states)

        return checkpoint(run, states, use_reentrant=False)


class SkippingPass(LayerPass):
    """What `early_exit="skip"` computes, for all positions at once: it masks, so it saves no work."""

    def __init__(self, model: Any, checkpoints: bool, padding: Padding | None, may_exit: Tensor) -> None:
        super().__init__(checkpoints, padding)
        self.model, self.may_exit = model, may_exit[..., None]
        self.left = torch.zeros_like(self.may_exit)
        self.leavers: dict[int, Tensor] = {}

    def __call__(self, call: LayerCall, states: Tensor) -> Tensor:
        output = self.output_of(call, states)
        left = self.left.to(output.device)
        self.states = torch.where(left, states.to(output.device), output)
        if call.layer in self.model.config.exit_layers:
            fires = self.model.exit_gates[call.layer].fires(self.states, self.model.config.exit_threshold)
            self.leavers[call.layer] = fires[..., None] & self.may_exit.to(output.device) & ~left
            self.left = left | self.leavers[call.layer]
        return self.states

    def mapped(self) -> Tensor:
        """The states `[B, T, D]` that the head would read."""
        states = self.states
        for layer, leavers in self.leavers.items():
            states = torch.where(leavers.to(states.device), self.model.exit_maps[str(layer)](self.states), states)
        return states


class ExitingLatentPass(LayerPass):
    """One latent step, in which each row is frozen after its layer in `exits` `[B]`, or never at -1."""

    def __init__(self, model: Any, checkpoints: bool, exits: Tensor) -> None:
        super().__init__(checkpoints)
        self.maps, self.last, self.exits = model.latent_exits.maps, len(model.exit_gates) - 1, exits[:, None, None]

    def output_of(self, call: LayerCall, states: Tensor) -> Tensor:
        output = torch.where((self.exits >= 0) & (self.exits < call.layer), states, super().output_of(call, states))
        for layer, exit_map in self.maps.items() if call.layer == self.last else ():
            output = torch.where(self.exits == int(layer), exit_map(output), output)
        return output


def _snapshot(cache: Any, index: int) -> Any:
    if cache is None:
        return None
    snapshot = copy.copy(cache)
    snapshot.layers = [fork_layer(layer) if i == index else layer for i, layer in enumerate(cache.layers)]
    return snapshot
