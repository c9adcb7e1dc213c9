"""`torch_compile`: the latent step as a pure function of fixed shapes, which is compiled once for each bucket.

The past is padded on the left to the bucket's length, with a free slot for each latent on its right. The other
passes differ in shape from batch to batch and are mostly arithmetic, so they stay eager.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, DynamicLayer

from ....model import LatentForCausalLM
from ....model.backbone.decoder import IncrementalDecoder, MakeLatent, latent_forward
from ....model.backbone.layer_pass import LayerPass
from ....model.backbone.runner import BackboneRunner
from ....model.backbone.structure import has_only_attention
from ...step.fast_paths import TRIAL_LENGTH, agrees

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


def recorded_latent_step(
    runner: BackboneRunner, next_latent: MakeLatent, state: Tensor, like: Tensor, inputs: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor]:
    """From the last state `[B, 1, D]` to the latent, the last layer's raw output at it, and its state."""
    latent, state = latent_forward(runner, next_latent, state, like, inputs, layer_pass := LayerPass())
    return latent, layer_pass.output, state


@functools.cache
def compiled_step(backend: str, mode: str | None) -> Callable[..., Any]:
    compiled = torch.compile(recorded_latent_step, backend=backend, mode=mode, fullgraph=True, dynamic=False)
    # DDP's splitting of a graph would only add launches: its gradients are ready after the first pass's backward.
    return torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS, optimize_ddp=False)(compiled)


def shortest_window(model: LatentForCausalLM) -> float:
    """The step builds its own mask, so a batch that is longer than this runs eagerly."""
    return min(getattr(layer, "sliding_window", math.inf) for layer in DynamicCache(config=model.config).layers)


def can_compile(model: LatentForCausalLM) -> bool:
    # Older families may mask or bias by a key's index in the cache, which is not its position here.
    fits = has_only_attention(model.config) and model.backbone._supports_attention_backend
    decoder = FixedShapeDecoder(model.runner, recorded_latent_step, 2)
    return fits and (shortest_window(model) < TRIAL_LENGTH or agrees(model, decoder))


class FixedShapeDecoder(IncrementalDecoder):
    """Between its latent steps, the past is in `self.slots` and not in the cache."""

    def __init__(self, runner: BackboneRunner, step: Callable[..., Any], steps: int) -> None:
        super().__init__(runner, DynamicCache())
        self.step, self.steps = step, steps
        self.slots: list[_SlotLayer] = []

    def feed_latent(
        self, next_latent: MakeLatent, state: Tensor, layer_pass: LayerPass | None = None
    ) -> tuple[Tensor, Tensor]:
        if not self.slots:
            self._open_slots()
        indices, slot = torch.arange(self.capacity, device=state.device), self.offset + self.length
        visible = (indices >= self.offset + self.padding) & (indices <= slot)
        visible = visible.view(-1, 1, 1, self.capacity).expand(len(state), -1, -1, -1)
        mask = torch.where(visible, self.like.new_zeros(()), torch.finfo(self.like.dtype).min)
        positions = torch.full((len(state), 1), self.length, device=state.device) - self.padding
        is_slot = (indices == slot)[:, None]
        self.slots = [_SlotLayer(layer.keys, layer.values, is_slot) for layer in self.slots]
        inputs = {"cache": Cache(layers=self.slots), "attention_mask": mask, "position_ids": positions}
        state = state.clone(memory_format=torch.contiguous_format)
        latent, output, state = self.step(self.runner, next_latent, state, self.like, inputs | {"use_cache": True})
        self.length += 1
        self.mask = None if self.mask is None else nn.functional.pad(self.mask, (0, 1), value=1)
        if layer_pass is not None:
            layer_pass.hidden_states, layer_pass.output = [latent, output], output
        return latent, state

    def _open_slots(self) -> None:
        bucket = max(SHORTEST_BUCKET, 1 << (self.length - 1).bit_length())
        self.offset, self.capacity = bucket - self.length, bucket + self.steps
        for layer in self.cache.layers:
            keys, values = (nn.functional.pad(x, (0, 0, self.offset, self.steps)) for x in (layer.keys, layer.values))
            self.slots.append(_SlotLayer(keys.contiguous(), values.contiguous(), keys))

    def _close_slots(self) -> None:
        filled = slice(self.offset, self.offset + self.length) if self.slots else None
        for layer, slots in zip(self.cache.layers, self.slots, strict=False):
            layer.keys, layer.values = slots.keys[..., filled, :], slots.values[..., filled, :]
        self.slots = []

    def feed(self, embeds: Tensor, valid: Tensor | None = None, layer_pass: LayerPass | None = None) -> Tensor:
        self._close_slots()
        return super().feed(embeds, valid, layer_pass)

    def fork(self) -> Any:
        self._close_slots()
        fork = super().fork()
        vars(fork)["slots"] = []
        return fork
