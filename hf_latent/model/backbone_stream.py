"""Feeding a backbone piece by piece: with a cache, or by reading the whole sequence again."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from .backbone import decoder_of, embedding_arguments
from .backbone_layers import Plan, Recorder, use_layer_plan


def fork_cache(cache: Cache) -> Cache:
    """A cache that goes on from this one without changing it. Keys and values are shared, not copied."""
    fork = copy.copy(cache)
    fork.layers = [fork_layer(layer) for layer in cache.layers]
    return fork


def fork_layer(layer: Any) -> Any:
    fork = copy.copy(layer)
    for name, value in vars(layer).items():
        # Recurrent layers overwrite their counters, and the states in their dicts, in place.
        if isinstance(value, dict):
            setattr(fork, name, {key: _own(item) for key, item in value.items()})
        elif name not in ("keys", "values"):
            setattr(fork, name, _own(value))
    return fork


def _own(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _with_rows(current: Any, earlier: Any, rows: Tensor) -> Any:
    """A cached value, with `rows` `[B]` from an earlier one. Where that is shorter, it is padded on the left."""
    if isinstance(current, dict):
        return current | {key: _with_rows(current[key], earlier[key], rows) for key in current.keys() & earlier.keys()}
    if not isinstance(current, Tensor) or current.ndim < 2:
        return current
    gaps = [side for now, then in zip(current.shape, earlier.shape, strict=True) for side in (0, now - then)]
    chosen = rows.to(current.device).view(-1, *[1] * (current.ndim - 1))
    return torch.where(chosen, nn.functional.pad(earlier, gaps[::-1]), current)


class Stream:
    """A batch of sequences that grow in a cache. Only its first piece may be padded on the left."""

    # Whether its steps must not wait for a value from the device.
    is_static = False

    def __init__(self, backbone: PreTrainedModel, cache: Any) -> None:
        self.backbone, self.cache = backbone, cache
        self.decoder = decoder_of(backbone)
        self.takes_positions = "position_ids" in inspect.signature(backbone.forward).parameters
        self.length = 0
        self.mask: Tensor | None = None
        self.padding: Tensor | int = 0
        # A row that has ended is still fed padding while its batch goes on, and then stays at the last position.
        self.position_limit: int | None = None
        # An empty tensor with the dtype and device of the embeddings, once some have been fed.
        self.like = torch.empty(0)

    def advance(self, length: int, device: torch.device, valid: Tensor | None = None) -> dict[str, Any]:
        """Claim the next `length` positions, and return the backbone's arguments for them."""
        if valid is None:
            positions = torch.arange(self.length, self.length + length, device=device)[None] - self.padding
        else:
            # Padding repeats a real position, so that it cannot pass the position limit.
            positions = (valid.cumsum(1) - 1 + self.length - self.padding).clamp(min=0)
        if self.position_limit is not None and self.length + length > self.position_limit:
            positions = positions.clamp(max=self.position_limit - 1)
        if self.length == 0 and valid is not None:
            self.mask, self.padding = valid, length - valid.sum(1, keepdim=True)
        elif self.mask is not None:
            # Causality already hides padding on the right.
            self.mask = nn.functional.pad(self.mask, (0, length), value=1)
        self.length += length
        inputs = {"cache": self.cache, "attention_mask": self.mask, "use_cache": True, "return_dict": True}
        return {**inputs, "position_ids": positions} if self.takes_positions else inputs

    def rewind(self, length: int) -> None:
        """Give the last `length` positions back. The cache is the caller's to crop."""
        self.length -= length
        self.mask = None if self.mask is None else self.mask[:, : self.length]

    def feed(self, embeds: Tensor, valid: Tensor | None = None, plan: Plan | None = None) -> Tensor:
        """Append `embeds` `[B, T, D]`, of which `valid` `[B, T]` are real, and return their final hidden states."""
        self.like = embeds.new_empty(0)
        with use_layer_plan(plan):
            inputs = self.advance(embeds.shape[1], embeds.device, valid)
            return self.decoder(**embedding_arguments(self.backbone, embeds), **inputs).last_hidden_state

    def feed_latent(self, thinker: nn.Module, state: Tensor, plan: Plan | None = None) -> tuple[Tensor, Tensor]:
        """Make a latent `[B, 1, D]` from `state` and feed it. Return it, and the state at it."""
        latent = thinker(state).to(self.like)
        return latent, self.feed(latent, plan=plan)

    def feed_token(self, ids: Tensor) -> Tensor:
        """The logits `[B, 1, V]` after `ids` `[B, 1]`."""
        return self.backbone(input_ids=ids, **self.advance(1, ids.device)).logits

    def fork(self) -> "Stream":
        fork = copy.copy(self)
        fork.cache = fork_cache(self.cache)
        return fork

    def restore_rows(self, earlier: "Stream", rows: Tensor) -> None:
        """Put `rows` `[B]` back to where they were in an `earlier` fork.

        They gain padding on the left, since a gap in the middle would break a sliding window.
        """
        rows = rows.to(self.like.device)
        self._restore_past(earlier, rows)
        padding = earlier.padding + self.length - earlier.length
        self.padding = torch.where(rows[:, None], padding, self.padding)
        self.mask = (torch.arange(self.length, device=rows.device) >= self.padding).long()

    def _restore_past(self, earlier: Any, rows: Tensor) -> None:
        for layer, old in zip(self.cache.layers, earlier.cache.layers, strict=True):
            vars(layer).update(_with_rows(vars(layer), vars(old), rows))

    def drop_last(self, counts: list[int]) -> None:
        """Take each row's last `counts` positions out of plain keys and values. It gains padding on the left."""
        if least := min(counts):
            self.cache.crop(-least)
            self.rewind(least)
        shifts = {row: count - least for row, count in enumerate(counts) if count > least}
        if not shifts:
            return
        padding = self.padding + torch.tensor(counts, device=self.like.device)[:, None] - least
        spare = int(padding.min())
        for layer in self.cache.layers:
            for past in (layer.keys, layer.values):
                for row, shift in shifts.items():
                    past[row, :, shift:] = past[row, :, :-shift].clone()
            layer.keys, layer.values = layer.keys[:, :, spare:], layer.values[:, :, spare:]
        self.length, self.padding = self.length - spare, padding - spare
        self.mask = (torch.arange(self.length, device=padding.device) >= self.padding).long()

    def keep_rows(self, indices: Tensor) -> None:
        """Go on with only these rows, which may repeat."""
        self.cache.reorder_cache(indices)
        if isinstance(self.padding, Tensor) and self.mask is not None:
            self.mask, self.padding = self.mask[indices], self.padding[indices]


