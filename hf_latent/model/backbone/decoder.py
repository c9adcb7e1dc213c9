"""Feeding a batch to a backbone piece by piece: with a KV cache, or by reading the whole sequence again."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..tensor_ops import join
from .caches import fork_cache, with_earlier_rows
from .layer_pass import LayerPass
from .runner import BackboneRunner

MakeLatent = Callable[[Tensor], Tensor]


def latent_forward(
    runner: BackboneRunner,
    next_latent: MakeLatent,
    state: Tensor,
    like: Tensor,
    inputs: dict[str, Any],
    layer_pass: LayerPass | None = None,
) -> tuple[Tensor, Tensor]:
    """From the last state `[B, 1, D]` to the next latent and the state at it. Compiled steps trace this function."""
    latent = next_latent(state).to(like)
    return latent, runner.run(latent, inputs, layer_pass)


class IncrementalDecoder:
    """A batch of sequences that grow in a cache. Only its first piece may be padded on the left."""

    # Whether its steps must avoid host-device syncs.
    is_static = False

    def __init__(self, runner: BackboneRunner, cache: Any) -> None:
        self.runner, self.cache = runner, cache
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
        inputs = {"cache": self.cache, "attention_mask": self.mask, "use_cache": True}
        return {**inputs, "position_ids": positions} if self.runner.takes_positions else inputs

    def rewind(self, length: int) -> None:
        """Give the last `length` positions back. The cache is the caller's to crop."""
        self.length -= length
        self.mask = None if self.mask is None else self.mask[:, : self.length]

    def feed(self, embeds: Tensor, valid: Tensor | None = None, layer_pass: LayerPass | None = None) -> Tensor:
        """Append `embeds` `[B, T, D]`, of which `valid` `[B, T]` are real, and return their final hidden states."""
        self.like = embeds.new_empty(0)
        return self.runner.run(embeds, self.advance(embeds.shape[1], embeds.device, valid), layer_pass)

    def feed_latent(
        self, next_latent: MakeLatent, state: Tensor, layer_pass: LayerPass | None = None
    ) -> tuple[Tensor, Tensor]:
        """Make a latent `[B, 1, D]` from `state` and feed it. Return it, and the state at it."""
        inputs = self.advance(1, self.like.device)
        return latent_forward(self.runner, next_latent, state, self.like, inputs, layer_pass)

    def feed_token(self, ids: Tensor, layer_pass: LayerPass | None = None) -> Tensor:
        """The logits `[B, 1, V]` after `ids` `[B, 1]`."""
        return self.runner.run(ids, self.advance(1, ids.device), layer_pass, logits=True)

    def fork(self) -> "IncrementalDecoder":
        fork = copy.copy(self)
        fork.cache = fork_cache(self.cache)
        return fork

    def restore_rows(self, earlier: "IncrementalDecoder", rows: Tensor) -> None:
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
            vars(layer).update(with_earlier_rows(vars(layer), vars(old), rows))

    def drop_last(self, counts: list[int]) -> None:
        """Take each row's last `counts` positions out of the KV cache. It gains padding on the left."""
        if least := min(counts):
            self.cache.crop(-least)
            self.rewind(least)
        shifts = {row: count - least for row, count in enumerate(counts) if count > least}
        if not shifts:
            return
        padding = self.padding + torch.tensor(counts, device=self.like.device)[:, None] - least
        common_padding = int(padding.min())
        for layer in self.cache.layers:
            for past in (layer.keys, layer.values):
                for row, shift in shifts.items():
                    past[row, :, shift:] = past[row, :, :-shift].clone()
            layer.keys, layer.values = layer.keys[:, :, common_padding:], layer.values[:, :, common_padding:]
        self.length, self.padding = self.length - common_padding, padding - common_padding
        self.mask = (torch.arange(self.length, device=padding.device) >= self.padding).long()

    def keep_rows(self, indices: Tensor) -> None:
        """Go on with only these rows, which may repeat."""
        self.cache.reorder_cache(indices)
        if isinstance(self.padding, Tensor) and self.mask is not None:
            self.mask, self.padding = self.mask[indices], self.padding[indices]


class UncachedDecoder(IncrementalDecoder):
    """Each piece runs with everything before it. That is slow, and right for every backbone."""

    def __init__(self, runner: BackboneRunner) -> None:
        super().__init__(runner, None)
        self.fed: dict[str, Tensor] = {}

    def feed(self, embeds: Tensor, valid: Tensor | None = None, layer_pass: LayerPass | None = None) -> Tensor:
        self.like = embeds.new_empty(0)
        inputs = self.advance(embeds.shape[1], embeds.device, valid)
        inputs["use_cache"] = False
        self.fed = self.fed | {"embeds": join(embeds, self.fed.get("embeds", embeds[:, :0]), embeds)}
        if self.runner.takes_positions:
            positions = inputs["position_ids"].expand(len(embeds), -1)
            all_positions = torch.cat([self.fed.get("positions", positions[:, :0]), positions], dim=1)
            inputs["position_ids"] = self.fed["positions"] = all_positions
        # A copy, since CTRL scales its input in place.
        hidden = self.runner.run(self.fed["embeds"].clone(), inputs, layer_pass)
        if layer_pass is not None:
            layer_pass.keep_positions(slice(-embeds.shape[1], None))
        return hidden[:, -embeds.shape[1] :]

    def feed_latent(
        self, next_latent: MakeLatent, state: Tensor, layer_pass: LayerPass | None = None
    ) -> tuple[Tensor, Tensor]:
        return (latent := next_latent(state).to(self.like)), self.feed(latent, layer_pass=layer_pass)

    def fork(self) -> IncrementalDecoder:
        return copy.copy(self)

    def _restore_past(self, earlier: Any, rows: Tensor) -> None:
        self.fed = with_earlier_rows(self.fed, earlier.fed, rows)
