"""Cutting chains into chunks of tokens, one for each latent, and a batch of them. Every token is in one chunk.

    answer    prompt opener | START z1 ... zn END | cue answer

`answer_ids` holds the layout's slots. What belongs to a latent is flat, over the M latents of the whole batch.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ....data.encoding import Steps
from ....model.latents.layout import LATENT, ReplyLayout
from ...step.sequences import Collator, Rows, mask_of, pad, row_seeds
from ...step.terms import PMPS_WINDOW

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


class LatentBatches:
    """Unless it `halts`, the model always takes all of its latents, so a short row repeats its last chunk."""

    def __init__(self, layout: ReplyLayout, tokens_per_latent: int, halts: bool) -> None:
        self.opening, self.closing = [*layout.opener, *layout.before_latents], layout.after_latents
        self.size, self.halts = tokens_per_latent, halts

    def __call__(self, rows: Rows, collator: Collator) -> dict[str, Tensor]:
        most, eos = collator.num_latent_steps, collator.eos_id
        # A row without steps has one latent, which encodes the EOS.
        chains = [chunk_chain(row["step_ids"], self.size, most) or [[eos]] for row in rows]
        chains = chains if self.halts else [chunks + chunks[-1:] * (most - len(chunks)) for chunks in chains]
        contexts = [
            [*row["prompt_ids"], *self.opening, *[LATENT] * len(chunks), *self.closing]
            for row, chunks in zip(rows, chains, strict=True)
        ]
        batch = collator.sequences("answer", contexts, [[*row["answer_ids"], eos] for row in rows])
        counts = torch.tensor([len(chunks) for chunks in chains])
        latent_mask = torch.arange(int(counts.max())) < counts[:, None]
        owners, indices = latent_mask.nonzero(as_tuple=True)
        step_counts = torch.tensor([len(row["step_ids"]) for row in rows])
        fits = torch.tensor([count_chunks(row["step_ids"], self.size) <= most for row in rows])
        backwards = [chunk[::-1] for chunks in chains for chunk in chunks]
        batch |= _pmps_windows(rows, chains)
        return batch | {
            "step_counts": step_counts,
            "latent_mask": latent_mask,
            "latent_positions": (batch["answer_ids"].flatten() == LATENT).nonzero()[:, 0],
            "latent_indices": indices,
            "latent_seeds": row_seeds(rows)[owners],
            "chunk_ids": pad(backwards, eos),
            "chunk_mask": mask_of(backwards).bool(),
            "is_from_chain": step_counts[owners] > 0,
            "is_last": indices == counts[owners] - 1,
            "row_fits": fits[owners],
        }


def _pmps_windows(rows: Rows, chains: list[Steps]) -> dict[str, Tensor]:
    """For each window, its latents' indices among the batch's M, its tokens, and their latents. -1 pads."""
    latents, tokens, owners, first = [], [], [], 0
    for row, chunks in zip(rows, chains, strict=True):
        for start in range(0, len(chunks), PMPS_WINDOW):
            window = chunks[start : start + PMPS_WINDOW]
            latents.append(list(range(first + start, first + start + len(window))))
            written = window if row["step_ids"] else []
            tokens.append([token for chunk in written for token in chunk])
            owners.append([index for index, chunk in enumerate(written) for _ in chunk])
        first += len(chunks)
    return {"pmps_latents": pad(latents, -1), "pmps_tokens": pad(tokens, -1), "pmps_owners": pad(owners, -1)}
