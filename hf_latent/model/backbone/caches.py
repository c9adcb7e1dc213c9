"""Forking a KV cache, and putting some of its rows back, for any kind of cache layer."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache


def fork_cache(cache: Cache) -> Cache:
    """A cache that goes on from this one without changing it. Keys and values are shared, not copied."""
    fork = copy.copy(cache)
    fork.layers = [fork_layer(layer) for layer in cache.layers]
    return fork


def fork_layer(layer: Any) -> Any:
    fork = copy.copy(layer)
    for name, value in vars(layer).items():
        # Recurrent layers overwrite their counters, and the states in their dicts, in place.
        if isinstance(value, dict):
            setattr(fork, name, {key: _cloned(item) for key, item in value.items()})
        elif name not in ("keys", "values"):
            setattr(fork, name, _cloned(value))
    return fork


def _cloned(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def with_earlier_rows(current: Any, earlier: Any, rows: Tensor) -> Any:
    """A cached value, with `rows` `[B]` from an earlier one. Where that is shorter, it is padded on the left."""
    if isinstance(current, dict):
        shared = current.keys() & earlier.keys()
        return current | {key: with_earlier_rows(current[key], earlier[key], rows) for key in shared}
    if not isinstance(current, Tensor) or current.ndim < 2:
        return current
    gaps = [side for now, then in zip(current.shape, earlier.shape, strict=True) for side in (0, now - then)]
    chosen = rows.to(current.device).view(-1, *[1] * (current.ndim - 1))
    return torch.where(chosen, nn.functional.pad(earlier, gaps[::-1]), current)
