"""`early_exit="skip"`: a token that exits is frozen, and later layers compute only its keys and values."""

import torch
from torch import Tensor

from ..backbone.decoder import IncrementalDecoder
from ..backbone.layer_pass import LayerPass, RowEarlyExit
from ..modules import LatentModules


class Skipper:
    def __init__(
        self, model: LatentModules, decoder: IncrementalDecoder, threshold: float, min_probability: float
    ) -> None:
        self.model, self.decoder, self.threshold, self.min_probability = model, decoder, threshold, min_probability
        self.head = model.exit_head()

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
