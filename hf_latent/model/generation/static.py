"""`cache_implementation="static"`: latent and token steps of fixed shapes, each one graph that a GPU can replay."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, CompileConfig, GenerationConfig, StaticLayer
from transformers.utils.generic import is_flash_attention_requested

from ..backbone.decoder import IncrementalDecoder, MakeLatent, latent_forward
from ..backbone.layer_pass import LayerPass
from ..backbone.runner import BackboneRunner
from ..modules import LatentModules

# Lengths are rounded up to a power of two, from this one on, so that other prompts find their step compiled.
SHORTEST_CACHE = 256


def _token_forward(runner: BackboneRunner, ids: Tensor, inputs: dict[str, Any]) -> Tensor:
    return runner.run(ids, inputs, logits=True)


class StaticDecoder(IncrementalDecoder):
    """Every layer keeps its whole past, also under a sliding window, so that a row can be moved along it."""

    is_static = True

    def __init__(self, model: LatentModules, generation: GenerationConfig, length: int) -> None:
        self.capacity = max(SHORTEST_CACHE, 1 << (length - 1).bit_length(), generation.max_cache_len or 0)
        super().__init__(model.runner, Cache(layers=[StaticLayer(self.capacity) for _ in range(model.runner.depth)]))
        # Layers that share another's keys and values never fill their own.
        del self.cache.layers[
            len(self.cache.layers) - getattr(model.config.get_text_config(), "num_kv_shared_layers", 0) :
        ]
        self.cache.written = 0
        self.prepared: Callable[[Any], Any] = lambda step: step
        if model.backbone._valid_auto_compile_criteria({"cache": self.cache}, generation):
            self.prepared = functools.cache(torch.compile(**(generation.compile_config or CompileConfig()).to_dict()))

    def advance(self, length: int, device: torch.device, valid: Tensor | None = None) -> dict[str, Any]:
        if self.cache.written > self.length:
            # A fork has written past this decoder's end.
            self.cache.crop(self.length - self.cache.written)
        inputs, self.cache.written = super().advance(length, device, valid), self.length
        # Causality hides the positions that are not filled yet. FlashAttention instead takes the mask's end for theirs.
        width = self.length if is_flash_attention_requested(self.runner.decoder.config) else self.capacity
        return inputs | {"attention_mask": (torch.arange(width, device=device) >= self.padding).long()}

    def feed(self, embeds: Tensor, valid: Tensor | None = None, layer_pass: LayerPass | None = None) -> Tensor:
        if valid is None and self.length == 0:
            # A batch without padding gets the shapes of one with it.
            valid = torch.ones(embeds.shape[:2], dtype=torch.long, device=embeds.device)
        return super().feed(embeds, valid, layer_pass)

    def feed_latent(
        self, next_latent: MakeLatent, state: Tensor, layer_pass: LayerPass | None = None
    ) -> tuple[Tensor, Tensor]:
        state, inputs = state.clone(memory_format=torch.contiguous_format), self.advance(1, self.like.device)
        latent, state = self.prepared(latent_forward)(self.runner, next_latent, state, self.like, inputs)
        # A replayed graph writes its outputs to the same memory each time.
        return latent.clone(), state.clone()

    def feed_token(self, ids: Tensor, layer_pass: LayerPass | None = None) -> Tensor:
        ids = ids.clone(memory_format=torch.contiguous_format)
        return self.prepared(_token_forward)(self.runner, ids, self.advance(1, ids.device))

    def fork(self) -> IncrementalDecoder:
        """The cache is shared, so a fork is good only until this decoder writes over what the fork added."""
        return copy.copy(self)

    def _restore_past(self, earlier: Any, rows: Tensor) -> None:
        shift = (self.length - self.padding - earlier.length + earlier.padding) * rows[:, None]
        sources = (torch.arange(self.capacity, device=rows.device) - shift).clamp(min=0)[:, None, :, None]
        for layer in self.cache.layers:
            for past in (layer.keys, layer.values):
                past.copy_(past.take_along_dim(sources.to(past.device), dim=2))
