"""`plan_generation`: from the config, the options and the prompts to a frozen plan of what a call will do.

The function is pure, and holds every refusal, for `generate` and for continuous batching. An option is honoured, or
refused by name. An option that only buys speed may be turned off where it cannot, and the plan then has a notice.
"""

from collections.abc import Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor
from transformers import DynamicLayer, GenerationConfig

from ..backbone.structure import has_only_attention, supports_exits
from ..configuration_latent import LatentConfig
from ..exits.verify import MAX_VERIFY_OVERHEAD, extra_token_cost
from ..latents.layout import ReplyLayout
from ..latents.options import REASONING_OPTIONS, ReasoningOptions
from .prefix import check_reusable, is_plain_cache, prompt_mask, reusable_length
from .prompts import check_cue, check_left_padding, check_positions, plan_reply

# What stock `generate` writes when no option sets a limit.
DEFAULT_NEW_TOKENS = 20
NO_PROMPT = "generate needs a prompt: input_ids of shape [batch, tokens], with at least one token"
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
ONLY_VALUES: dict[str, list[Any]] = {
    "use_cache": [True],
    "cache_implementation": ["dynamic", "static"],
    "guidance_scale": [1],
    "num_beam_groups": [1],
}
# These can ask for any token, or ban every other, but one that skips has only the exit vocabulary to choose from.
STEERING = ("logits_processor", "prefix_allowed_tokens_fn", "sequence_bias", "suppress_tokens", "bad_words_ids")
# The fields of `GenerationConfig` that continuous batching honours. Its logits processors see no earlier tokens.
BATCHING_OPTIONS = {
    *("max_new_tokens", "max_length", "num_return_sequences", "bos_token_id", "eos_token_id", "pad_token_id"),
    *("do_sample", "temperature", "top_k", "top_p", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("suppress_tokens", "renormalize_logits", "remove_invalid_values"),
    *("compile_config", "disable_compile", "continuous_batching_config", "transformers_version", "_from_model_config"),
}
# These change how fast `generate` is, and not its tokens. The engine has its own cache, and makes no drafts.
SPEED_OPTIONS = (
    *("cache_implementation", "max_cache_len", "use_cache", "prefill_chunk_size"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size"),
)
GENERATION_FIELDS = tuple(vars(GenerationConfig()))


@dataclass(frozen=True)
class GenerationPlan:
    """What one call will do.

    Attributes:
        options: How it reasons and exits, after any option that cannot apply has been turned off.
        layout: The slots between the prompts and the first generated token.
        uses_backbone_generate: Whether the call is the backbone's own `generate`, with nothing added.
        prompt_positions: For each row, the positions that are used before its first generated token.
        max_new_tokens: The limit that the options set, if any. The position limit may end a row sooner.
        lookup_tokens: How many tokens prompt lookup may draft at a time.
        cached_tokens: How many tokens of the caller's cache are a prefix of the prompts; None if that is not checked.
        notices: Warnings about what was turned off.
    """

    options: ReasoningOptions
    layout: ReplyLayout
    uses_backbone_generate: bool = False
    prompt_positions: tuple[int, ...] = ()
    max_new_tokens: int | None = None
    lookup_tokens: int = 0
    cached_tokens: int | None = None
    notices: tuple[str, ...] = ()

    @property
    def drafts(self) -> bool:
        return self.options.early_exit == "verified" or self.lookup_tokens > 0

    def _changed(self, notice: str, **options: Any) -> "GenerationPlan":
        return replace(self, options=replace(self.options, **options), notices=(*self.notices, notice))

    def _without_drafts(self, reason: str) -> "GenerationPlan":
        early_exit = "off" if self.options.early_exit == "verified" else self.options.early_exit
        return replace(self._changed(f"{reason}; decoding at full depth", early_exit=early_exit), lookup_tokens=0)


def plan_generation(
    config: LatentConfig,
    generation: GenerationConfig,
    given: Mapping[str, Any],
    ids: Tensor | None,
    *,
    engine: Literal["generate", "batching"] = "generate",
    is_sharded: bool = False,
    has_exit_vocab: bool = False,
    follows_latents: bool = False,
) -> GenerationPlan:
    """Plan a call on the prompts `ids` `[B, P]`.

    Continuous batching plans each request alone, and at its start a call without `ids`.
    `given` are the call's keyword arguments, and `generation` the stock options, with those and all defaults.
    A chain that `follows_latents`, under "auto", takes the static token step that they have compiled.
    """
    mask = given.get("attention_mask")
    if engine == "batching":
        _check_batching(config, generation, given, ids)
    if ids is not None and not ids.numel() and given.get("inputs_embeds") is None:
        raise ValueError(NO_PROMPT)
    check_left_padding(ids, mask)
    if given.get("token_type_ids") is not None and bool(given["token_type_ids"].any()):
        raise ValueError("token_type_ids is not supported; leave it out")
    plan = GenerationPlan(*plan_reply(config, ReasoningOptions.resolve(config, given), ids))
    if engine == "batching":
        plan = _at_full_depth(plan, generation, given)
        if ids is None:
            return plan
    else:
        plan = _without_uncalibrated_skipping(plan, config, given)
        if not (follows_latents and generation.cache_implementation == "static"):
            plan = replace(plan, uses_backbone_generate=_is_plain_generation(plan, config, generation, given, ids))
        plan = _plan_cache(plan, generation, given, ids)
        if plan.uses_backbone_generate:
            return plan
        _check_stock_options(generation, given)
    if ids is None or ids.ndim != 2 or not ids.numel():
        raise ValueError(NO_PROMPT)
    check_left_padding(ids, mask, generation.pad_token_id)
    check_cue(config, plan.options)
    plan = _plan_lengths(plan, config, generation, ids, mask)
    if engine == "generate":
        plan = replace(plan, lookup_tokens=_lookup_tokens(plan, config, generation))
        _check_model(plan, config, generation, is_sharded)
        plan = _plan_exits(plan, config, generation, given, len(ids), has_exit_vocab)
    return plan


def changed_options(generation: GenerationConfig) -> dict[str, Any]:
    """The stock options that are neither at their default nor turned off."""
    defaults = GenerationConfig._get_default_generation_params()
    return {
        name: value
        for name in GENERATION_FIELDS
        if (value := getattr(generation, name)) not in (None, defaults.get(name)) and (value or defaults.get(name))
    }


def _check_batching(
    config: LatentConfig, generation: GenerationConfig, given: Mapping[str, Any], ids: Tensor | None
) -> None:
    refused = sorted(given.keys() - {*REASONING_OPTIONS, *GENERATION_FIELDS})
    refused += [name for name in ("latent_hook", "latent_exit_threshold") if given.get(name) is not None]
    if given.get("early_exit") == "skip":
        refused.append("early_exit='skip'")
    if config.is_readable and (given.get("reasoning") or config.reasoning) != "explicit":
        refused.append("readable latents")
    changed = changed_options(generation)
    refused += [
        f"{name}={value!r}" for name, value in changed.items() if name not in (*BATCHING_OPTIONS, *SPEED_OPTIONS)
    ]
    if refused:
        raise ValueError(f"continuous batching cannot honour {', '.join(refused)}; leave that out, or use generate")
    if ids is not None and not (ids.numel() and 0 <= ids.min() <= ids.max() < config.vocab_size):
        raise ValueError(f"a prompt needs at least one token, and only ids from 0 to {config.vocab_size - 1}")


def _at_full_depth(plan: GenerationPlan, generation: GenerationConfig, given: Mapping[str, Any]) -> GenerationPlan:
    if unused := [name for name in changed_options(generation) if name in SPEED_OPTIONS]:
        plan = plan._changed(f"continuous batching gives the same tokens without {', '.join(unused)}")
    if given.get("early_exit") == "verified":
        plan = plan._without_drafts("continuous batching makes no drafts")
    return replace(plan, options=replace(plan.options, early_exit="off", latent_exit_threshold=None))


def _without_uncalibrated_skipping(
    plan: GenerationPlan, config: LatentConfig, given: Mapping[str, Any]
) -> GenerationPlan:
    """A calibration's bound was measured on the config's way of reasoning, so another way does not skip by default."""
    skips_by_default = plan.options.early_exit == "skip" and config.calibration and given.get("early_exit") is None
    if skips_by_default and plan.options.reasoning != config.reasoning:
        return replace(plan, options=replace(plan.options, early_exit="off"))
    return plan


def _plan_cache(
    plan: GenerationPlan, generation: GenerationConfig, given: Mapping[str, Any], ids: Tensor | None
) -> GenerationPlan:
    check_reusable(cache := given.get("cache"))
    mask = given.get("attention_mask")
    # Transformers also takes only the new tokens, with a mask that covers the cached ones too.
    if not is_plain_cache(cache) or ids is None or ids.ndim != 2 or (mask is not None and mask.shape != ids.shape):
        return plan
    # The backbone's own `generate` wants a row of the cache for each beam or sample.
    copies = max(generation.num_beams, generation.num_return_sequences) if plan.uses_backbone_generate else 1
    return replace(plan, cached_tokens=reusable_length(cache, ids, prompt_mask(ids, mask, generation), copies))


def _is_plain_generation(
    plan: GenerationPlan,
    config: LatentConfig,
    generation: GenerationConfig,
    given: Mapping[str, Any],
    ids: Tensor | None,
) -> bool:
    """Whether the backbone's own `generate` can do the call, and would do it no worse."""
    adds_nothing = plan.options.reasoning == "explicit" or not (config.num_latent_steps or config.cue)
    if not adds_nothing or plan.options.early_exit != "off":
        return False
    if ids is None or given.get("cache") is not None or generation.cache_implementation or _refused(generation, given):
        return True
    # The stock lookup takes one row, and drafts whether or not that pays.
    if generation.prompt_lookup_num_tokens and has_only_attention(config):
        return False
    # Past its limit, a backbone with a table of positions would crash. One with rotary positions just goes on.
    if config.position_limit is None or getattr(config.get_text_config(), "rope_parameters", None):
        return True
    if generation.max_new_tokens is None and generation.max_length is not None:
        return generation.max_length <= config.position_limit + 1
    return ids.shape[1] + (generation.max_new_tokens or DEFAULT_NEW_TOKENS) <= config.position_limit + 1


def _refused(generation: GenerationConfig, given: Mapping[str, Any]) -> list[str]:
    refused = [name for name in REFUSED_ARGUMENTS if given.get(name) is not None]
    refused += [name for name in REFUSED_OPTIONS if getattr(generation, name, None)]
    for name, allowed in ONLY_VALUES.items():
        if (value := getattr(generation, name, None)) not in (None, *allowed):
            refused.append(f"{name}={value!r}")
    return refused


def _check_stock_options(generation: GenerationConfig, given: Mapping[str, Any]) -> None:
    if refused := _refused(generation, given):
        raise ValueError(
            f"{', '.join(refused)} cannot be used with latents or exits; leave it out, or pass "
            "reasoning='explicit' and early_exit='off'"
        )
    cache = given.get("cache")
    if generation.cache_implementation == "static" and (generation.num_beams > 1 or cache is not None):
        raise ValueError("cache_implementation='static' cannot be used with num_beams or a given cache; leave one out")
    if cache is not None and not is_plain_cache(cache):
        raise ValueError(f"cache is a {type(cache).__name__}, but must be a DynamicCache that is not offloaded")


def _plan_lengths(
    plan: GenerationPlan, config: LatentConfig, generation: GenerationConfig, ids: Tensor, mask: Tensor | None
) -> GenerationPlan:
    if mask is not None and mask.shape != ids.shape:
        raise ValueError(f"attention_mask has shape {list(mask.shape)}, but input_ids has {list(ids.shape)}")
    lengths = [ids.shape[1]] * len(ids) if mask is None else mask.sum(1).long().tolist()
    positions = tuple(length + len(plan.layout.slots()) for length in lengths)
    check_positions(config, max(positions), "the prompt, latents and cue", "shorten the prompt")
    if generation.max_new_tokens is not None and generation.max_new_tokens < 1:
        raise ValueError(f"max_new_tokens is {generation.max_new_tokens}, but must be 1 or more")
    return replace(plan, prompt_positions=positions, max_new_tokens=_max_new_tokens(plan, generation, ids.shape[1]))


def _max_new_tokens(plan: GenerationPlan, generation: GenerationConfig, width: int) -> int | None:
    if generation.max_new_tokens is not None or generation.max_length is None:
        return generation.max_new_tokens
    returned = width + len(plan.layout.opener) + len(plan.layout.closer)
    if generation.max_length <= returned:
        raise ValueError(
            f"max_length is {generation.max_length}, but the prompt already has {returned} tokens; set max_new_tokens"
        )
    return generation.max_length - returned


def _lookup_tokens(plan: GenerationPlan, config: LatentConfig, generation: GenerationConfig) -> int:
    if generation.prompt_lookup_num_tokens is None:
        return 0
    for name in ("prompt_lookup_num_tokens", "max_matching_ngram_size"):
        if (value := getattr(generation, name)) is not None and (type(value) is not int or value < 1):
            raise ValueError(f"{name} is {value!r}, but must be a whole number, 1 or more")
    if plan.options.early_exit == "skip" or generation.cache_implementation == "static":
        raise ValueError(
            "prompt_lookup_num_tokens cannot be used with early_exit='skip' or a static cache; leave one out"
        )
    if not has_only_attention(config):
        raise ValueError(
            "prompt_lookup_num_tokens needs plain attention in every layer to take a wrong draft back, which "
            f"{config.text_config.model_type} lacks; leave it out"
        )
    return generation.prompt_lookup_num_tokens


def _check_model(plan: GenerationPlan, config: LatentConfig, generation: GenerationConfig, is_sharded: bool) -> None:
    options, family = plan.options, config.text_config.model_type
    if is_sharded and (options.early_exit != "off" or options.latent_exit_threshold is not None or plan.lookup_tokens):
        raise ValueError(
            "early_exit, latent_exit_threshold and prompt lookup cannot be used while the model is "
            "sharded, because every rank must run the same layers; save the model and load it in one process"
        )
    if options.early_exit != "off" and not supports_exits(config):
        raise ValueError(
            "early_exit needs attention in every layer, with keys and values of its own and no per-layer inputs, "
            f"which {family} lacks"
        )
    if generation.cache_implementation == "static" and not has_only_attention(config):
        raise ValueError(
            f"cache_implementation='static' needs plain attention in every layer, which {family} lacks; leave it out"
        )
    if generation.cache_implementation == "static" and plan.layout.is_readable:
        raise ValueError("cache_implementation='static' cannot be used with readable latents; leave it out")
    if plan.layout.is_readable and generation.do_sample and generation.num_beams > 1:
        raise ValueError("readable latents cannot be sampled in a beam search; leave out do_sample or num_beams")


def _plan_exits(
    plan: GenerationPlan,
    config: LatentConfig,
    generation: GenerationConfig,
    given: Mapping[str, Any],
    rows: int,
    has_exit_vocab: bool,
) -> GenerationPlan:
    """Turn off the exits and drafts that cannot work in this call, or would only slow it down."""
    has_exits = plan.options.early_exit != "off" or plan.options.latent_exit_threshold is not None
    if generation.cache_implementation == "static" and has_exits:
        notice = "a static cache's step is one fixed graph, which has no exits; decoding at full depth"
        plan = plan._changed(notice, early_exit="off", latent_exit_threshold=None)
    if plan.layout.is_readable and generation.do_sample and plan.options.latent_exit_threshold is not None:
        notice = "an exit would change the probabilities of sampled thoughts; thinking at full depth"
        plan = plan._changed(notice, latent_exit_threshold=None)
    is_large = extra_token_cost(rows * generation.num_return_sequences) > MAX_VERIFY_OVERHEAD
    if plan.drafts and (is_large or generation.num_beams > 1):
        plan = plan._without_drafts("drafts do not pay in a beam search or in so large a batch")
    cache = given.get("cache")
    if plan.drafts and cache is not None and any(type(layer) is not DynamicLayer for layer in cache.layers):
        plan = plan._without_drafts("a given cache with a sliding window cannot take a rejected draft back")
    if plan.options.early_exit == "off" or config.exit_vocab_size is None:
        return plan
    if not has_exit_vocab:
        return plan._changed("exit_vocab_size has no effect until the exits are trained with it")
    steering = [name for name in STEERING if _is_set(given.get(name, getattr(generation, name, None)))]
    if steering and plan.options.early_exit == "skip":
        notice = f"{steering[0]} may need tokens outside the exit vocabulary; decoding at full depth"
        return plan._changed(notice, early_exit="off")
    return plan


def _is_set(value: object) -> bool:
    return len(value) > 0 if isinstance(value, Sized) else value is not None
