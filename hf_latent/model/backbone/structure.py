"""The structure of a backbone: its class, its decoder and layers, and the inputs that it takes."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    DynamicCache,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer


def refusal(config: PreTrainedConfig, reason: str) -> ValueError:
    return ValueError(
        f"{config.model_type} ({type(config).__name__}) cannot be a latent backbone: {reason}. "
        "Use a decoder-only causal LM with attention layers"
    )


def backbone_class(config: PreTrainedConfig) -> Any:
    """The class that a backbone with this config has. A multimodal one is kept whole, and used for text."""
    is_multimodal = config.get_text_config() is not config and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    mapping = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if is_multimodal else MODEL_FOR_CAUSAL_LM_MAPPING
    if type(config) not in mapping:
        raise refusal(config, "Transformers has no causal LM for it")
    return mapping[type(config)]


def decoder_of(backbone: PreTrainedModel) -> PreTrainedModel:
    """The text model without its head. `base_model` misses it where a family misnames its prefix."""
    inner = next((child for child in backbone.children() if isinstance(child, PreTrainedModel)), backbone)
    if backbone.config.get_text_config() is backbone.config:
        return inner
    embeddings = backbone.get_input_embeddings()
    holders = [
        module
        for module in backbone.modules()
        if isinstance(module, PreTrainedModel) and embeddings in module.children()
    ]
    return holders[-1] if holders else inner


def decoder_layers(backbone: PreTrainedModel) -> nn.ModuleList:
    depth = backbone.config.get_text_config().num_hidden_layers
    for module in decoder_of(backbone).modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return module
    raise refusal(backbone.config, f"it has no list of its {depth} decoder layers")


def has_only_attention(config: PreTrainedConfig) -> bool:
    """Whether every layer's past is plain keys and values."""
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in DynamicCache(config=config).layers)


def supports_exits(config: PreTrainedConfig) -> bool:
    """Whether each layer needs only its input state, and caches only keys and values of its own."""
    text = config.get_text_config()
    return has_only_attention(config) and not (_per_layer_width(text) or getattr(text, "num_kv_shared_layers", 0))


def _per_layer_width(config: PreTrainedConfig) -> int:
    """Gemma 4 gives each layer a small embedding of the token, beside the hidden state."""
    text = config.get_text_config()
    return (getattr(text, "hidden_size_per_layer_input", None) or 0) * text.num_hidden_layers


def embed(backbone: PreTrainedModel, ids: Tensor) -> Tensor:
    """The input vectors `[..., D]` of `ids`. Any per-layer embeddings follow the token's own, and widen it."""
    embeds = backbone.get_input_embeddings()(ids)
    if not _per_layer_width(backbone.config):
        return embeds
    return torch.cat([embeds, decoder_of(backbone).get_per_layer_inputs(ids).flatten(-2).to(embeds)], dim=-1)


def embedding_arguments(backbone: PreTrainedModel, embeds: Tensor) -> dict[str, Tensor]:
    """The arguments that feed `embeds` `[B, T, D]`. A latent is no token, so its per-layer embeddings are zero."""
    if not (extra := _per_layer_width(backbone.config)):
        return {"inputs_embeds": embeds}
    text = backbone.config.get_text_config()
    widened = nn.functional.pad(embeds, (0, text.hidden_size + extra - embeds.shape[-1]))
    own, per_layer = widened.split([text.hidden_size, extra], dim=-1)
    return {"inputs_embeds": own, "per_layer_inputs": per_layer.unflatten(-1, (text.num_hidden_layers, -1))}


def input_device(backbone: PreTrainedModel) -> torch.device:
    """Where the embeddings are computed, also when they are offloaded."""
    embeddings = backbone.get_input_embeddings()
    device = getattr(getattr(embeddings, "_hf_hook", None), "execution_device", None)
    return next(embeddings.parameters()).device if device is None else torch.device(device)
