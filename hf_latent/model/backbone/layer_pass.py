"""How a caller tells `BackboneRunner` what one forward pass should do in the decoder layers."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from .linears import HeadSubset
from .padding import Padding


class EarlyExit:
    """Positions that exit one pass early. Such a position keeps its state, and at the end its exit's map is applied.

    A subclass says who exits. `maps` has a module for each exit layer, under the layer's index.
    """

    def __init__(self, maps: nn.ModuleDict) -> None:
        self.maps = maps
        self.exited_at: dict[int, Tensor] = {}
        self.exited_mask: Tensor | None = None
        # A subclass that knows this on the host sets it. Later layers then compute only their keys and values.
        self.all_exited = False

    def exiting(self, layer: int, states: Tensor) -> Tensor | None:
        """Who exits after `layer`, whose outputs are `states` `[B, T, D]`: a mask `[B, T, 1]`, or None for nobody."""
        raise NotImplementedError

    def after_layer(self, layer: int, input: Tensor, output: Tensor) -> Tensor:
        exited = None if self.exited_mask is None else self.exited_mask.to(output.device)
        if exited is not None:
            # Computing every position is faster than gathering some of them.
            output = torch.where(exited, input.to(output.device), output)
        if str(layer) in self.maps and (exiting := self.exiting(layer, output)) is not None:
            self.exited_at[layer] = exiting if exited is None else exiting & ~exited
            self.exited_mask = exiting if exited is None else exiting | exited
        return output

    def mapped(self, states: Tensor) -> Tensor:
        for layer, mask in self.exited_at.items():
            states = torch.where(mask.to(states.device), self.maps[str(layer)](states), states)
        return states


class RowEarlyExit(EarlyExit):
    """Exits for one position per row, decided on the host, so that layers can really be skipped."""

    def __init__(self, maps: nn.ModuleDict, rows: int, full_depth: int) -> None:
        super().__init__(maps)
        self.full_depth, self.depths = full_depth, [full_depth] * rows

    def rows_exiting(self, layer: int, states: Tensor) -> list[bool]:
        """Which rows may exit after `layer`, whose outputs are `states` `[B, 1, D]`."""
        raise NotImplementedError

    def exiting(self, layer: int, states: Tensor) -> Tensor | None:
        if not any(rows := self.rows_exiting(layer, states)):
            return None
        self.depths = [
            min(depth, layer + 1) if exits else depth for depth, exits in zip(self.depths, rows, strict=True)
        ]
        self.all_exited = max(self.depths) < self.full_depth
        return torch.tensor(rows, device=states.device)[:, None, None]


@dataclass
class LayerPass:
    """The options of one pass, and afterwards its results. Layer outputs are raw: the final norm has not been applied.

    Attributes:
        record: Keep every layer's output in `hidden_states`, after the first layer's input.
        first_layer, first_input: Start at this layer, from these states `[B, T, D]`.
        stop_after: Gets each layer's index and output, and may end the pass there by returning true.
        exits: Lets positions exit early.
        head_subset: Once every position has exited, the LM head computes only these rows.
        checkpoint: Activation checkpointing, which unlike the stock kind keeps the cache right.
        padding: Leaves padded positions out of the layers' arithmetic.
        few_tokens: Use faster CPU products for a handful of tokens; see `BackboneRunner.prepare_few_tokens`.
        output, depth: The output of the last layer that ran, and that layer's index plus 1.
    """

    record: bool = False
    first_layer: int = 0
    first_input: Tensor | None = None
    stop_after: Callable[[int, Tensor], bool] | None = None
    exits: EarlyExit | None = None
    head_subset: HeadSubset | None = None
    checkpoint: bool = False
    padding: Padding | None = None
    few_tokens: bool = False

    hidden_states: list[Tensor] = field(default_factory=list)
    output: Tensor = field(init=False, repr=False)
    depth: int = 0

    def keep_positions(self, positions: slice) -> None:
        self.hidden_states = [states[:, positions] for states in self.hidden_states]
        self.output = self.hidden_states[-1] if self.hidden_states else self.output[:, positions]
