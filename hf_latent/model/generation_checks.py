"""Which options of stock `generate` work with latents and exits. Every other is refused here by name."""

from collections.abc import Sized
from typing import Any

from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import logging

from .backbone import has_only_attention, supports_exits
from .exit_verify import DEAREST_WIDENING, widening_cost
from .generation_prompts import check_cue, check_left_padding
from .latent_pass import Settings

logger = logging.get_logger("transformers.hf_latent")

# Each of these would bypass the latents or the gates, or report on only some of the passes.
REFUSED_ARGUMENTS = ("inputs_embeds", "position_ids", "past_key_values", "assistant_model", "custom_generate")
REFUSED_OPTIONS = (
    "assistant_early_exit",
    "constraints",
    "dola_layers",
    "force_words_ids",
    "output_attentions",
    "output_hidden_states",
    "penalty_alpha",
    "prefill_chunk_size",
    "token_healing",
    "use_mtp",
)
NO_PROMPT = "generate needs a prompt: input_ids of shape [batch, tokens], with at least one token"
ONLY_VALUES: dict[str, list[Any]] = {
    "use_cache": [True],
    "cache_implementation": ["dynamic", "static"],
    "guidance_scale": [1],
    "num_beam_groups": [1],
}
# These can ask for any token, or ban every other, but one that skips has only the exit vocabulary to choose from.
STEERING = ("logits_processor", "prefix_allowed_tokens_fn", "sequence_bias", "suppress_tokens", "bad_words_ids")


def check_request(
    model: PreTrainedModel, ids: Tensor | None, settings: Settings, options: GenerationConfig, kwargs: dict[str, Any]
) -> None:
    if refused := refused_options(options, kwargs):
        raise ValueError(
            f"{', '.join(refused)} cannot be used with latents or exits; leave it out, or pass "
            "reasoning='explicit' and early_exit='off'"
        )
    if ids is None or ids.ndim != 2 or not ids.numel():
        raise ValueError(NO_PROMPT)
    check_left_padding(ids, kwargs.get("attention_mask"), options.pad_token_id)
    check_cue(model.config, settings)
    uneven = (settings.latent_exit_threshold, options.prompt_lookup_num_tokens)
    if model.is_sharded and (settings.early_exit != "off" or any(value is not None for value in uneven)):
        raise ValueError(
            "early_exit, latent_exit_threshold and prompt lookup cannot be used while the model is "
            "sharded, because every rank must run the same layers; save the model and load it in one process"
        )
    if settings.early_exit != "off" and not supports_exits(model.config):
        raise ValueError(
            "early_exit needs attention in every layer, with keys and values of its own and no per-layer inputs, "
            f"which {model.backbone.config.model_type} lacks"
        )
    if options.cache_implementation == "static":
        _check_static(model, settings, options, kwargs)
    if options.prompt_lookup_num_tokens is not None:
        _check_lookup(model, settings, options)
    is_wide = widening_cost(len(ids) * options.num_return_sequences) > DEAREST_WIDENING
    if (settings.early_exit == "verified" or options.prompt_lookup_num_tokens) and (is_wide or options.num_beams > 1):
        logger.warning_once("drafts do not pay in a beam search or in so large a batch; decoding at full depth")
        stop_drafting(settings, options)
    if settings.early_exit != "off" and model.config.exit_vocab_size is not None:
        _check_exit_vocab(model, settings, options, kwargs)


def stop_drafting(settings: Settings, options: GenerationConfig) -> None:
    settings.early_exit, options.prompt_lookup_num_tokens = settings.early_exit.replace("verified", "off"), None


def _check_lookup(model: PreTrainedModel, settings: Settings, options: GenerationConfig) -> None:
    for name in ("prompt_lookup_num_tokens", "max_matching_ngram_size"):
        if (value := getattr(options, name)) is not None and (type(value) is not int or value < 1):
            raise ValueError(f"{name} is {value!r}, but must be a whole number, 1 or more")
    if settings.early_exit == "skip" or options.cache_implementation == "static":
        raise ValueError(
            "prompt_lookup_num_tokens cannot be used with early_exit='skip' or a static cache; leave one out"
        )
    if not has_only_attention(model.config):
        raise ValueError(
            "prompt_lookup_num_tokens needs plain attention in every layer to take a wrong draft back, which "
            f"{model.backbone.config.model_type} lacks; leave it out"
        )


def _check_exit_vocab(
    model: PreTrainedModel, settings: Settings, options: GenerationConfig, kwargs: dict[str, Any]
) -> None:
    steering = [name for name in STEERING if _is_set(kwargs.get(name, getattr(options, name, None)))]
    if model.exit_vocab.ranking is None:
        logger.warning_once("exit_vocab_size has no effect until the exits are trained with it")
    elif steering and settings.early_exit == "skip":
        logger.warning_once(f"{steering[0]} may need tokens outside the exit vocabulary; decoding at full depth")
        settings.early_exit = "off"


def _check_static(
    model: PreTrainedModel, settings: Settings, options: GenerationConfig, kwargs: dict[str, Any]
) -> None:
    if not has_only_attention(model.config):
        raise ValueError(
            "cache_implementation='static' needs plain attention in every layer, which "
            f"{model.backbone.config.model_type} lacks; leave it out"
        )
    if options.num_beams > 1 or kwargs.get("cache") is not None:
        raise ValueError("cache_implementation='static' cannot be used with num_beams or a given cache; leave one out")
    if settings.early_exit != "off" or settings.latent_exit_threshold is not None:
        logger.warning_once("a static cache's step is one fixed graph, which has no exits; decoding at full depth")
        settings.early_exit, settings.latent_exit_threshold = "off", None


def refused_options(options: GenerationConfig, kwargs: dict[str, Any]) -> list[str]:
    refused = [name for name in REFUSED_ARGUMENTS if kwargs.get(name) is not None]
    refused += [name for name in REFUSED_OPTIONS if getattr(options, name, None)]
    for name, allowed in ONLY_VALUES.items():
        if (value := getattr(options, name, None)) not in (None, *allowed):
            refused.append(f"{name}={value!r}")
    return refused


def _is_set(value: Any) -> bool:
    return len(value) > 0 if isinstance(value, Sized) else value is not None
