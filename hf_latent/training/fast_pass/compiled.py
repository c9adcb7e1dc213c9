"""`torch_compile`: the latent step as a pure function of fixed shapes, which is compiled once for each bucket.

The past is padded on the left to the bucket's length, with a free slot for each latent on its right. The other two
passes differ in shape from batch to batch and are mostly arithmetic, so they stay eager.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicLayer, PreTrainedModel

from ...model.backbone import embedding_arguments
from ...model.backbone_layers import LastOutputs, use_layer_plan
from .branching import BranchingStream, as_bias

SHORTEST_BUCKET = 64
# Each bucket and each batch size has its own graph.
MOST_GRAPHS = 64


class _SlotLayer(DynamicLayer):
    def __init__(self, keys: Tensor, values: Tensor, slot: Tensor) -> None:
        super().__init__()
        self.keys, self.values, self.slot, self.is_initialized = keys, values, slot, True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys = torch.where(self.slot, key_states, self.keys)
        self.values = torch.where(self.slot, value_states, self.values)
        return self.keys, self.values


def latent_step(
    decoder: PreTrainedModel, thinker: nn.Module, state: Tensor, like: Tensor, inputs: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor]:
    """From the last state `[B, 1, D]` to the latent, the last layer's raw output at it, and its state."""
    latent, last = thinker(state).to(like), LastOutputs(1)
    with use_layer_plan(last):
        state = decoder(**embedding_arguments(decoder, latent), **inputs).last_hidden_state
    return latent, last.states, state


def compile_step(backend: str, mode: str | None) -> Callable[..., Any]:
    compiled = torch.compile(latent_step, backend=backend, mode=mode, fullgraph=True, dynamic=False)
    # DDP's splitting of a graph would only add launches: its gradients are ready after the first pass's backward.
    return torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS, optimize_ddp=False)(compiled)


class FixedShapeStream(BranchingStream):
    """Between its latent steps, the past is in `self.slots` and not in the cache."""

    def __init__(
        self, backbone: PreTrainedModel, cache: Any, window: float, step: Callable[..., Any], steps: int
    ) -> None:
        super().__init__(backbone, cache, window)
        self.step, self.steps = step, steps
        self.slots: list[_SlotLayer] = []

    def feed_latent(self, thinker: nn.Module, state: Tensor, plan: Any = None) -> tuple[Tensor, Tensor]:
        if not self.slots:
            self._open_slots()
        places, slot = torch.arange(self.capacity, device=state.device), self.offset + self.length
        visible = (places >= self.offset + self.padding) & (places <= slot)
        mask = as_bias(visible.view(-1, 1, 1, self.capacity).expand(len(state), -1, -1, -1), self.like)
        positions = torch.full((len(state), 1), self.length, device=state.device) - self.padding
        is_slot = (places == slot)[:, None]
        self.slots = [_SlotLayer(layer.keys, layer.values, is_slot) for layer in self.slots]
        inputs = {
            "cache": Cache(layers=self.slots),
            "attention_mask": mask,
            "position_ids": positions,
            "use_cache": True,
        }
        state = state.clone(memory_format=torch.contiguous_format)
        latent, output, state = self.step(self.decoder, thinker, state, self.like, inputs)
        self.length += 1
        self.mask = None if self.mask is None else nn.functional.pad(self.mask, (0, 1), value=1)
        if plan is not None:
            plan.hidden_states = [latent, output]
        return latent, state

    def _open_slots(self) -> None:
        bucket = max(SHORTEST_BUCKET, 1 << (self.length - 1).bit_length())
        self.offset, self.capacity = bucket - self.length, bucket + self.steps
        for layer in self.cache.layers:
            if layer.is_initialized:
                keys, values = (
                    nn.functional.pad(x, (0, 0, self.offset, self.steps)).contiguous()
                    for x in (layer.keys, layer.values)
                )
                self.slots.append(_SlotLayer(keys, values, keys))

    def _close_slots(self) -> None:
        filled = slice(self.offset, self.offset + self.length) if self.slots else None
        for layer, slots in zip(self.cache.layers, self.slots, strict=False):
            layer.keys, layer.values = slots.keys[..., filled, :], slots.values[..., filled, :]
            layer.buffer = None
        self.slots = []

    def feed(self, embeds: Tensor, valid: Tensor | None = None, plan: Any = None) -> Tensor:
        self._close_slots()
        return super().feed(embeds, valid, plan)

    def fork(self) -> Any:
        self._close_slots()
        fork = super().fork()
        vars(fork)["slots"] = []
        return fork
