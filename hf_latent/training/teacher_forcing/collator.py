"""Encoded rows to a batch for teacher forcing. Each row is one whole sequence, padded on the right.

    answer    prompt opener | START z1 ... zn END | cue answer
    teacher   prompt opener | written chain       | cue answer

`answer_ids` holds the layout's slots. An update runs one of the two. Causal attention already hides padding on
the right, so neither needs a mask. What belongs to a latent is flat, over the M latents of the whole batch.
"""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data.chunks import Steps, chunk_chain, count_chunks
from ...model.latents.layout import LATENT
from ..step.collator import IGNORED, Collator, mask_of, pad


@dataclass(kw_only=True)
class TeacherForcedCollator(Collator):
    """Without `halts`, the model always takes all of its latents, so a short row repeats its last chunk."""

    chunk_size: int
    halts: bool

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, Tensor]:
        batch = self._with_latents(rows) | self._with_chain(rows)
        for addition in self.additions:
            batch |= addition(rows, self)
        return batch

    def chunks(self, row: dict[str, Any]) -> Steps:
        """The tokens of each of the row's latents. A row without steps has one latent, which encodes the EOS."""
        chunks = chunk_chain(row["step_ids"], self.chunk_size, self.num_latent_steps) or [[self.eos_id]]
        return chunks if self.halts else chunks + chunks[-1:] * (self.num_latent_steps - len(chunks))

    def _with_latents(self, rows: list[dict[str, Any]]) -> dict[str, Tensor]:
        chains = [self.chunks(row) for row in rows]
        contexts = [
            row["prompt_ids"] + self.encoder.layout.slots(len(chunks)) for row, chunks in zip(rows, chains, strict=True)
        ]
        batch = self._sequences("answer", contexts, [[*row["answer_ids"], self.eos_id] for row in rows])
        counts = torch.tensor([len(chunks) for chunks in chains])
        latent_mask = torch.arange(int(counts.max())) < counts[:, None]
        owners, indices = latent_mask.nonzero(as_tuple=True)
        step_counts = torch.tensor([len(row["step_ids"]) for row in rows])
        fits = torch.tensor([count_chunks(row["step_ids"], self.chunk_size) <= self.num_latent_steps for row in rows])
        seeds = torch.tensor([zlib.crc32(np.array(row["prompt_ids"], dtype="<i8").tobytes()) for row in rows])
        backwards = [chunk[::-1] for chunks in chains for chunk in chunks]
        return batch | {
            "step_counts": step_counts,
            "latent_mask": latent_mask,
            "latent_positions": (batch["answer_ids"].flatten() == LATENT).nonzero()[:, 0],
            "latent_indices": indices,
            "latent_seeds": seeds[owners],
            "chunk_ids": pad(backwards, self.eos_id),
            "chunk_mask": mask_of(backwards).bool(),
            "is_from_chain": step_counts[owners] > 0,
            "is_last": indices == counts[owners] - 1,
            "row_fits": fits[owners],
        }

    def _with_chain(self, rows: list[dict[str, Any]]) -> dict[str, Tensor]:
        def written(row: dict[str, Any]) -> list[int]:
            return [*self.encoder.written_ids(row["step_ids"]), *row["answer_ids"], self.eos_id]

        targets = [written(row) if self.is_written(row) else [] for row in rows]
        return self._sequences("teacher", [row["prompt_ids"] for row in rows], targets)

    def _sequences(self, name: str, contexts: list[list[int]], targets: list[list[int]]) -> dict[str, Tensor]:
        """Ids, mask and labels `[B, T]`. A label is the token that its position should predict."""
        pairs = list(zip(contexts, targets, strict=True))
        ids = [context + target[:-1] for context, target in pairs]
        labels = [[IGNORED] * (len(context) - 1) + (target or [IGNORED]) for context, target in pairs]
        return {
            f"{name}_ids": pad(ids, self.eos_id),
            f"{name}_mask": mask_of(ids),
            f"{name}_labels": pad(labels, IGNORED),
        }
