"""The two ways to spend fewer layers on a generated token: skip them, or run them later and verify."""

from collections import deque
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from .layers import LayerCall, StopPass, following
from .thinking import Stream

# Each further draft is less likely to be kept, and delays the verified tokens before it.
MAX_DRAFTS = 6


class Skip:
    """The plan for one token per row: freeze a row when its gate fires, and skip a layer that every row has left."""

    def __init__(self, model: PreTrainedModel, threshold: float, rows: int) -> None:
        self.model, self.threshold = model, threshold
        self.exits, self.depth = set(model.config.exit_layers), len(model.exit_gates)
        self.depths = [self.depth] * rows
        self.left: Tensor | None = None
        self.all_left = False

    def __call__(self, call: LayerCall, states: Tensor) -> Tensor:
        if self.all_left:
            call.write_cache(states)
        elif self.left is None:
            states = call.run(states)
        else:
            # Computing every row is faster than gathering some of them.
            output = call.run(states)
            states = torch.where(self.left.to(output.device), states.to(output.device), output)
        if call.layer in self.exits and not self.all_left:
            self._consult(call.layer, states)
        return self._mapped(states) if call.layer == self.depth - 1 and self.left is not None else states

    def _consult(self, layer: int, states: Tensor) -> None:
        fires = self.model.exit_gates[layer].fires(states[:, -1], self.threshold).tolist()
        if any(fires):
            self.depths = [
                min(depth, layer + 1) if fire else depth for depth, fire in zip(self.depths, fires, strict=True)
            ]
            self.left = torch.tensor(self.depths, device=states.device)[:, None, None] < self.depth
            self.all_left = max(self.depths) < self.depth

    def _mapped(self, states: Tensor) -> Tensor:
        depths = torch.tensor(self.depths, device=states.device)[:, None, None]
        for depth in set(self.depths) - {self.depth}:
            states = torch.where(depths == depth, self.model.exit_maps[str(depth - 1)](states), states)
        return states


class UnevenCache(DynamicCache):
    """A cache whose deep layers may lag behind. It reports the length of the layer at which the pass starts.

    Every layer keeps its whole past, also under a sliding window, so that any draft can be rolled back.
    """

    first_layer = 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return super().get_seq_length(self.first_layer)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return super().get_mask_sizes(query_length, self.first_layer)


class Verdict(NamedTuple):
    """Full-depth logits `[1, 1, V]`, and the draft that was made in their place, if any, with its depth."""

    logits: Tensor
    draft: int | None
    depth: int


class Verifier:
    """Runs one row ahead on drafts, but hands out only full-depth logits, one position at a time.

    The stock sampling loop chooses each token from those. If it chooses the draft, the next logits are ready.
    """

    def __init__(self, model: PreTrainedModel, stream: Stream, threshold: float, end: int, eos_ids: list[int]) -> None:
        self.model, self.stream, self.threshold, self.end, self.eos_ids = model, stream, threshold, end, eos_ids
        self.exits, self.depth = set(model.config.exit_layers), len(model.exit_gates)
        self.ready: deque[Verdict] = deque()
        self.expected: int | None = None

    def step(self, token: Tensor) -> Verdict:
        if not self.ready or token.item() != self.expected:
            self.roll_back()
            self._run_ahead(token)
        verdict = self.ready.popleft()
        self.expected = verdict.draft
        return verdict

    def roll_back(self) -> None:
        if self.ready:
            self.stream.cache.crop(-len(self.ready))
            self.stream.rewind(len(self.ready))
            self.ready.clear()

    def _run_ahead(self, token: Tensor) -> None:
        waiting: dict[int, Tensor] = {}
        drafts: list[tuple[int | None, int]] = []
        layer, states = 0, self.model.embed(token)
        may_exit = True
        while True:
            if layer in waiting:
                states = torch.cat([waiting.pop(layer), states], dim=1)
            if layer:
                self.stream.rewind(states.shape[1])
            may_exit &= len(drafts) < MAX_DRAFTS and self.stream.length + states.shape[1] < self.end
            layer, states, fired = self._run_layers(layer, min(waiting, default=self.depth), states, may_exit)
            if layer == self.depth:
                break
            if not fired:
                continue
            mapped = self.model.exit_maps[str(layer - 1)](states[:, -1:])
            token = self.model.readout(mapped).argmax(-1).to(token.device)
            if token.item() in self.eos_ids:
                may_exit = False
                continue
            drafts.append((int(token), layer))
            waiting[layer] = torch.cat([waiting[layer], states], dim=1) if layer in waiting else states
            layer, states = 0, self.model.embed(token)
        for logits, (draft, depth) in zip(states.split(1, dim=1), [*drafts, (None, self.depth)], strict=True):
            self.ready.append(Verdict(logits, draft, depth))

    def _run_layers(self, first: int, stop: int, states: Tensor, may_exit: bool) -> tuple[int, Tensor, bool]:
        """Run from `first` until `stop` or a firing gate. Return the next layer, and the states or final logits."""
        reached, fired = self.depth, False

        def plan(call: LayerCall, incoming: Tensor) -> Tensor:
            nonlocal states, reached, fired
            if call.layer < first:
                return incoming
            states = call.run(incoming if call.layer == 0 else states)
            fired = (
                may_exit
                and call.layer in self.exits
                and bool(self.model.exit_gates[call.layer].fires(states[:, -1], self.threshold))
            )
            if fired or call.layer + 1 == stop < self.depth:
                reached = call.layer + 1
                raise StopPass
            return states

        self.stream.cache.first_layer = first
        embeds = states.to(self.model.device)
        with following(plan), suppress(StopPass):
            states = self.model.backbone(
                inputs_embeds=embeds, **self.stream.advance(embeds.shape[1], embeds.device)
            ).logits
        self.stream.cache.first_layer = 0
        return reached, states, fired
