"""A caller's `cache` that holds the start of the prompts, so that a chat does not read its history again.

Every call notes on the cache which tokens it holds, and the next call keeps only those that its prompt starts with.
Latents run on a fork, so they never enter the caller's cache.
"""

from typing import Any

from torch import Tensor
from transformers import DynamicCache, DynamicLayer, GenerationConfig

from ..backbone.decoder import IncrementalDecoder
from ..backbone.runner import BackboneRunner
from ..text.tokenizer import eos_ids

PADDING = -1


def is_plain_cache(cache: Any) -> bool:
    return type(cache) is DynamicCache and not cache.offloading


def mark_not_reusable(cache: Any, after: int = 0) -> None:
    """For a cache whose positions past the first `after` stand for no known ids, or whose rows have moved."""
    cache.max_reusable_length = after


def check_reusable(cache: Any) -> None:
    if (limit := getattr(cache, "max_reusable_length", None)) is not None and cache.get_seq_length() > limit:
        raise ValueError(
            "this cache holds latents, a cue, beams, drafts or an interrupted reply, which the prompt lacks; to keep a "
            "chat's history, pass cache=DynamicCache(config=model.config) from its first turn on"
        )


def prompt_mask(ids: Tensor, mask: Tensor | None, generation: GenerationConfig) -> Tensor | None:
    """As in stock `generate`, the pad token is padding where there is no mask, unless it is also an EOS."""
    if mask is None and generation.pad_token_id is not None and generation.pad_token_id not in eos_ids(generation):
        return (ids != generation.pad_token_id).long()
    return mask


def _masked(ids: Tensor, mask: Tensor | None) -> Tensor:
    """`mask` may cover only the first columns of `ids`."""
    ids = ids.clone()
    if mask is not None:
        ids[:, : mask.shape[1]].masked_fill_(mask == 0, PADDING)
    return ids


def note_tokens(cache: Any, ids: Tensor, mask: Tensor | None) -> None:
    """Record that `cache` holds the first tokens of `ids` `[B, T]`, whose first columns `mask` covers."""
    cache.token_ids, cache.max_reusable_length = _masked(ids, mask)[:, : int(cache.get_seq_length())], None


def reusable_length(cache: DynamicCache, ids: Tensor, mask: Tensor | None, copies: int) -> int:
    """How many cached tokens come before the last of `ids` `[B, P]`. Those of which there is no note are trusted."""
    if not (cached := int(cache.get_seq_length())):
        return 0
    rows = next(len(layer.keys) for layer in cache.layers if getattr(layer, "keys", None) is not None)
    ids = _masked(ids, mask).repeat_interleave(copies, dim=0)
    if rows != len(ids):
        raise ValueError(f"cache holds {rows} sequences, but there are {len(ids)} to continue; give it one for each")
    shared, known = min(cached, ids.shape[1] - 1), getattr(cache, "token_ids", ids[:, :0])
    checked = min(shared, known.shape[1]) if rows % len(known) == 0 else 0
    if checked:
        known = known.repeat_interleave(rows // len(known), dim=0)
        same = int((known[:, :checked] == ids[:, :checked]).all(0).cumprod(0).sum())
        shared = same if same < checked else shared
    if shared < cached and any(type(layer) is not DynamicLayer for layer in cache.layers):
        raise ValueError(
            f"cache holds {cached} tokens, but only {shared} of them come before this prompt's last token, and its "
            "sliding or recurrent layers cannot be cut back; start a new cache"
        )
    return shared


def crop_to(cache: DynamicCache, length: int) -> None:
    if surplus := int(cache.get_seq_length()) - length:
        cache.crop(-surplus)


def read_prefix(runner: BackboneRunner, cache: DynamicCache, ids: Tensor, mask: Tensor | None) -> IncrementalDecoder:
    """Extend `cache` to all but the last token of `ids` `[B, P]`, and return a decoder on a fork of it."""
    ids, mask, cached = ids[:, :-1], None if mask is None else mask[:, :-1], int(cache.get_seq_length())
    decoder = IncrementalDecoder(runner, cache)
    inputs = decoder.advance(ids.shape[1], ids.device, mask)
    if cached < ids.shape[1]:
        if runner.takes_positions:
            inputs["position_ids"] = inputs["position_ids"][:, cached:]
        runner.run(runner.embed(ids[:, cached:]), inputs)
    note_tokens(cache, ids, mask)
    return decoder.fork()
