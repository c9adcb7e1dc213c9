"""Importing the checkpoints that CODI and SIM-CoT released. docs/experimental.md gives the expected layout."""

import pickle
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_NAME

from ..model import LatentForCausalLM
from ..model.checkpoint.mixin import ADAPTER_PREFIX
from ..model.checkpoint.weights import copy_weights, find_file, read_safetensors, read_weights, stored_name

BACKBONE = "codi.base_model.model."
PROJECTION = {"prj.1.": "thinker.projection.0.", "prj.3.": "thinker.projection.2.", "prj.ln.": "thinker.projection.3."}
LORA_A = ".lora_A.default.weight"
LATENTS, LORA_ALPHA, EXTRA_ROWS, MAX_NEW_TOKENS = 6, 32, 3, 256


def _read(source: str) -> dict[str, Tensor]:
    path: str | None = source
    if not Path(source).is_file():
        if find_file(source, SAFE_WEIGHTS_NAME, {}) or find_file(source, SAFE_WEIGHTS_INDEX_NAME, {}):
            return read_weights(source)
        path = find_file(source, WEIGHTS_NAME, {})
    if path is None:
        raise FileNotFoundError(f"{source} has neither {SAFE_WEIGHTS_NAME} nor {WEIGHTS_NAME}")
    if path.endswith(".safetensors"):
        return read_safetensors(path)
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(f"{path} is damaged or holds more than tensors, so it was not loaded") from error


def import_codi(source: str, base: str, **options: Any) -> LatentForCausalLM:
    """`source` is a file, folder or Hub id. The gates, halting head and prototypes start untrained."""
    stored = {name: tensor for name, tensor in _read(source).items() if not name.startswith("decoder.")}
    adapted = {
        name.removeprefix(BACKBONE).removesuffix(LORA_A): tensor
        for name, tensor in stored.items()
        if name.endswith(LORA_A)
    }
    if not adapted or not any(name.startswith(BACKBONE) for name in stored):
        raise ValueError(f"{source} is not in CODI's layout: it has no weights named {BACKBONE}*{LORA_A}")
    model = LatentForCausalLM.from_backbone(base, num_latent_steps=LATENTS, prompt_format="text", **options)
    modules = {module: name for name, module in model.backbone.named_modules()}
    if strange := sorted(adapted.keys() - modules.values()):
        raise ValueError(f"{source} adapts {strange[0]}, which {base} does not have; check --base")
    model.add_adapters(
        LoraConfig(r=len(next(iter(adapted.values()))), lora_alpha=LORA_ALPHA, target_modules=sorted(adapted))
    )
    model.generation_config.max_new_tokens = MAX_NEW_TOKENS

    weights = {_our_name(name): tensor for name, tensor in stored.items()}
    inputs, outputs = (
        f"backbone.{modules[end]}.weight" for end in (model.get_input_embeddings(), model.get_output_embeddings())
    )
    embeddings, vocabulary = weights.get(inputs, weights.get(outputs)), model.config.get_text_config().vocab_size
    if embeddings is None or len(embeddings) != vocabulary + EXTRA_ROWS:
        raise ValueError(f"{source} must have {vocabulary} + {EXTRA_ROWS} embedding rows to fit {base}; check --base")
    _, weights["thinker.start"], weights["thinker.end"] = embeddings[vocabulary:]
    weights[inputs] = embeddings[:vocabulary]
    base_weights, added = model.stored_weights()
    if (head := weights.pop(outputs, None)) is not None and outputs in base_weights:
        weights[outputs] = head[:vocabulary]
    targets = base_weights | {
        name: tensor for name, tensor in added.items() if name.startswith((ADAPTER_PREFIX, "thinker."))
    }
    copy_weights(source, weights, targets)
    return model.eval()


def _our_name(name: str) -> str:
    for theirs, ours in PROJECTION.items():
        if name.startswith(theirs):
            return ours + name.removeprefix(theirs)
    if not name.startswith(BACKBONE):
        return name
    return (ADAPTER_PREFIX if ".lora_" in name else "backbone.") + stored_name(name.removeprefix(BACKBONE))
