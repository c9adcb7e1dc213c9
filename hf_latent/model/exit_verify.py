"""`early_exit="verified"`: an exit's choice is a draft, whose remaining layers run later with the next tokens'."""

from collections import deque
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from .backbone_layers import LayerCall, StopPass, use_layer_plan
from .backbone_linears import few_rows_shortcut, use_linear_shortcut
from .backbone_stream import Stream
from .exit_head import ExitHead

# Each further draft delays the verified tokens before it.
MAX_DRAFTS = 6
# What a draft costs besides its layers, as a share of a full pass: its head, and a wider pass to verify it.
DRAFT_COST = 0.125


class UnevenCache(DynamicCache):
    """A cache whose deep layers may lag behind. It reports the length of the layer at which the pass starts.

    Every layer keeps its whole past, also under a sliding window, so that any draft can be rolled back.
    """

    first_layer = 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return super().get_seq_length(self.first_layer)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return super().get_mask_sizes(query_length, self.first_layer)


class VerifiedToken(NamedTuple):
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
        self.head, self.shortcut = ExitHead(model), few_rows_shortcut(model.backbone)
        self.ready: deque[VerifiedToken] = deque()
        self.expected: int | None = None

    def step(self, token: Tensor) -> VerifiedToken:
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
        # The chance that every draft so far is kept; 0 once no more may be made.
        chance = 1.0
        while True:
            if layer in waiting:
                states = torch.cat([waiting.pop(layer), states], dim=1)
            if layer:
                self.stream.rewind(states.shape[1])
            chance *= len(drafts) < MAX_DRAFTS and self.stream.length + states.shape[1] < self.end
            layer, states, confidence = self._run_layers(layer, min(waiting, default=self.depth), states, chance)
            if layer == self.depth:
                break
            if confidence is None:
                continue
            mapped = self.model.exit_maps[str(layer - 1)](states[:, -1:])
            token = self.head.best(self.head(mapped)).to(token.device)
            if token.item() in self.eos_ids:
                chance = 0.0
                continue
            chance *= confidence
            drafts.append((int(token), layer))
            waiting[layer] = torch.cat([waiting[layer], states], dim=1) if layer in waiting else states
            layer, states = 0, self.model.embed(token)
        for logits, (draft, depth) in zip(states.split(1, dim=1), [*drafts, (None, self.depth)], strict=True):
            self.ready.append(VerifiedToken(logits, draft, depth))

    def _consult(self, layer: int, states: Tensor, chance: float) -> float | None:
        """The gate's confidence, if it fires and a draft is likely to pay.

        A draft that is kept saves a full pass. Kept or not, it costs the next token's layers up to this one.
        """
        cost = (layer + 1) / self.depth + DRAFT_COST
        if layer not in self.exits or chance <= cost:
            return None
        confidence = float(self.model.exit_gates[layer].layer_confidence(states[:, -1]))
        return confidence if confidence > self.threshold and chance * confidence > cost else None

    def _run_layers(self, first: int, stop: int, states: Tensor, chance: float) -> tuple[int, Tensor, float | None]:
        """Run from `first` until `stop` or a draft. Return the next layer, the states or logits, and the confidence."""
        reached, confidence = self.depth, None

        def plan(call: LayerCall, incoming: Tensor) -> Tensor:
            nonlocal states, reached, confidence
            if call.layer < first:
                return incoming
            states = call.run(incoming if call.layer == 0 else states)
            confidence = self._consult(call.layer, states, chance)
            if confidence is not None or call.layer + 1 == stop < self.depth:
                reached = call.layer + 1
                raise StopPass
            return states

        self.stream.cache.first_layer = first
        embeds = states.to(self.model.device)
        with (
            use_layer_plan(plan),
            use_linear_shortcut(self.shortcut if embeds.shape[1] > 1 else None),
            suppress(StopPass),
        ):
            states = self.model.backbone(
                inputs_embeds=embeds, **self.stream.advance(embeds.shape[1], embeds.device)
            ).logits
        self.stream.cache.first_layer = 0
        return reached, states, confidence
