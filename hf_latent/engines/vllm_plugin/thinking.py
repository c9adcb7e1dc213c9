"""`Thinking` for requests that are each at another step, and whose steps may run again. It needs no vLLM."""

import torch
from torch import Tensor

from ...model.latents.layout import ReplyLayout
from ...model.latents.options import ReasoningOptions


class RequestsThinking:
    """A row for each request. A position is an offset: 0 at START, i at latent i, and negative before START.

    Attributes:
        counts: How many latents the request takes: N, until it halts.
        fell_back: Whether "auto" has turned to the chain, so that only the opener is fed.
    """

    def __init__(self, options: ReasoningOptions, layout: ReplyLayout, requests: int) -> None:
        self.options, self.layout, self.with_one_latent = options, layout, torch.tensor(layout.slots(1))
        self.counts = torch.full((requests,), options.num_latent_steps)
        self.fell_back = torch.zeros(requests, dtype=torch.bool)

    def slots_at(self, rows: Tensor, offsets: Tensor) -> Tensor:
        """The slots `[T]` that the placeholders of `rows` `[T]` stand for at `offsets` `[T]`."""
        counts = self.counts[rows]
        among_slots = torch.where(offsets > counts, offsets - counts + 1, offsets.clamp(max=1)) + len(
            self.layout.opener
        )
        return self.with_one_latent[among_slots.clamp(0, len(self.with_one_latent) - 1)]

    def advance(self, rows: Tensor, offsets: Tensor, is_new: Tensor, readiness: Tensor) -> tuple[Tensor, ...]:
        """Take the `readiness` of `rows` at `offsets`, all `[R]`. A step that runs again changes nothing.

        Returns whether each is at a new latent, whether another follows, and whether any placeholder does.
        """
        counts, fell_back = self.counts[rows], self.fell_back[rows]
        thinks = is_new & ~fell_back & (offsets >= 0) & (offsets <= counts)
        at_latent = thinks & (offsets > 0)
        self.counts[rows] = counts = torch.where(at_latent & self.options.halts(readiness), offsets, counts)
        last_hidden = torch.where(fell_back, -1, counts + len(self.layout.after_latents))
        return at_latent, thinks & (offsets < counts), offsets < last_hidden
