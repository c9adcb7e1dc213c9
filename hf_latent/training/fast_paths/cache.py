"""A differentiable cache that appends in place, so that a latent step neither copies the past nor keeps a copy."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer

from ...model.backbone.caches import fork_layer


class _Buffer:
    """Keys and values `[B, H, capacity, d]`, shared by forks of a cache. What is filled is never written again."""

    def __init__(self, likes: tuple[Tensor, Tensor], capacity: int) -> None:
        self.storage = [like.new_empty(*like.shape[:-2], capacity, like.shape[-1]) for like in likes]
        self.capacity, self.filled = capacity, 0

    def append(self, *pair: Tensor) -> tuple[Tensor, ...]:
        start, self.filled = self.filled, self.filled + pair[0].shape[-2]
        torch._foreach_copy_([storage[..., start : self.filled, :] for storage in self.storage], pair)
        # `.data` has a version counter of its own, so later appends do not invalidate what autograd has saved.
        return tuple(storage[..., : self.filled, :].data for storage in self.storage)


class _Append(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, buffer: _Buffer, *past_and_new: Tensor) -> tuple[Tensor, ...]:
        past, new = past_and_new[:2], past_and_new[2:]
        ctx.sizes = [past[0].shape[-2], new[0].shape[-2]]
        if not buffer.filled:
            buffer.append(*past)
        return buffer.append(*new)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        past, new = zip(*(grad.split(ctx.sizes, dim=-2) for grad in grads), strict=True)
        return None, *past, *new


class AppendLayer(DynamicLayer):
    """Single steps write into a buffer with `reserved_positions`. The first fork to take one owns it."""

    def __init__(self, reserved_positions: int) -> None:
        super().__init__()
        self.reserved_positions = reserved_positions
        self.buffer: _Buffer | None = None

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        past, new = self.get_seq_length(), (key_states, value_states)
        if not self.is_initialized:
            (self.keys, self.values), self.is_initialized = new, True
        elif key_states.shape[-2] > 1:
            self.buffer = None
            return super().update(*new)
        else:
            if self.buffer is None or not self.buffer.filled == past < self.buffer.capacity:
                self.buffer = _Buffer(new, past + 1 + self.reserved_positions)
            self.keys, self.values = _Append.apply(self.buffer, self.keys, self.values, *new)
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
