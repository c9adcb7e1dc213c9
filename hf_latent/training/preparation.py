"""Fitting a model to a training run: its adapters, prompt format, way of reasoning and generation settings."""

import logging
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..data.summary import no_steps_notice
from ..data.tiny import TINY, tasks_for, tiny_backbone
from ..model import LatentConfig, LatentForCausalLM
from ..model.checkpoint_load import HUB_OPTIONS, is_latent_checkpoint
from ..model.configuration_latent import DEFAULT_CUE
from ..model.prompts import BARE_MARK, adopt_tokenizer
from .objective import Objective

logger = logging.getLogger(__name__)

# How many rows decide the prompt format and whether there are chains.
SAMPLE_ROWS = 1000
STREAM_NEW_TOKENS = 256
TRAINED_HALT_THRESHOLD = 0.5


def open_model(
    name: str | Path, for_base: dict[str, Any] | None = None, examples: Any = None, **options: Any
) -> LatentForCausalLM:
    """A latent checkpoint, a base model to wrap, or "tiny" for the random model of the generated tasks.

    The options `for_base` are left out for a latent checkpoint. The training `examples` decide tiny's vocabulary.
    """
    wrapping = (for_base or {}) | options
    if name == TINY and not Path(name).exists():
        dtype = getattr(torch, wrapping.pop("dtype", "float32"))
        attention = wrapping.pop("attn_implementation", None)
        backbone, tokenizer = tiny_backbone(tasks_for(examples), attn_implementation=attention)
        return LatentForCausalLM.from_backbone(backbone.to(dtype), tokenizer, **wrapping)
    hub = {key: options[key] for key in HUB_OPTIONS if key in options}
    if is_latent_checkpoint(name, hub):
        return LatentForCausalLM.from_pretrained(name, **options)
    return LatentForCausalLM.from_backbone(name, **wrapping)


def as_latent_model(model: Any, tokenizer: Any, peft_config: Any, examples: Any) -> LatentForCausalLM:
    if isinstance(model, str | Path):
        model = open_model(model, examples=examples)
    elif not isinstance(model, LatentForCausalLM):
        model = LatentForCausalLM.from_backbone(model)
    if tokenizer is None and model.tokenizer is None:
        raise ValueError("there is no tokenizer; pass processing_class, or give one to from_backbone")
    if len(devices := {str(weight.device) for weight in model.backbone.parameters()}) > 1:
        raise ValueError(
            f"the model is spread over {', '.join(sorted(devices))}, which cannot be trained; load it without "
            "device_map, and use FSDP if it does not fit on one device"
        )
    if peft_config is None and getattr(model.backbone, "is_quantized", False) and model.config.adapter_config is None:
        raise ValueError("a quantized base cannot be trained itself; pass peft_config")
    return model


def fit_to_run(
    model: LatentForCausalLM, tokenizer: Any, objective: Objective, examples: Any, cue_is_open: bool
) -> None:
    config, rows = model.config, [] if examples is None else list(islice(examples, SAMPLE_ROWS))
    if rows:
        is_chat = not isinstance(rows[0]["prompt"], str)
        if is_chat and config.prompt_format == "text":
            raise ValueError(
                "the rows are chats, but this model takes bare questions; set prompt_format='chat', and pass the base "
                "model's tokenizer as processing_class"
            )
        config.prompt_format = config.prompt_format or ("chat" if is_chat else "text")
        has_steps = any(row["steps"] for row in rows) or (hasattr(examples, "__len__") and any(examples["steps"]))
        _choose_reasoning(config, objective, has_steps)
        if config.num_latent_steps and not has_steps:
            logger.warning(no_steps_notice(rows[0]))
    tokenizer = model.tokenizer if tokenizer is None else tokenizer
    model.tokenizer = adopt_tokenizer(config, model.generation_config, tokenizer, cue_is_open)
    if config.prompt_format == "chat" and BARE_MARK in model.tokenizer.chat_template:
        logger.warning("the tokenizer has no chat template of its own, so messages are joined without their roles")
    # Trainer would set this too, with a warning that no user can act on.
    config.get_text_config().pad_token_id = model.tokenizer.pad_token_id


def take_open_settings(model: LatentForCausalLM) -> set[str]:
    """The settings of a new model that nobody has chosen. Only its first trainer may fit them to the rows."""
    names, model.open_settings = model.open_settings, {}
    return {name for name, default in names.items() if getattr(model.config, name) == default}


def dropout_rates(backbone: nn.Module) -> dict[tuple[nn.Module, str], float]:
    """The backbone's own rates, by the module and attribute that hold each. LoRA's are not among them."""
    rates: dict[tuple[nn.Module, str], float] = {}
    for name, module in backbone.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            rates[module, "p"] = module.p
        # Attention often keeps its rate as a number.
        rates |= {(module, k): v for k, v in vars(module).items() if k.endswith("dropout") and isinstance(v, float)}
    return rates


def _choose_reasoning(config: LatentConfig, objective: Objective, has_steps: bool) -> None:
    """The checkpoint answers, by default, in the way that this run trains."""
    answers = objective.taught & {"latent", "mixed"}
    if "explicit" in objective.taught and has_steps and not (config.num_latent_steps and answers):
        config.reasoning = "explicit"
        if config.cue is None and config.cue_ids is None:
            config.cue = DEFAULT_CUE
    elif answers:
        if config.reasoning == "explicit":
            logger.warning("this run trains answers after latents, so config.reasoning is no longer 'explicit'")
        config.reasoning = "mixed" if "mixed" in answers else "latent"
    elif not has_steps and any(
        term.needs != "exits" for name, term in objective.terms.items() if name not in objective.extras
    ):
        raise ValueError("answer_weight is 0 and no row has steps, so there is nothing to learn from")


def record_latent_training(config: LatentConfig, objective: Objective) -> None:
    """Note how the latents are trained. Teacher forcing turns halting on, unless the user has set a threshold."""
    if not objective.thinks:
        return
    config.latent_training, config.tokens_per_latent = objective.args.latent_training, objective.args.tokens_per_latent
    halts = config.latent_training == "teacher_forced" and "halt" in objective.terms
    threshold = TRAINED_HALT_THRESHOLD if halts else None
    if config.calibration is None and config.halt_threshold == config.trained_halt_threshold:
        config.halt_threshold = threshold
    config.trained_halt_threshold = threshold


def forget_calibration(config: LatentConfig) -> None:
    if config.calibration is not None:
        logger.warning("training voids the calibration, so its thresholds are dropped; calibrate again afterwards")
        config.forget_calibration()


def fitting_new_tokens(encoded: Any, writes_chains: bool) -> int:
    """A limit on generated tokens that leaves room beyond the longest training target."""
    if not hasattr(encoded, "__len__"):
        return STREAM_NEW_TOKENS
    import pyarrow.compute as pc

    table = encoded.select_columns(["length", "prompt_ids", "answer_ids"]).with_format("arrow")[:]
    if writes_chains:
        longest = pc.max(pc.subtract(table["length"], pc.list_value_length(table["prompt_ids"]))).as_py()
    else:
        longest = pc.max(pc.list_value_length(table["answer_ids"])).as_py()
    return longest + 8
