"""Attention over a packed batch on a CPU, one request at a time.

The engine's own sets every query against the keys of all requests and masks most of them, so its cost grows with the
square of the batch. A GPU has FlashAttention for this.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

PER_REQUEST = "hf_latent_per_request"


def attend_per_request(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """`[1, heads, positions, D]` in, as FlashAttention takes them. Outside the engine it is plain SDPA."""
    if "read_index" not in kwargs:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    output, window = value.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), _window(module, kwargs)
    spans = (pairwise(kwargs[name].tolist()) for name in ("cu_seq_lens_q", "cu_seq_lens_k"))
    for (start, stop), (first_key, last_key) in zip(*spans, strict=True):
        queries, keys, values = query[:, :, start:stop], key[:, :, first_key:last_key], value[:, :, first_key:last_key]
        if stop - start == 1:
            # The heads that share their keys are the rows of one product.
            rows = queries.reshape(1, keys.shape[1], -1, query.shape[3])
            attended = nn.functional.scaled_dot_product_attention(rows, keys, values, scale=kwargs.get("scaling"))
            output[0, start] = attended.flatten(0, 2)
        elif stop > start:
            past = keys.shape[2] - queries.shape[2]
            mask = torch.ones(stop - start, keys.shape[2], dtype=torch.bool, device=query.device).tril(past)
            mask = mask if window is None else mask.triu(past - window + 1)
            output[:, start:stop] = nn.functional.scaled_dot_product_attention(
                queries, keys, values, mask, scale=kwargs.get("scaling"), enable_gqa=True
            ).transpose(1, 2)
    return output, None


def _window(module: Any, kwargs: dict[str, Any]) -> int | None:
    """Some families leave the window to their mask, and do not pass it to the attention function."""
    if "sliding_window" in kwargs:
        return kwargs["sliding_window"]
    layer_types = getattr(getattr(module, "config", None), "layer_types", None)
    return (
        module.config.sliding_window if layer_types and layer_types[module.layer_idx] == "sliding_attention" else None
    )


AttentionInterface.register(PER_REQUEST, attend_per_request)
AttentionMaskInterface.register(PER_REQUEST, sdpa_mask)
