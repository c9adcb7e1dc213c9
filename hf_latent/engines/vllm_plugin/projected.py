"""The replies of teacher-forced and unrolled latents, each of which is a projection of the state before it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...model.latents.layout import LATENT
from ..exported import ExportedLatents
from .reports import logprobs_of, write_reports
from .script import Script
from .thinking import RequestsThinking

# The position of START in a request that has no latents.
NEVER = 1 << 40


class ProjectedReplies:
    """Each tensor has a row for each request slot.

    Attributes:
        start_positions: Where START is.
        prompt_ends, first_new: The first position after the prompt, and the first that has not been sampled yet.
        latents: `[slots, N + 1, D]`. The last of each row takes the writes that must have no effect.
        kept: What a preempted request must get back.
    """

    def __init__(
        self,
        script: Script,
        modules: ExportedLatents,
        embed: Callable[[Tensor], Tensor],
        slots: int,
        max_positions: int,
        dtype: torch.dtype,
    ) -> None:
        assert modules.thinker is not None and modules.halt_head is not None
        self.script, self.projector, self.halt_head, self.embed = script, modules.thinker, modules.halt_head, embed
        self.most = script.options.num_latent_steps
        thinking = self.thinking = RequestsThinking(script.options, script.config.reply_layout(), slots)
        self.latents = torch.zeros(slots, self.most + 1, len(self.projector.start), dtype=dtype)
        self.start_positions, self.prompt_ends, self.first_new = torch.full((3, slots), NEVER)
        self.kept = [self.latents, thinking.counts]

    def admit(
        self, slot: int, prompt: list[int], known_positions: int, params: Any, writes_chain: bool = False
    ) -> None:
        """`fill_`, since assigning a number to an element waits for the device."""
        layout = self.script.layout_in_worker(prompt)
        self.start_positions[slot].fill_(len(prompt) + len(layout.opener) if layout.has_latents else NEVER)
        self.prompt_ends[slot].fill_(len(prompt) if layout.has_latents else NEVER)
        self.first_new[slot].fill_(known_positions)
        self.thinking.fell_back[slot].fill_(writes_chain)
        for tensor, value in zip(self.kept, (0, self.most), strict=True):
            tensor[slot].fill_(value)

    def inputs(self, batch: Any) -> Tensor:
        """The vectors `[T, D]` of a step's tokens."""
        count, requests = batch.num_tokens, batch.num_reqs
        ids, ends = batch.input_ids[:count].long(), batch.query_start_loc[1 : requests + 1].contiguous()
        rows = torch.searchsorted(ends, torch.arange(count, device=ids.device), right=True).clamp(max=requests - 1)
        slots = batch.idx_mapping[rows].long()
        offsets = batch.positions[:count] - self.start_positions[slots]
        meant = torch.where(ids == self.script.placeholder, self.thinking.slots_at(slots, offsets), ids)
        embeds = self.embed(meant.clamp(min=0))
        embeds = torch.where(meant[:, None] < 0, self.projector.slot_vectors(meant).to(embeds), embeds)
        return torch.where(meant[:, None] == LATENT, self.latents[slots, (offsets - 1).clamp(0, self.most)], embeds)

    def advance(self, batch: Any, states: Tensor, distances: Tensor, logprobs: Tensor, sampled: Tensor) -> Tensor:
        """Take a latent step where one is due, and return each request's `Report`. `sampled` `[R]` may be overruled."""
        slots, positions = batch.idx_mapping[: len(states)].long(), batch.positions[batch.logits_indices]
        offsets, is_new = positions - self.start_positions[slots], positions + 1 >= self.first_new[slots]
        readiness = self.halt_head(states).sigmoid()
        at_latent, goes_on, is_hidden = self.thinking.advance(slots, offsets, is_new, readiness)
        self.latents[slots, offsets.where(goes_on, self.most)] = self.projector(states).to(self.latents)
        tokens = sampled.masked_fill(is_hidden & (positions + 1 >= self.prompt_ends[slots]), self.script.placeholder)
        return write_reports(tokens, [logprobs_of(logprobs, sampled), distances, readiness.where(at_latent, -1)])
