"""A thinking model's tags are fed and not chosen. They are still returned and streamed, so that parsers see them."""

from typing import Any

import torch
from torch import Tensor, nn


def append_tags(ids: Tensor, tag_ids: list[int], kwargs: dict[str, Any]) -> Tensor:
    """Append tags to the prompts `[B, P]`, and to the mask in `kwargs`."""
    if kwargs.get("attention_mask") is not None:
        kwargs["attention_mask"] = nn.functional.pad(kwargs["attention_mask"], (0, len(tag_ids)), value=1)
    return torch.cat([ids, ids.new_tensor(tag_ids).expand(len(ids), -1)], dim=1)


class TagStreamer:
    """Streams as new tokens all that follows the first `prompt_length` of a prompt."""

    def __init__(self, streamer: Any, prompt_length: int) -> None:
        self.streamer, self.prompt_length, self.end = streamer, prompt_length, streamer.end

    def put(self, value: Tensor) -> None:
        pieces = [value]
        if self.prompt_length:
            pieces, self.prompt_length = [value[:, : self.prompt_length], *value[:, self.prompt_length :].unbind(1)], 0
        for piece in pieces:
            self.streamer.put(piece)
