"""Small tensor operations that several parts share. None of them needs a host-device sync."""

import torch
from torch import Tensor, nn

PRIME = 2_147_483_647
# Gradients treat less likely tokens as this likely, or as impossible. The probabilities of a sure model are otherwise
# subnormal numbers, with which an Intel CPU multiplies some forty times more slowly.
LEAST_LOGPROB = -50.0


def join(like: Tensor, *pieces: Tensor) -> Tensor:
    """Concatenate pieces `[D]`, `[T, D]` or `[B, T, D]` in time, with the batch, dtype and device of `like`.

    Beside tokens with per-layer embeddings, narrower pieces are padded with zeros.
    """
    width = max(piece.shape[-1] for piece in pieces)
    filled = (x if x.shape[-1] == width else nn.functional.pad(x, (0, width - x.shape[-1])) for x in pieces)
    return torch.cat([torch.atleast_2d(piece).to(like).expand(len(like), -1, -1) for piece in filled], dim=1)


def log_softmax(logits: Tensor) -> Tensor:
    """In float32, over the last axis, for a backward pass: its gradient has no subnormal numbers."""
    shifted = logits.float() - logits.detach().amax(-1, keepdim=True)
    return shifted - shifted.clamp(min=LEAST_LOGPROB).logsumexp(-1, keepdim=True)


def first_true(flags: Tensor, count: int) -> Tensor:
    """The flat indices of the first `count` true `flags`, in order."""
    return flags.flatten().argsort(descending=True, stable=True)[:count]


def pick(values: Tensor, indices: Tensor) -> Tensor:
    """`values` `[B, T, ...]` at flat `indices` into `[B, T]`."""
    return values.flatten(0, 1).index_select(0, indices.to(values.device))


def scrambled(seeds: Tensor, positions: Tensor, step: int) -> Tensor:
    """Whole numbers below `PRIME`, from each row's seed `[B, 1]` and the `positions` within the row.

    They depend on the row and the update alone, so they are the same in any batch, on any rank, after a resume.
    """
    mixed = ((seeds + step * 7919) % PRIME * 48_271 + positions * 506_952_113) % PRIME
    return mixed * mixed % PRIME
