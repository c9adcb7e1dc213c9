"""Giving a model the attention maps and gates that `ExitTrainer` trains."""

import copy

import torch
from torch import nn

from ...model import LatentForCausalLM
from ...model.backbone.structure import supports_exits
from ...model.exits.attention import AttentionMap
from ...model.exits.gates import ExitGate
from ..setup.model import forget_calibration


def give_attention_maps(model: LatentForCausalLM, exit_layers: list[int] | None, exit_vocab_size: int | None) -> None:
    """In place of any linear ones. Attention maps that are there already are trained further."""
    config, size = model.config, model.exit_gate(0).gate_proj.in_features
    if not supports_exits(config):
        raise ValueError(f"{config.text_config.model_type} has no exits, since its layers cannot be run apart")
    keeps_layers = config.latent_exits or config.exit_map == "attention"
    layers = exit_layers or (config.exit_layers if keeps_layers else [max(0, model.runner.depth // 15 - 1)])
    layers = sorted(set(layers or ()))
    if config.latent_exits and layers != config.exit_layers:
        raise ValueError(
            f"this model's latents exit at {config.exit_layers}, so its tokens must too; leave exit_layers out"
        )
    vocab_size = exit_vocab_size or config.exit_vocab_size or min(4096, config.vocab_size)
    changes = {"exit_map": "attention", "exit_layers": layers, "exit_vocab_size": vocab_size}
    # On a copy first, so that a refusal leaves the model as it was.
    (trial := copy.copy(config)).update(changes | {"early_exit": "off"})
    trial.check()
    if config.early_exit == "skip":
        forget_calibration(config)
        config.early_exit = "off"
    kept = dict(model.exit_maps) if config.exit_map == "attention" else {}
    config.update(changes)
    with torch.device(model.device):
        model.exit_maps = nn.ModuleDict({name: kept.get(name) or AttentionMap(size) for name in map(str, layers)})
        for layer in (layer for layer in layers if str(layer) not in kept):
            model.exit_gates[layer] = ExitGate(size)
            nn.init.zeros_(model.exit_gate(layer).gate_proj.bias)
