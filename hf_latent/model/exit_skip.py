"""`early_exit="skip"`: a token that exits is frozen, and later layers compute only its keys and values."""

from contextlib import suppress

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .backbone_layers import LayerCall, StopPass, use_layer_plan
from .backbone_linears import use_linear_shortcut
from .backbone_stream import Stream
from .exit_cache import write_keys_and_values
from .exit_head import ExitHead


class Skipper:
    def __init__(self, model: PreTrainedModel, stream: Stream, threshold: float, min_probability: float) -> None:
        self.model, self.stream, self.threshold, self.min_probability = model, stream, threshold, min_probability
        self.head = ExitHead(model)

    def step(self, tokens: Tensor) -> tuple[Tensor, list[int]]:
        """The logits after `tokens` `[B, 1]`, and each row's depth."""
        plan = _Skip(self, len(tokens))

        def shortcut(linear: nn.Linear, input: Tensor) -> Tensor | None:
            return self.head.shortcut(linear, input) if plan.all_left else None

        with use_layer_plan(plan), use_linear_shortcut(shortcut), suppress(StopPass):
            plan.logits = self.model.backbone(input_ids=tokens, **self.stream.advance(1, tokens.device)).logits
        logits = plan.logits
        assert logits is not None
        if plan.left is not None:
            kept = self.head.restrict(logits)
            logits = kept if plan.all_left else torch.where(plan.left.to(logits.device), kept, logits)
        return logits, plan.depths


class Freezing:
    """The plan for one position per row: freeze a row when it leaves, and skip a layer that every row has left."""

    def __init__(self, model: PreTrainedModel, maps: nn.ModuleDict, rows: int) -> None:
        self.model, self.maps = model, maps
        self.exits, self.depth = set(model.config.exit_layers), len(model.exit_gates)
        self.depths = [self.depth] * rows
        self.left: Tensor | None = None
        self.all_left = False

    def leavers(self, layer: int, states: Tensor) -> list[bool]:
        """Which rows may leave after `layer`, whose outputs are `states` `[B, 1, D]`."""
        raise NotImplementedError

    def __call__(self, call: LayerCall, states: Tensor) -> Tensor:
        if self.all_left:
            write_keys_and_values(call, states)
        elif self.left is None:
            states = call.run(states)
        else:
            # Computing every row is faster than gathering some of them.
            output = call.run(states)
            states = torch.where(self.left.to(output.device), states.to(output.device), output)
        if call.layer in self.exits and not self.all_left and any(leavers := self.leavers(call.layer, states)):
            pairs = zip(self.depths, leavers, strict=True)
            self.depths = [min(depth, call.layer + 1) if leaves else depth for depth, leaves in pairs]
            self.left = torch.tensor(self.depths, device=states.device)[:, None, None] < self.depth
            self.all_left = max(self.depths) < self.depth
        return states if call.layer < self.depth - 1 or self.left is None else self.mapped(states)

    def mapped(self, states: Tensor) -> Tensor:
        depths = torch.tensor(self.depths, device=states.device)[:, None, None]
        for depth in set(self.depths) - {self.depth}:
            states = torch.where(depths == depth, self.maps[str(depth - 1)](states), states)
        return states


class _Skip(Freezing):
    def __init__(self, skipper: Skipper, rows: int) -> None:
        super().__init__(skipper.model, skipper.model.exit_maps, rows)
        self.skipper = skipper
        # Known before the pass ends, if one check of the probabilities let every row go.
        self.logits: Tensor | None = None

    def leavers(self, layer: int, states: Tensor) -> list[bool]:
        fires = self.model.exit_gates[layer].fires(states[:, -1], self.skipper.threshold).tolist()
        fires = [fire and depth == self.depth for fire, depth in zip(fires, self.depths, strict=True)]
        if any(fires) and self.skipper.min_probability:
            logits = self.skipper.head.readout(self.maps[str(layer)](states))
            tops = self.skipper.head.select(logits[:, -1]).float().softmax(-1).amax(-1).tolist()
            fires = [fire and top >= self.skipper.min_probability for fire, top in zip(fires, tops, strict=True)]
            self.logits = logits if all(fires) else None
        return fires

    def mapped(self, states: Tensor) -> Tensor:
        if self.logits is not None:
            raise StopPass
        return super().mapped(states)
