"""Two branches in one pass. A mask keeps the auxiliary branch from the part of the main one that follows their fork.

So the prompt, `start` and the teacher share a pass, and so do the answers after all the latents and after a few.
The decoder builds every mask itself, which also avoids the host-device syncs in the backbone's own mask code.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...model.backbone.decoder import IncrementalDecoder
from ...model.backbone.layer_pass import LayerPass
from ...model.backbone.runner import BackboneRunner
from ...model.tensor_ops import join


@dataclass
class AuxiliaryBranch:
    """`embeds` `[B, T, D]`, padded on the right, that continue the first `fork_at` positions of a decoder."""

    embeds: Tensor
    valid: Tensor
    fork_at: int
    # The results: the first layer's input and each layer's output, and the final states.
    hidden_states: list[Tensor] = field(default_factory=list)
    final: Any = None

    def run_alone(self, decoder: IncrementalDecoder, layer_pass: LayerPass) -> None:
        """On a `decoder` that ends at the fork."""
        self.final = decoder.feed(self.embeds, self.valid, layer_pass)
        self.hidden_states = layer_pass.hidden_states


class BranchingDecoder(IncrementalDecoder):
    """For layers of plain attention. Past the shortest sliding `window`, the backbone's own masks take over."""

    def __init__(self, runner: BackboneRunner, cache: Any, window: float) -> None:
        super().__init__(runner, cache)
        self.window = window
        # What the next `feed` also runs. Its `LayerPass` must record, and covers both branches' positions.
        self.auxiliary: AuxiliaryBranch | None = None

    def advance(self, length: int, device: torch.device, valid: Tensor | None = None) -> dict[str, Any]:
        inputs = super().advance(length, device, valid)
        if self.length > self.window:
            return inputs
        return inputs | {"attention_mask": self._mask(self.length - length, self.length, device)}

    def _mask(self, start: int, stop: int, device: torch.device, hidden: slice | None = None) -> Tensor:
        """`[B, 1, queries, keys]`, to add. The queries after the `hidden` keys do not see them."""
        keys = torch.arange(stop, device=device)
        queries, visible = keys[start:, None], (keys >= self.padding).view(-1, 1, 1, stop)
        if len(queries) > 1:
            # Padding sees itself, as a row of nothing would give NaN.
            visible = (visible & (keys <= queries)) | (keys == queries)
        if hidden is not None:
            visible[..., hidden.stop - start :, hidden] = False
        return as_bias(visible, self.like)

    def feed(self, embeds: Tensor, valid: Tensor | None = None, layer_pass: LayerPass | None = None) -> Tensor:
        branch, self.auxiliary = self.auxiliary, None
        if branch is None:
            return super().feed(embeds, valid, layer_pass)
        self.like, start, length = embeds.new_empty(0), self.length, embeds.shape[1]
        inputs = IncrementalDecoder.advance(self, length, embeds.device, valid)
        positions = (branch.valid.cumsum(1) - 1 + branch.fork_at - self.padding).clamp(min=0)
        inputs["position_ids"] = torch.cat([inputs["position_ids"].expand(len(embeds), -1), positions], dim=1)
        stop = self.length + branch.embeds.shape[1]
        inputs["attention_mask"] = self._mask(start, stop, embeds.device, slice(branch.fork_at, self.length))
        assert layer_pass is not None
        hidden = self.runner.run(join(embeds, embeds, branch.embeds), inputs, layer_pass)
        branch.final, branch.hidden_states = (
            hidden[:, length:],
            [states[:, length:] for states in layer_pass.hidden_states],
        )
        layer_pass.keep_positions(slice(length))
        self._keep(self.length)
        return hidden[:, :length]

    def _keep(self, length: int) -> None:
        for layer in self.cache.layers:
            if layer.is_initialized:
                layer.keys, layer.values = layer.keys[..., :length, :], layer.values[..., :length, :]
                layer.buffer = None

    def rewound(self, length: int) -> IncrementalDecoder:
        """A fork that holds only the first `length` positions."""
        fork: Any = self.fork()
        fork.rewind(self.length - length)
        fork._keep(length)
        return fork


def as_bias(visible: Tensor, like: Tensor) -> Tensor:
    return torch.where(visible, like.new_zeros(()), torch.finfo(like.dtype).min)
