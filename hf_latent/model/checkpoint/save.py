"""Writing a checkpoint: its weights, config, tokenizer and this code. A failed save leaves the old files intact."""

import copy
import shutil
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import save_torch_state_dict
from torch import Tensor

from ..configuration_latent import FORMAT_VERSION
from ..modules import LatentModules
from .code import shipped_code
from .staging import staged
from .upload import write_card


def choose_form(model: LatentModules, base_has_changed: Callable[[], bool], include_backbone: bool | None) -> bool:
    """Whether to include the backbone. The small form is refused when it would lose something."""
    config = model.config
    if getattr(model.backbone, "is_quantized", False):
        if config.base_model_name_or_path is None:
            raise ValueError(
                "a quantized backbone is saved only as the name of its base model, and this one's weights are those of "
                "no named base; to save or train it, load it again without quantization_config"
            )
        if include_backbone:
            raise ValueError("a quantized base cannot be included; save the small form, and export that")
        return False
    if include_backbone or (include_backbone is None and not model.base_is_on_hub):
        return True
    if config.base_model_name_or_path is None:
        raise ValueError(
            "this backbone has no name or path to be loaded from again; pass include_backbone=True, or set "
            "config.base_model_name_or_path"
        )
    changed = base_has_changed()
    if changed and include_backbone is False:
        raise ValueError(
            f"the backbone's weights differ from those of {config.base_model_name_or_path}, and the small form "
            "would lose that; pass include_backbone=True"
        )
    return changed


def write_checkpoint(
    model: LatentModules,
    folder: Path,
    weights: dict[str, Tensor],
    includes_backbone: bool,
    max_shard_size: int | str,
    extra_files: dict[str, str],
) -> None:
    model.config.check()
    config = copy.deepcopy(model.config)
    config.includes_backbone, config.format_version = includes_backbone, FORMAT_VERSION
    # Training may have raised the weights to fp32 since they were loaded.
    config.dtype = config.text_config.dtype = model.backbone.dtype
    config.text_config.name_or_path = ""
    if includes_backbone and Path(config.base_model_name_or_path or "").is_absolute():
        # This form does not need the path, which may be private.
        config.base_model_name_or_path = None
    with staged(folder) as scratch:
        save_torch_state_dict(weights, scratch, max_shard_size=max_shard_size, metadata={"format": "pt"})
        config.to_json_file(scratch / "config.json")
        for shard in scratch.glob("*.safetensors"):
            # safetensors writes files that only their owner can read.
            shutil.copymode(scratch / "config.json", shard)
        model.generation_config.save_pretrained(scratch)
        if model.tokenizer is not None:
            model.tokenizer.save_pretrained(scratch)
        if model.model_card is not None:
            write_card(scratch, folder, model.model_card)
        for name, text in (shipped_code() | extra_files).items():
            (scratch / name).write_text(text, encoding="utf-8")
