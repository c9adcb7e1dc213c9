"""`reasoning="auto"`: answer from the latents, and again by the written chain wherever the confidence is too low."""

from collections.abc import Callable, Mapping
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import GenerationConfig

from ..readable.rollout import PADDING
from ..text.tokenizer import eos_ids
from .plan import GenerationPlan
from .tags import TagStreamer, append_tags

Fields = dict[str, Any]
# Each of these may go by a row's place in the batch.
BY_ROW = ("logits_processor", "prefix_allowed_tokens_fn", "stopping_criteria")


def with_chains_where_unsure(
    first: Fields,
    write_chains: Callable[..., Mapping[str, Any]],
    plan: GenerationPlan,
    prompts: Tensor,
    generation: GenerationConfig,
    kwargs: dict[str, Any],
    needs_every_row: bool,
) -> Fields:
    """`first` is the output from the latents, of which nothing has been streamed. Its confidences and flags stay."""
    used_chain = torch.tensor(list(map(plan.options.falls_back, first["confidence"].tolist())), device=prompts.device)
    fields, streamer, kwargs = first | {"used_chain": used_chain}, kwargs.get("streamer"), kwargs | {"cache": None}
    fields["discarded_tokens"] = first["discarded_tokens"] * used_chain
    if needs_every_row or used_chain.any():
        keeps_shape = needs_every_row or generation.cache_implementation == "static" or any(map(kwargs.get, BY_ROW))
        asked = used_chain.view(len(prompts), -1).any(1) | keeps_shape
        if kwargs.get("attention_mask") is not None:
            kwargs["attention_mask"] = kwargs["attention_mask"][asked]
        kwargs["streamer"] = None
        if streamer is not None and used_chain.all():
            kwargs["streamer"], streamer = TagStreamer(streamer, prompts.shape[1]), None
        chains = write_chains(append_tags(prompts[asked], list(plan.layout.opener), kwargs), **kwargs)
        padding = next(token for token in (generation.pad_token_id, *eos_ids(generation), 0) if token is not None)
        kept = used_chain[asked.repeat_interleave(len(used_chain) // len(prompts))]
        fields |= _merged(first, chains, used_chain, kept, padding, len(plan.layout.opener))
    if streamer is not None:
        TagStreamer(streamer, prompts.shape[1]).put(fields["sequences"].cpu())
        streamer.end()
    return fields


def _merged(first: Fields, chains: Mapping[str, Any], rows: Tensor, kept: Tensor, padding: int, opener: int) -> Fields:
    """The fields in which `rows` `[B]` get the `kept` rows of `chains`, whose prompts had `opener` more tokens."""

    def put(old: Tensor, new: Tensor, fill: int = 0) -> Tensor:
        if old.ndim > 1:
            width = new.shape[1] if rows.all() else max(old.shape[1], new.shape[1])
            old, new = (F.pad(values, (0, width - values.shape[1]), value=fill) for values in (old, new))
        return old.index_put((rows.to(old.device),), new[kept.to(new.device)].to(old))

    depth = int(chains["exit_depths"][0, 0])
    fields: Fields = {
        "sequences": put(first["sequences"], chains["sequences"], padding),
        "exit_depths": put(first["exit_depths"], F.pad(chains["exit_depths"], (opener, 0), value=depth), depth),
        "ran_out": first["ran_out"] & ~rows,
    }
    for name in ("scores", "logits"):
        if first.get(name) is not None and first.get("beam_indices") is None:
            blank, other = torch.zeros_like(first[name][0]), torch.zeros_like(chains[name][0])
            steps = zip_longest(first[name], chains[name])
            fields[name] = tuple(
                put(blank if old is None else old, other if new is None else new) for old, new in steps
            )
    if first.get("beam_indices") is not None:
        # Those of two searches cannot be joined.
        fields |= dict.fromkeys(("beam_indices", "scores", "logits"))
    if first.get("sequences_scores") is not None:
        fields["sequences_scores"] = put(first["sequences_scores"], chains["sequences_scores"])
    if first.get("thought_ids") is not None:
        fields["thought_ids"] = first["thought_ids"].masked_fill(rows[:, None, None], PADDING)
    return fields
