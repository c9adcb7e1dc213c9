"""Cutting a written chain into chunks of tokens, one for each teacher-forced latent. Every token is in one chunk."""

from collections.abc import Sequence

import numpy as np

# The token ids of each step of one row.
Steps = list[list[int]]
# One latent can hold a step of up to this many tokens. Data with longer steps is cut finer, as they say more each.
SHORT_STEP_TOKENS, LONG_STEP_CHUNK = 16, 8


def count_chunks(steps: Steps, tokens_per_latent: int) -> int:
    return sum(-(-len(step) // tokens_per_latent) for step in steps)


def chunk_chain(steps: Steps, tokens_per_latent: int, max_latents: int) -> Steps:
    """A chunk for each step, or several for a long one. If that makes over `max_latents`, neighbours are merged."""
    chunks = [step[at : at + tokens_per_latent] for step in steps for at in range(0, len(step), tokens_per_latent)]
    if len(chunks) <= max_latents:
        return chunks
    merged: Steps = [[] for _ in range(max_latents)]
    for index, chunk in enumerate(chunks):
        merged[index * max_latents // len(chunks)] += chunk
    return merged


def choose_tokens_per_latent(chains: Sequence[Steps], max_latents: int | None = None) -> int:
    """One latent a step if 95% of the steps are short. Given `max_latents`, chunks grow until the chains fit."""
    lengths = [len(step) for steps in chains for step in steps]
    if not lengths:
        return SHORT_STEP_TOKENS
    size = SHORT_STEP_TOKENS if np.percentile(lengths, 95, method="higher") <= SHORT_STEP_TOKENS else LONG_STEP_CHUNK
    # A chain with more steps than latents fits at no size.
    can_fit = [steps for steps in chains if max_latents is not None and len(steps) <= max_latents]
    while any(count_chunks(steps, size) > (max_latents or 0) for steps in can_fit):
        size += max(1, size // 4)
    return size
