"""A caller's `cache` that holds the start of the prompts, so that a chat does not read its history again.

Latents run on a fork of it. It is left with the prompts' own tokens, and so stays a prefix of the next turn.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer, GenerationConfig, PreTrainedModel

from .backbone import embedding_arguments
from .backbone_stream import Stream


def mark_as_spent(cache: Any, is_spent: bool) -> Any:
    """A cache with positions that no ids stand for, or whose rows have moved, cannot be the prefix of any prompt."""
    cache.has_hidden_positions = is_spent
    return cache


def check_reusable(cache: Any) -> None:
    if getattr(cache, "has_hidden_positions", False):
        raise ValueError(
            "this cache holds latents, a cue or a batch's drafts, which the prompt lacks; to keep a chat's history, "
            "pass cache=DynamicCache(config=model.config) from its first turn on"
        )


def read_prefix(
    model: PreTrainedModel, cache: Any, ids: Tensor, mask: Tensor | None, options: GenerationConfig
) -> Stream:
    """Bring `cache` up to all but the last token of `ids` `[B, P]`, and return a stream that goes on from there."""
    if type(cache) is not DynamicCache or cache.offloading:
        raise ValueError(f"cache is a {type(cache).__name__}, but must be a DynamicCache that is not offloaded")
    if mask is None and options.pad_token_id is not None and options.pad_token_id not in _as_list(options.eos_token_id):
        mask = (ids != options.pad_token_id).long()
    ids, mask = ids[:, :-1], None if mask is None else mask[:, :-1]
    real_ids = ids if mask is None else ids.masked_fill(mask == 0, -1)
    cached = _crop_to_shared(cache, real_ids)
    stream = Stream(model.backbone, cache)
    inputs = stream.advance(ids.shape[1], ids.device, mask)
    if cached < ids.shape[1]:
        if stream.takes_positions:
            inputs["position_ids"] = inputs["position_ids"][:, cached:]
        stream.decoder(**embedding_arguments(model.backbone, model.embed(ids[:, cached:])), **inputs)
    cache.prompt_ids = real_ids
    return stream.fork()


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else torch.tensor(ids).view(-1).tolist()


def _crop_to_shared(cache: DynamicCache, ids: Tensor) -> int:
    """How many of `ids` the cache holds. Where an earlier call filled it, it is checked against that call's ids."""
    cached = int(cache.get_seq_length())
    if not cached:
        return 0
    rows = next(len(layer.keys) for layer in cache.layers if getattr(layer, "keys", None) is not None)
    if rows != len(ids):
        raise ValueError(f"cache holds {rows} sequences, but there are {len(ids)} prompts; give it one for each")
    shared, known = min(cached, ids.shape[1]), getattr(cache, "prompt_ids", ids[:, :0])
    checked = min(shared, known.shape[1]) if len(known) == rows else 0
    if checked and (same := int((known[:, :checked] == ids[:, :checked]).all(0).cumprod(0).sum())) < checked:
        shared = same
    if shared < cached:
        if any(type(layer) is not DynamicLayer for layer in cache.layers):
            raise ValueError(
                f"cache holds {cached} tokens, but only {shared} of them come before this prompt's last token, and its "
                "sliding or recurrent layers cannot be cut back; start a new cache"
            )
        cache.crop(shared - cached)
    return shared
