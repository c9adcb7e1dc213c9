"""Our checkpoints and plain causal LMs on PyTorch, through `generate`."""

from typing import Any

import torch

from ..evaluation.controls import Rows
from ..evaluation.plain_model import Way, predict_plain
from ..evaluation.predicting import Prediction, predict
from ..hub.cards import hardware
from ..model import LatentForCausalLM
from ..model.backbone.lora import merge_obstacle
from .base import Engine, kind_of


def load_merged(checkpoint: str, **options: Any) -> LatentForCausalLM:
    """With the adapters merged, where that rounds nothing away."""
    model = LatentForCausalLM.from_pretrained(checkpoint, **options)
    is_exact = model.backbone.dtype == torch.float32 and not merge_obstacle(model.backbone)
    return model.merge_adapters() if is_exact else model


def load_plain(name: str, prompt_format: str = "chat", **options: Any) -> LatentForCausalLM:
    """A causal LM without latents. By default it gets its questions in its own chat template, if it has one."""
    model = LatentForCausalLM.from_backbone(name, num_latent_steps=0, prompt_format=prompt_format, **options)
    assert model.base_generation_config is not None
    model.generation_config.max_new_tokens = model.base_generation_config.max_new_tokens
    return model


class TorchEngine(Engine):
    def __init__(self, model: LatentForCausalLM, run: dict[str, Any] | None = None) -> None:
        self.model, self.config, self.kind, self.run = model, model.config, kind_of(model.config), run or {}
        self.generation_config, self.tokenizer = model.generation_config, model.tokenizer
        bits = "4-bit" if getattr(model.backbone, "is_quantized", False) else str(model.backbone.dtype).split(".")[1]
        self.runs_on, self.hardware = f"PyTorch, {bits}", hardware(model.device)

    def predict(self, rows: Rows, batch_size: int = 16, **options: Any) -> list[Prediction]:
        return predict(self.model, rows, batch_size, **options)


class PlainEngine(TorchEngine):
    """A causal LM that this library has not trained. Nothing tells how it answers, so its `way` is given."""

    def __init__(self, model: LatentForCausalLM, way: Way = "explicit") -> None:
        super().__init__(model)
        self.kind, self.way = "plain", way

    def predict(self, rows: Rows, batch_size: int = 16, **options: Any) -> list[Prediction]:
        options.pop("progress", None)
        way = options.pop("reasoning", self.way)
        return predict_plain(self.model, rows, batch_size, way, **options)
