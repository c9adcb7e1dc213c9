"""LoRA on the backbone: inject it, describe it for the config, and fold it in. Only this file imports peft."""

import copy
import dataclasses
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from transformers import PreTrainedModel

from .structure import decoder_of, input_device

# These only choose the starting weights, which a checkpoint replaces, or describe where the config came from.
UNSAVED_FIELDS = ("init_lora_weights", "inference_mode", "task_type", "peft_type", "peft_version", "revision")
UNSAVED_CONFIGS = ("runtime_config", "loftq_config", "eva_config", "corda_config", "lora_ga_config")
INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


def import_peft() -> ModuleType:
    # Inside `try`, the remote-code import check lets a merged checkpoint load without peft.
    try:
        import peft
    except ImportError as error:
        raise ImportError("this model has LoRA adapters, which need peft; run: pip install peft") from error
    return peft


def describe(peft_config: Any) -> dict[str, Any]:
    """The JSON form of a `LoraConfig`. Defaults are left out, so that other versions of peft can read it."""
    if not isinstance(peft_config, import_peft().LoraConfig):
        raise ValueError(f"peft_config is a {type(peft_config).__name__}, but only LoraConfig is supported")
    if peft_config.layer_replication or getattr(peft_config, "alora_invocation_tokens", None):
        raise ValueError("layer_replication and alora_invocation_tokens cannot be used with latents; leave them out")
    defaults, settings = import_peft().LoraConfig(), {}
    for name in (field.name for field in dataclasses.fields(peft_config)):
        value = getattr(peft_config, name)
        if name in (*UNSAVED_FIELDS, *UNSAVED_CONFIGS, "base_model_name_or_path"):
            continue
        if value and (name.endswith("_config") or dataclasses.is_dataclass(value)):
            raise ValueError(f"a LoRA variant with {name} cannot be saved in a checkpoint; leave it out")
        if name in ("r", "lora_alpha") or value != getattr(defaults, name):
            settings[name] = sorted(value) if isinstance(value, set) else value
    return settings


def without_unfit_targets(backbone: PreTrainedModel, peft_config: Any) -> Any:
    """`peft_config`, with "all-linear" kept off other modalities, and off layers that LoRA cannot wrap."""
    if peft_config.target_modules != "all-linear":
        return peft_config
    decoder = decoder_of(backbone)
    unfit: list[str] = []
    is_multimodal = backbone.config.get_text_config() is not backbone.config
    text_modules = {*decoder.modules(), *backbone.get_output_embeddings().modules()}
    for name, module in backbone.named_modules():
        is_other = is_multimodal and text_modules.isdisjoint(module.modules())
        # Mamba's fused kernel reads this layer's weight itself, and so would pass an adapter by.
        is_fused = name.endswith(".out_proj") and hasattr(backbone.get_submodule(name.rpartition(".")[0]), "D")
        if (is_other or is_fused or _is_router(module)) and not name.startswith(tuple(f"{outer}." for outer in unfit)):
            unfit.append(name)
    if not unfit:
        return peft_config
    patterns = dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", re.escape(name)) + r"(\..*)?" for name in unfit)
    own, fitted = peft_config.exclude_modules or (), copy.deepcopy(peft_config)
    own = [own] if isinstance(own, str) else [rf"(.*\.)?{re.escape(name)}" for name in sorted(own)]
    fitted.exclude_modules = "|".join([*own, *patterns])
    return fitted


@torch.no_grad()
def _is_router(module: Any) -> bool:
    module = module.get_base_layer() if hasattr(module, "get_base_layer") else module
    if not isinstance(module, torch.nn.Linear) or not type(module).__module__.startswith("transformers.models."):
        return False
    with torch.random.fork_rng(devices=[]):
        return not isinstance(module(module.weight.new_zeros(1, module.in_features)), torch.Tensor)


@contextmanager
def adapters_disabled(backbone: PreTrainedModel) -> Iterator[None]:
    wrappers = [
        module for module in backbone.modules() if isinstance(module, _wrappers()) and not module.disable_adapters
    ]
    trainable = {weight: weight.requires_grad for weight in backbone.parameters()}
    for module in wrappers:
        module.enable_adapters(False)
    try:
        yield
    finally:
        for module in wrappers:
            module.enable_adapters(True)
        for weight, requires_grad in trainable.items():
            weight.requires_grad_(requires_grad)


def inject(backbone: PreTrainedModel, peft_config: Any) -> None:
    """Add adapters from a `LoraConfig` or its JSON form. They are the only trainable weights, and stay in fp32."""
    inject_layers(backbone, peft_config)
    for module in backbone.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.requires_grad and weight.is_meta:
                # Beside offloaded weights, peft leaves the adapters without data.
                filled = torch.zeros_like(weight, dtype=torch.float32, device=input_device(backbone))
                setattr(module, name, torch.nn.Parameter(filled))
            elif weight.requires_grad:
                weight.data = weight.data.float()


def inject_layers(backbone: PreTrainedModel, peft_config: Any) -> None:
    config = import_peft().LoraConfig(**peft_config) if isinstance(peft_config, dict) else copy.deepcopy(peft_config)
    changes_base = config.bias != "none" or config.init_lora_weights not in INITS_THAT_KEEP_THE_BASE
    if changes_base and getattr(backbone, "is_quantized", False):
        raise ValueError(
            f"bias={config.bias!r} with init_lora_weights={config.init_lora_weights!r} changes the base, and a "
            "quantized base is never saved; leave both at their defaults"
        )
    with warnings.catch_warnings():
        # peft corrects this setting by itself, for GPT-2's layers.
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        import_peft().inject_adapter_in_model(config, backbone)


def _wrappers() -> Any:
    return import_peft().tuners.tuners_utils.BaseTunerLayer, import_peft().utils.other.AuxiliaryTrainingWrapper


def merge_obstacle(backbone: PreTrainedModel) -> str | None:
    """Why the adapters cannot be merged, if they cannot."""
    if getattr(backbone, "is_quantized", False) or any(weight.is_meta for weight in backbone.parameters()):
        return "adapters cannot be merged into a quantized or offloaded base; load it whole and unquantized"
    ends = (backbone.get_input_embeddings(), backbone.get_output_embeddings())
    # Trainable tokens already change both ends alike.
    adapted = [end for end in ends if isinstance(end, _wrappers())]
    is_alike = len(adapted) == 2 and all(hasattr(end, "token_adapter") for end in adapted)
    if getattr(backbone.config, "tie_word_embeddings", False) and adapted and not is_alike:
        return "an adapter on tied embeddings cannot be merged: it would change both; keep the adapters"
    return None


def merge(backbone: PreTrainedModel) -> None:
    if obstacle := merge_obstacle(backbone):
        raise ValueError(obstacle)
    if backbone.dtype in (torch.float16, torch.bfloat16):
        warnings.warn(
            f"merging into {backbone.dtype} rounds small updates away; load with dtype='float32' first", stacklevel=3
        )

    def unwrap(parent: torch.nn.Module) -> None:
        for name, child in list(parent.named_children()):
            if not isinstance(child, _wrappers()):
                unwrap(child)
            elif hasattr(child, "unload_and_optionally_merge_module"):
                setattr(parent, name, child.unload_and_optionally_merge_module(True, False, None))
            else:
                child.merge()
                setattr(parent, name, child.get_base_layer())

    unwrap(backbone)
    del backbone.peft_config
    backbone.requires_grad_(True)
