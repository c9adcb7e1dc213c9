"""FlashAttention in plain torch, under Transformers' own wrapper, which unpads and repads as it does on a GPU."""

import torch
from transformers import modeling_flash_attention_utils as wrapper


class StandIn:
    """Like the real kernel it takes no mask, and lines the last query up with the last key."""

    def __init__(self, monkeypatch):
        self.calls, self.takes_fp32 = 0, True
        functions = self.batched, self.packed, None, wrapper._pad_input, wrapper._unpad_input
        monkeypatch.setattr(wrapper, "_lazy_imports", lambda *args, **kwargs: functions)
        monkeypatch.setattr(wrapper, "_loaded_implementation", None)

    def batched(self, q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
        self.calls += 1
        if q.dtype == torch.float32 and not self.takes_fp32:
            raise RuntimeError("FlashAttention takes only fp16 and bf16")
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
        allowed, diagonal = torch.ones(scores.shape[2:], dtype=torch.bool), k.shape[1] - q.shape[1]
        allowed = allowed.tril(diagonal) if causal else allowed
        allowed = allowed.triu(diagonal - window_size[0]) if window_size[0] >= 0 else allowed
        return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(~allowed, -1e4).softmax(-1).to(v), v)

    def packed(
        self, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1),
    ):  # fmt: skip
        rows = q.split(cu_seqlens_q.diff().tolist()), *(x.split(cu_seqlens_k.diff().tolist()) for x in (k, v))
        options = dropout_p, softmax_scale, causal, window_size
        return torch.cat([self.batched(*(x[None] for x in row), *options)[0] for row in zip(*rows, strict=True)])
