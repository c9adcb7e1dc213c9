"""A PEFT adapter's folder or Hub id as a base model: its own base, with the adapter merged in."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME

from ..backbone.lora import import_peft
from .weights import find_file

Source = tuple[str, dict[str, Any]]


def base_of_adapter(name: str, hub: dict[str, Any]) -> Source | None:
    """The name and Hub options of the model that the adapter `name` was trained on; None if `name` is no adapter."""
    if (path := find_file(name, ADAPTER_CONFIG_NAME, hub)) is None:
        return None
    adapter = json.loads(Path(path).read_text(encoding="utf-8"))
    if not (base := adapter.get("base_model_name_or_path")):
        raise ValueError(f"{name} is a PEFT adapter that names no base model; set base_model_name_or_path in {path}")
    if Path(base).is_absolute() and not Path(base).is_dir():
        raise OSError(f"{name} is a PEFT adapter, and its base is not at {base}; set base_model_name_or_path in {path}")
    own = {key: value for key, value in hub.items() if key not in ("revision", "subfolder")}
    return base, own | ({"revision": adapter["revision"]} if adapter.get("revision") else {})


def load_tokenizer(name: str, hub: dict[str, Any]) -> Any:
    """That of a causal LM or of an adapter. An adapter that was saved without one has its base's."""
    if (base := base_of_adapter(name, hub)) and not find_file(name, "tokenizer_config.json", hub):
        name, hub = base
    return AutoTokenizer.from_pretrained(name, trust_remote_code=False, **hub)


@torch.no_grad()
def merge_adapter(backbone: PreTrainedModel, name: str, hub: dict[str, Any], vocab_size: int) -> PreTrainedModel:
    """`backbone` with the adapter `name` in its weights. A merge that would change the model's output is refused."""
    remedy = "merge it yourself with peft's merge_and_unload(), save that, and use it as the base"
    if getattr(backbone, "is_quantized", False):
        raise ValueError(f"{name} is a PEFT adapter, which cannot be merged into quantized weights; {remedy}")
    if vocab_size > backbone.get_input_embeddings().num_embeddings:
        # The adapter's run added tokens, and saved their embeddings.
        backbone.resize_token_embeddings(vocab_size, mean_resizing=False)
    tuned = import_peft().PeftModel.from_pretrained(backbone, name, **hub).eval()
    if not hasattr(tuned.base_model, "merge_and_unload"):
        kind = tuned.active_peft_config.peft_type.value
        raise ValueError(f"{name} is a PEFT adapter of the kind {kind}, which has no merged form; use a LoRA adapter")
    ids = torch.linspace(0, vocab_size - 1, 8, device=backbone.device).long()[None]
    expected = tuned(input_ids=ids).logits.float()
    merged = tuned.merge_and_unload().requires_grad_(True)
    tolerance = 1e-3 if merged.dtype == torch.float32 else 0.1
    if (merged(input_ids=ids).logits.float() - expected).norm() > tolerance * expected.norm():
        raise ValueError(
            f"merging the PEFT adapter {name} changes its logits, as it does with an adapter on tied embeddings; untie "
            f"them, {remedy}"
        )
    vars(merged).pop("peft_config", None)
    return merged
