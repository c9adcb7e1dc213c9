"""Ending each row's answer where it reaches the model's position limit."""

from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteria
from transformers.utils import logging

logger = logging.get_logger("transformers.hf_latent")


class StopAtPositionLimit(StoppingCriteria):
    """`used` `[B]` counts each row's positions before its answer, and `width` the ids that precede the answer."""

    def __init__(self, limit: int, used: Tensor, width: int, can_pad: bool) -> None:
        # The last token is never fed, so it needs no position.
        self.last_width = width + limit + 1 - (used if can_pad else used.max().expand_as(used))
        if can_pad:
            # The stock loop pads the rows that have ended only if some criterion has this attribute.
            self.eos_token_id = None

    def shorten(self, positions: list[int]) -> None:
        """Readable latents have taken these further `positions`, one for each beam or sample of each row."""
        added = self.last_width.new_tensor(positions)
        self.last_width = self.last_width.repeat_interleave(len(added) // len(self.last_width)) - added
        if not hasattr(self, "eos_token_id"):
            self.last_width = self.last_width.min().expand_as(added)

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        return input_ids.shape[1] >= self._last_widths(input_ids)

    def _last_widths(self, ids: Tensor) -> Tensor:
        """A beam search asks about more sequences than it was fed, and returns fewer."""
        return self.last_width.to(ids.device)[torch.arange(len(ids)) * len(self.last_width) // len(ids)]

    def room(self, sequences: Tensor, width: int) -> list[int]:
        """How many tokens each of `sequences` could have after its first `width`."""
        return (self._last_widths(sequences) - width).tolist()

    def warn_if_cut(self, sequences: Tensor, end_ids: list[int]) -> None:
        positions = self._last_widths(sequences) - 1
        last = sequences.gather(1, positions.clamp(max=sequences.shape[1] - 1)[:, None])[:, 0]
        if bool(((positions < sequences.shape[1]) & ~torch.isin(last, sequences.new_tensor(end_ids))).any()):
            logger.warning("an answer was cut off at the model's position limit; shorten the prompt to get all of it")
