"""Opening the model of a training run, refusing what cannot be trained, and fitting the model to the run."""

import logging
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...data.tiny import TINY, tasks_for, tiny_backbone
from ...model import LatentConfig, LatentForCausalLM
from ...model.checkpoint.load import hub_options, is_latent_checkpoint
from ...model.latents.exits import LatentExits
from ...model.latents.modules import StateScaler, set_state_scalers
from ...model.readable.codec import ChunkCodec

logger = logging.getLogger(__name__)

STREAM_NEW_TOKENS = 256
SAMPLED_EMBEDDINGS = 1024


def open_model(
    name: str | Path,
    for_base: dict[str, Any] | None = None,
    examples: Any = None,
    needs_latents: bool = False,
    **options: Any,
) -> LatentForCausalLM:
    """A latent checkpoint, a base model to wrap, or "tiny" for the random model of the generated tasks.

    The options `for_base` are left out for a latent checkpoint. The training `examples` decide tiny's vocabulary.
    With `needs_latents`, a checkpoint that has none gets them, as many as its trainer chooses.
    """
    wrapping = (for_base or {}) | options
    if name == TINY and not Path(name).exists():
        dtype = getattr(torch, wrapping.pop("dtype", "float32"))
        attention = wrapping.pop("attn_implementation", None)
        backbone, tokenizer = tiny_backbone(tasks_for(examples), attn_implementation=attention)
        return LatentForCausalLM.from_backbone(backbone.to(dtype), tokenizer, **wrapping)
    hub = hub_options(options)
    if not is_latent_checkpoint(name, hub):
        return LatentForCausalLM.from_backbone(name, **wrapping)
    if not needs_latents or "num_latent_steps" in options or LatentConfig.from_pretrained(name, **hub).num_latent_steps:
        return LatentForCausalLM.from_pretrained(name, **options)
    unset: dict[str, Any] = {"num_latent_steps": LatentConfig.num_latent_steps}
    model = LatentForCausalLM.from_pretrained(name, **options | unset)
    model.unset_fields = unset
    return model


def as_latent_model(model: PreTrainedModel | str | Path, examples: Any) -> LatentForCausalLM:
    if isinstance(model, str | Path):
        return open_model(model, examples=examples)
    return model if isinstance(model, LatentForCausalLM) else LatentForCausalLM.from_backbone(model)


def check_on_one_device(model: LatentForCausalLM) -> None:
    if len(devices := {str(weight.device) for weight in model.backbone.parameters()}) > 1:
        raise ValueError(
            f"the model is spread over {', '.join(sorted(devices))}, which cannot be trained; load it without "
            "device_map, and use FSDP if it does not fit on one device"
        )


def is_trained(model: LatentForCausalLM) -> bool:
    """Whether an earlier run has taught it to answer. Without latents, an older checkpoint shows that by its card."""
    if model.config.num_latent_steps:
        return model.config.latent_training is not None
    return model.config.prompt_format is not None and (model.config.familiar or model.model_card) is not None


def weight_spread(model: LatentForCausalLM) -> float:
    """Of the stored embeddings, which no quantizer changes. Some families scale them on their way in."""
    weight = model.backbone.get_input_embeddings().weight.detach()
    weight = weight.full_tensor() if isinstance(weight, DTensor) else weight
    return float(weight[:: 1 + len(weight) // SAMPLED_EMBEDDINGS].float().std())


def latent_modules(model: LatentForCausalLM) -> dict[str, Any]:
    """Those that depend on the way of training."""
    return {name: getattr(model, name) for name in ("thinker", "halt_head", "codec", "latent_exits")}


def fit_latent_modules(model: LatentForCausalLM, initial: dict[str, Any]) -> None:
    """Give a model the modules that its config has come to ask for: its `initial` ones if they fit, or new ones."""
    config, initial_exits = model.config, initial["latent_exits"]
    if config.is_readable != (model.codec is not None):
        if model.is_sharded:
            raise ValueError("a sharded model cannot change its latents; give resume_from_checkpoint in the arguments")
        model.thinker, model.halt_head, model.codec = initial["thinker"], initial["halt_head"], initial["codec"]
        if config.is_readable and model.thinker is not None:
            model.codec = ChunkCodec(len(model.thinker.start), config.vocab_size).to(model.device)
            model.thinker = model.halt_head = None
    thinker, halt_head = model.thinker, model.halt_head
    if thinker and halt_head and isinstance(thinker.scaler, StateScaler) != config.scales_states:
        set_state_scalers(thinker, halt_head, config.scales_states)
    if initial_exits is not None and model.latent_exits is not None and not model.latent_exits.fits(config):
        if model.is_sharded:
            raise ValueError(
                "a sharded model cannot change its latent exits; give resume_from_checkpoint in the arguments"
            )
        size = model.exit_gate(0).gate_proj.in_features
        tokens = None if model.codec is None else len(model.codec.vocabulary)
        exits = initial_exits if initial_exits.fits(config) else LatentExits(size, config, tokens)
        model.latent_exits = exits.to(model.device)


def forget_calibration(config: LatentConfig) -> None:
    if config.calibration is not None:
        logger.warning("training voids the calibration, so its thresholds are dropped; calibrate again afterwards")
        config.forget_calibration()
    if config.error_bound is not None:
        logger.warning("training voids the bound on errors, so no answer is marked unsure; calibrate again afterwards")
    config.error_bound, config.auto_by_halting = None, False


def fitting_new_tokens(encoded: Any, writes_chains: bool) -> int:
    """A limit on generated tokens that leaves room beyond the longest training target."""
    if not hasattr(encoded, "__len__"):
        return STREAM_NEW_TOKENS
    import pyarrow.compute as pc

    table = encoded.select_columns(["length", "prompt_ids", "answer_ids"]).with_format("arrow")[:]
    if writes_chains:
        longest = pc.max(pc.subtract(table["length"], pc.list_value_length(table["prompt_ids"]))).as_py()
        # A model may choose the longest wording for every step, which no single row does.
        longest += longest // 4
    else:
        longest = pc.max(pc.list_value_length(table["answer_ids"])).as_py()
    return longest + 8


def refuse_stock_hooks(kwargs: dict[str, Any]) -> None:
    for name, remedy in (
        ("compute_loss_func", "add a term with extra_losses"),
        ("model_init", "pass the model"),
        ("preprocess_logits_for_metrics", "compute_metrics gets the generated answers as text"),
    ):
        if kwargs.get(name) is not None:
            raise ValueError(f"{name} is not supported by LatentTrainer; {remedy}")


def check_given(
    model: LatentForCausalLM, tokenizer: PreTrainedTokenizerBase | None, peft_config: LoraConfig | None
) -> None:
    if tokenizer is None and model.tokenizer is None:
        raise ValueError("there is no tokenizer; pass processing_class, or give one to from_backbone")
    if peft_config is None and getattr(model.backbone, "is_quantized", False) and model.config.adapter_config is None:
        raise ValueError("a quantized base cannot be trained itself; pass peft_config")


def unset_fields(model: LatentForCausalLM) -> frozenset[str]:
    """The config fields that nobody has set since loading."""
    return frozenset(name for name, default in model.unset_fields.items() if getattr(model.config, name) == default)
