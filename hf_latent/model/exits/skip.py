"""`early_exit="skip"`: a token that exits is frozen, and later layers compute only its keys and values."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..backbone.decoder import IncrementalDecoder
from ..backbone.layer_pass import EarlyExit, LayerPass
from .head import ExitHead

if TYPE_CHECKING:
    from ..modeling_latent import LatentForCausalLM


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


class Skipper:
    def __init__(
        self, model: "LatentForCausalLM", decoder: IncrementalDecoder, threshold: float, min_probability: float
    ) -> None:
        self.model, self.decoder, self.threshold, self.min_probability = model, decoder, threshold, min_probability
        self.head = ExitHead(model)

    def step(self, tokens: Tensor) -> tuple[Tensor, list[int]]:
        """The logits after `tokens` `[B, 1]`, and each row's depth."""
        exits = _TokenEarlyExit(self, len(tokens))
        layer_pass = LayerPass(exits=exits, head_subset=self.head.subset, stop_after=exits.needs_no_head)
        logits = self.decoder.feed_token(tokens, layer_pass)
        logits = logits if exits.logits is None else exits.logits
        if exits.exited_mask is not None:
            kept = self.head.restrict(logits)
            logits = kept if exits.all_exited else torch.where(exits.exited_mask.to(logits.device), kept, logits)
        return logits, exits.depths


class _TokenEarlyExit(RowEarlyExit):
    def __init__(self, skipper: Skipper, rows: int) -> None:
        super().__init__(skipper.model.exit_maps, rows, skipper.model.runner.depth)
        self.skipper, self.layers = skipper, skipper.model.config.exit_layers or ()
        # Known before the pass ends, if one check of the probabilities let every row exit.
        self.logits: Tensor | None = None

    def rows_exiting(self, layer: int, states: Tensor) -> list[bool]:
        skipper = self.skipper
        if layer not in self.layers:
            return []
        fires = skipper.model.exit_gate(layer).fires(states[:, -1], skipper.threshold).tolist()
        fires = [fire and depth == self.full_depth for fire, depth in zip(fires, self.depths, strict=True)]
        if any(fires) and skipper.min_probability:
            logits = skipper.head.readout(self.maps[str(layer)](states))
            tops = skipper.head.select(logits[:, -1]).float().softmax(-1).amax(-1).tolist()
            fires = [fire and top >= skipper.min_probability for fire, top in zip(fires, tops, strict=True)]
            self.logits = logits if all(fires) else None
        return fires

    def needs_no_head(self, layer: int, states: Tensor) -> bool:
        return self.logits is not None and layer == self.full_depth - 1