class UncachedStream(Stream):
    """The plain pass: each piece runs with everything before it. It is slow, and right for every backbone."""

    def __init__(self, backbone: PreTrainedModel) -> None:
        super().__init__(backbone, None)
        self.fed: dict[str, Tensor] = {}

    def feed(self, embeds: Tensor, valid: Tensor | None = None, plan: Plan | None = None) -> Tensor:
        self.like = embeds.new_empty(0)
        inputs = self.advance(embeds.shape[1], embeds.device, valid)
        inputs["use_cache"] = False
        self.fed = self.fed | {"embeds": join(embeds, self.fed.get("embeds", embeds[:, :0]), embeds)}
        if self.takes_positions:
            positions = inputs["position_ids"].expand(len(embeds), -1)
            everywhere = torch.cat([self.fed.get("positions", positions[:, :0]), positions], dim=1)
            inputs["position_ids"] = self.fed["positions"] = everywhere
        # A copy, since CTRL scales its input in place.
        inputs |= embedding_arguments(self.backbone, self.fed["embeds"].clone())
        with use_layer_plan(plan):
            hidden = self.decoder(**inputs).last_hidden_state
        if isinstance(plan, Recorder):
            plan.keep_last(embeds.shape[1])
        return hidden[:, -embeds.shape[1] :]

    def fork(self) -> Stream:
        return copy.copy(self)

    def _restore_past(self, earlier: Any, rows: Tensor) -> None:
        self.fed = _with_rows(self.fed, earlier.fed, rows)


def join(like: Tensor, *pieces: Tensor) -> Tensor:
    """Concatenate pieces `[D]`, `[T, D]` or `[B, T, D]` in time, with the batch, dtype and device of `like`.

    Beside tokens with per-layer embeddings, narrower pieces are filled up with zeros.
    """
    width = max(piece.shape[-1] for piece in pieces)
    filled = (x if x.shape[-1] == width else nn.functional.pad(x, (0, width - x.shape[-1])) for x in pieces)
    return torch.cat([torch.atleast_2d(piece).to(like).expand(len(like), -1, -1) for piece in filled], dim=1)
