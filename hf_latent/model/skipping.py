"""`early_exit="skip"`: a token that exits is frozen, and later layers compute only its keys and values."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .exit_head import ExitHead
from .layers import LayerCall, following
from .linears import taking
from .thinking import Stream


class Skipper:
    def __init__(self, model: PreTrainedModel, stream: Stream, threshold: float) -> None:
        self.model, self.stream, self.threshold = model, stream, threshold
        self.head = ExitHead(model)

    def step(self, tokens: Tensor) -> tuple[Tensor, list[int]]:
        """The logits after `tokens` `[B, 1]`, and each row's depth."""
        plan = _Skip(self.model, self.threshold, len(tokens))

        def shortcut(linear: nn.Linear, input: Tensor) -> Tensor | None:
            return self.head.shortcut(linear, input) if plan.all_left else None

        with following(plan), taking(shortcut):
            logits = self.model.backbone(input_ids=tokens, **self.stream.advance(1, tokens.device)).logits
        return logits if plan.left is None else self.head.restrict(logits, plan.left), plan.depths


class _Skip:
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
