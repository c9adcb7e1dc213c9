"""Building a backbone: from a base model's name, or from either form of checkpoint."""

import copy
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.utils.hub import resolve_revision

from ..backbone.probe import check_config
from ..backbone.structure import backbone_class
from ..configuration_latent import LatentConfig
from .adapter_base import base_of_adapter
from .staging import readable_folder
from .weights import check_weights

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "token", "revision", "subfolder")
LOAD_OPTIONS = (
    "dtype",
    "device_map",
    "max_memory",
    "offload_folder",
    "quantization_config",
    "attn_implementation",
    "experts_implementation",
)


def pop_keys(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Remove `names` from `options`, and return those that were set."""
    return {name: value for name in names if (value := options.pop(name, None)) is not None}


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in HUB_OPTIONS if name in options}


def pin_revision(source: str, hub: dict[str, Any]) -> dict[str, Any]:
    """`hub` with its branch resolved to a commit, so that every file comes from the same one."""
    lookup = {name: hub[name] for name in ("token", "local_files_only", "cache_dir") if name in hub}
    revision = resolve_revision(source, hub.get("revision"), **lookup)
    return hub if revision is None else {**hub, "revision": revision}


def is_latent_checkpoint(name: str | Path, hub: dict[str, Any]) -> bool | None:
    """None where there is no config to tell by."""
    if base_of_adapter(str(name), hub):
        return False
    kind = LatentConfig.get_config_dict(readable_folder(Path(name)) if Path(name).is_dir() else name, **hub)[0]
    return kind["model_type"] == LatentConfig.model_type if "model_type" in kind else None


def load_base(name: str, hub: dict[str, Any], options: dict[str, Any]) -> PreTrainedModel:
    config = options.get("config")
    if config is None:
        check_config(config := AutoConfig.from_pretrained(name, trust_remote_code=False, **hub))
    # By name, the text-only class of a multimodal model is preferred, where it has one.
    is_causal = "config" not in options and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    loader = AutoModelForCausalLM if is_causal else backbone_class(config)
    return _checked(name, loader.from_pretrained, name, trust_remote_code=False, **hub, **options)


def load_backbone(
    source: str, config: LatentConfig, weights: dict[str, Tensor], hub: dict[str, Any], options: dict[str, Any]
) -> PreTrainedModel:
    """The backbone of a checkpoint. Its weights, if the checkpoint has them, are taken out of `weights`."""
    text_config = copy.deepcopy(config.text_config)
    quantization = vars(text_config).pop("quantization_config", None)
    if quantization is not None and "quantization_config" not in options:
        from transformers.quantizers import AutoQuantizationConfig

        options = {**options, "quantization_config": AutoQuantizationConfig.from_dict(quantization)}
    options = {**options, "config": text_config}
    if config.includes_backbone:
        names = [name for name in weights if name.startswith("backbone.")]
        state = {name.removeprefix("backbone."): weights.pop(name) for name in names}
        return _checked(source, backbone_class(text_config).from_pretrained, None, state_dict=state, **options)
    base = str(config.base_model_name_or_path)
    if Path(base).is_absolute() and not Path(base).is_dir():
        raise OSError(
            f"{source} holds only adapters, and its base model is not at {base}; pass base_model_name_or_path=..."
        )
    return load_base(base, {**hub, "revision": config.base_revision, "subfolder": config.base_subfolder}, options)


def _checked(source: str, load: Any, *args: Any, **options: Any) -> PreTrainedModel:
    """Stock loading fills a missing weight with random numbers. Refuse that."""
    backbone, report = load(*args, output_loading_info=True, ignore_mismatched_sizes=True, **options)
    prefix, unexpected = ("backbone.", report["unexpected_keys"]) if "state_dict" in options else ("", [])
    check_weights(
        source,
        [prefix + name for name in report["missing_keys"]],
        [prefix + name for name in unexpected],
        [(prefix + name, *shapes) for name, *shapes in report["mismatched_keys"]],
    )
    return backbone
