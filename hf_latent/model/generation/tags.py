"""A thinking model's tags are fed and not chosen. They are still returned and streamed, so that parsers see them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def append_tags(ids: Tensor, tag_ids: list[int], kwargs: dict[str, Any]) -> Tensor:
    """Append tags to the prompts `[B, P]`, and to the mask in `kwargs`."""
    if kwargs.get("attention_mask") is not None:
        kwargs["attention_mask"] = nn.functional.pad(kwargs["attention_mask"], (0, len(tag_ids)), value=1)
    return torch.cat([ids, ids.new_tensor(tag_ids).expand(len(ids), -1)], dim=1)


def insert_in_rows(values: Tensor, index: int, inserted: list[int], rows: Tensor, fill: int) -> Tensor:
    """`values` `[B, T]` with `inserted` at `index` in `rows` `[B]`. The other rows get `fill` on their right."""
    if not inserted or not rows.any():
        return values
    middle = values.new_tensor(inserted).expand(len(values), -1)
    longer = torch.cat([values[:, :index], middle, values[:, index:]], dim=1)
    return torch.where(
        rows[:, None].to(values.device), longer, nn.functional.pad(values, (0, len(inserted)), value=fill)
    )


class TagStreamer:
    """Streams as new tokens the tags that end the prompt, and then any `late_tags()` that the first step decides on."""

    def __init__(self, streamer: Any, prompt_length: int, late_tags: Callable[[], list[int]]) -> None:
        self.streamer, self.prompt_length, self.end = streamer, prompt_length, streamer.end
        self.late_tags: Callable[[], list[int]] = late_tags

    def put(self, value: Tensor) -> None:
        if value.ndim == 2:
            pieces = [value[:, : self.prompt_length], *value[:, self.prompt_length :].unbind(1)]
        else:
            pieces, self.late_tags = [*(torch.full_like(value, tag) for tag in self.late_tags()), value], list
        for piece in pieces:
            self.streamer.put(piece)
