"""A differentiable cache that appends in place, so that a latent step neither copies the past nor keeps a copy."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer

from ...model.backbone_stream import fork_layer


class _Buffer:
    """Storage `[B, H, capacity, d]`, shared by forks of a cache. What has been filled is never written again."""

    def __init__(self, like: Tensor, capacity: int) -> None:
        self.storage = like.new_empty(*like.shape[:-2], capacity, like.shape[-1])
        self.filled = 0

    def append(self, states: Tensor) -> Tensor:
        start, self.filled = self.filled, self.filled + states.shape[-2]
        self.storage[..., start : self.filled, :] = states
        # `.data` has a version counter of its own, so later appends do not invalidate what autograd has saved.
        return self.storage[..., : self.filled, :].data


class _Append(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, past: Tensor, new: Tensor, buffer: _Buffer) -> Tensor:
        ctx.sizes = [past.shape[-2], new.shape[-2]]
        if not buffer.filled:
            buffer.append(past)
        return buffer.append(new)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *grads[0].split(ctx.sizes, dim=-2), None


class AppendLayer(DynamicLayer):
    """The first fork to continue takes the `reserved_positions` after the prompt. Any other gets a copy."""

    def __init__(self, reserved_positions: int) -> None:
        super().__init__()
        self.reserved_positions = reserved_positions
        self.buffers: tuple[_Buffer, ...] = ()

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        past = self.get_seq_length()
        length = past + key_states.shape[-2]
        if not self.is_initialized:
            self.keys, self.values = key_states[..., :0, :], value_states[..., :0, :]
            self.is_initialized = True
        if not self.buffers or self.buffers[0].filled != past or self.buffers[0].storage.shape[-2] < length:
            capacity = length if past else length + self.reserved_positions
            self.buffers = _Buffer(key_states, capacity), _Buffer(value_states, capacity)
        self.keys = _Append.apply(self.keys, key_states, self.buffers[0])
        self.values = _Append.apply(self.values, value_states, self.buffers[1])
        return self.keys, self.values


class _TrainingCache(DynamicCache):
    """A recurrent layer overwrites its state in place, after autograd has saved it. Here it overwrites a copy."""

    def update_recurrent_state(self, recurrent_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Tensor:
        self.layers[layer_idx] = fork_layer(self.layers[layer_idx])
        return super().update_recurrent_state(recurrent_states, layer_idx, *args, **kwargs)


def training_cache(config: PreTrainedConfig, reserved_positions: int, append_in_place: bool) -> DynamicCache:
    """Appending in place, a sliding layer keeps its whole past; the backbone's mask still applies the window."""
    cache = _TrainingCache(config=config)
    if append_in_place:
        cache.layers = [AppendLayer(reserved_positions) for _ in cache.layers]
    return cache
