"""Stock `generate`, with latents and exits. Every option either works or is refused here by name."""

import inspect
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, StoppingCriteriaList
from transformers.utils import ModelOutput, logging

from .backbone import supports_exits
from .generation_prompts import check_cue, check_left_padding, prepare_reply
from .generation_state import Decoding
from .latent_pass import SETTINGS, Settings

logger = logging.get_logger("transformers.hf_latent")

# Each of these would bypass the latents or the gates, or report on only some of the passes.
REFUSED_ARGUMENTS = ("inputs_embeds", "position_ids", "cache", "past_key_values", "assistant_model", "custom_generate")
REFUSED_OPTIONS = (
    "assistant_early_exit",
    "constraints",
    "dola_layers",
    "force_words_ids",
    "output_attentions",
    "output_hidden_states",
    "penalty_alpha",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "token_healing",
    "use_mtp",
)
NO_PROMPT = "generate needs a prompt: input_ids of shape [batch, tokens], with at least one token"
ONLY_VALUES = {"use_cache": True, "cache_implementation": "dynamic", "guidance_scale": 1, "num_beam_groups": 1}
# These can ask for any token, or ban every other, but one that skips has only the exit vocabulary to choose from.
STEERING = ("logits_processor", "prefix_allowed_tokens_fn", "sequence_bias", "suppress_tokens", "bad_words_ids")


@dataclass
class LatentGenerateOutput(ModelOutput):
    """The stock outputs, plus `latent_states` `[B, N, D]`, `latent_counts` `[B]` and `exit_depths` `[B, new]`."""

    sequences: Tensor | None = None
    sequences_scores: Tensor | None = None
    scores: tuple[Tensor, ...] | None = None
    logits: tuple[Tensor, ...] | None = None
    beam_indices: Tensor | None = None
    attentions: Any = None
    hidden_states: Any = None
    cache: Any = None
    latent_states: Tensor | None = None
    latent_counts: Tensor | None = None
    exit_depths: Tensor | None = None


class LatentGenerationMixin(GenerationMixin):
    @torch.no_grad()
    def generate(
        self, inputs: Tensor | None = None, generation_config: GenerationConfig | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Stock `generate`, with latents and exits.

        Args:
            inputs: `[B, P]`, the prompts, padded on the left. Also taken as `input_ids`.
            generation_config: As in Transformers.
            **kwargs: The stock options, and these, whose defaults come from the config: `reasoning`,
                `num_latent_steps`, `latent_iterations`, `halt_threshold`, `early_exit`, `exit_threshold` and
                `skip_min_probability`. `latent_hook(step, z)` may return a replacement for latent `z` `[B, D]`.

        Returns:
            The prompts and the new tokens `[B, P + new]`, or with `return_dict_in_generate` a `LatentGenerateOutput`.
        """
        kwargs |= zip(list(inspect.signature(GenerationMixin.generate).parameters)[3:], args, strict=False)
        for name in SETTINGS:
            if hasattr(generation_config, name):
                kwargs.setdefault(name, getattr(generation_config, name))
        chose_exits, settings = kwargs.get("early_exit") is not None, Settings.pop_from(kwargs, self.config)
        ids, mask = kwargs.pop("input_ids", inputs), kwargs.get("attention_mask")
        if ids is not None and not ids.numel() and kwargs.get("inputs_embeds") is None:
            raise ValueError(NO_PROMPT)
        check_left_padding(ids, mask)
        if (types := kwargs.pop("token_type_ids", None)) is not None and bool(types.any()):
            raise ValueError("token_type_ids is not supported; leave it out")
        opener = prepare_reply(self.config, settings, ids) if ids is not None and ids.ndim == 2 else []
        is_calibrated_skip = settings.early_exit == "skip" and self.config.calibration and not chose_exits
        if is_calibrated_skip and settings.reasoning != self.config.reasoning:
            # The bound was measured on the other way of reasoning.
            settings.early_exit = "off"
        is_plain = self.thinker is None and not self.config.cue
        options = self._options(generation_config, kwargs)
        is_stock = (settings.reasoning == "explicit" or is_plain) and settings.early_exit == "off"
        if is_stock and (_refused(options, kwargs) or not self._may_run_out_of_positions(ids, options)):
            output = self.backbone.generate(ids, generation_config, **kwargs)
            return output if isinstance(output, Tensor) else self._without_latents(output, ids)

        self._check_request(ids, settings, options, kwargs)
        prompt_length, visible_cue = ids.shape[1], settings.cue_ids(self.config) if self.config.think_close_ids else []
        if opener or visible_cue:
            ids = _with_thinking_tags(ids, opener + visible_cue, kwargs)
        eos_ids = [] if options.eos_token_id is None else torch.tensor(options.eos_token_id).view(-1).tolist()
        decoding = Decoding(self, settings, len(visible_cue), options.max_new_tokens or options.max_length, eos_ids)
        pad_ids = [] if options.pad_token_id is None else [options.pad_token_id]
        limit = decoding.limit_criterion(ids, kwargs.get("attention_mask"), can_pad=bool(eos_ids + pad_ids))
        if limit is not None:
            kwargs["stopping_criteria"] = StoppingCriteriaList([*(kwargs.get("stopping_criteria") or ()), limit])
        output = super().generate(ids, generation_config, decoding=decoding, **kwargs)
        if limit is not None:
            limit.warn_if_cut(output if isinstance(output, Tensor) else output.sequences, eos_ids + pad_ids)
        return output if isinstance(output, Tensor) else _with_latents(output, decoding, prompt_length, ids.shape[1])

    def _may_run_out_of_positions(self, ids: Tensor | None, options: GenerationConfig) -> bool:
        """Past its limit, a backbone with a table of positions would crash. One that rotates just goes on."""
        limit = self.config.position_limit
        if ids is None or limit is None or getattr(self.config.get_text_config(), "rope_parameters", None):
            return False
        return (ids.shape[1] + options.max_new_tokens if options.max_new_tokens else options.max_length) > limit + 1

    def _options(self, generation_config: GenerationConfig | None, kwargs: dict[str, Any]) -> GenerationConfig:
        options, _ = self._prepare_generation_config(generation_config)
        for name, value in kwargs.items():
            if hasattr(options, name):
                setattr(options, name, value)
        return options

    def _check_request(
        self, ids: Tensor | None, settings: Settings, options: GenerationConfig, kwargs: dict[str, Any]
    ) -> None:
        if refused := _refused(options, kwargs):
            raise ValueError(
                f"{', '.join(refused)} cannot be used with latents or exits; leave it out, or pass "
                "reasoning='explicit' and early_exit='off'"
            )
        if ids is None or ids.ndim != 2 or not ids.numel():
            raise ValueError(NO_PROMPT)
        check_left_padding(ids, kwargs.get("attention_mask"), options.pad_token_id)
        check_cue(self.config, settings)
        if self.is_sharded and (settings.early_exit != "off" or settings.halt_threshold is not None):
            raise ValueError(
                "early_exit and halt_threshold cannot be used while the model is sharded, because every rank must "
                "run the same layers; save the model and load it in one process"
            )
        if settings.early_exit != "off" and not supports_exits(self.config):
            raise ValueError(
                "early_exit needs attention in every layer, with keys and values of its own and no per-layer inputs, "
                f"which {self.backbone.config.model_type} lacks"
            )
        if settings.early_exit == "verified" and max(len(ids), options.num_beams, options.num_return_sequences) > 1:
            logger.warning_once("early_exit='verified' gains only on one sequence at a time; decoding at full depth")
            settings.early_exit = "off"
        if settings.early_exit != "off" and self.config.exit_vocab_size is not None:
            self._check_exit_vocab(settings, options, kwargs)

    def _check_exit_vocab(self, settings: Settings, options: GenerationConfig, kwargs: dict[str, Any]) -> None:
        steering = [name for name in STEERING if _is_set(kwargs.get(name, getattr(options, name, None)))]
        if self.exit_vocab.ranking is None:
            logger.warning_once("exit_vocab_size has no effect until the exits are trained with it")
        elif steering and settings.early_exit == "skip":
            logger.warning_once(f"{steering[0]} may need tokens outside the exit vocabulary; decoding at full depth")
            settings.early_exit = "off"

    def _without_latents(self, output: ModelOutput, ids: Tensor | None) -> LatentGenerateOutput:
        tokens = output.sequences[:, 0 if ids is None else ids.shape[1] :]
        return LatentGenerateOutput(
            **output,
            latent_states=self.get_input_embeddings()(tokens[:, :0]),
            latent_counts=tokens.new_zeros(len(tokens)),
            exit_depths=torch.full_like(tokens, len(self.exit_gates)),
        )

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("continuous batching bypasses generate and would skip the latents; turn it off")

    generate_batch = continuous_batching_context_manager = init_continuous_batching


def _refused(options: GenerationConfig, kwargs: dict[str, Any]) -> list[str]:
    refused = [name for name in REFUSED_ARGUMENTS if kwargs.get(name) is not None]
    refused += [name for name in REFUSED_OPTIONS if getattr(options, name, None)]
    for name, allowed in ONLY_VALUES.items():
        if (value := getattr(options, name, None)) not in (None, allowed):
            refused.append(f"{name}={value!r}")
    return refused


def _is_set(value: Any) -> bool:
    return len(value) > 0 if isinstance(value, Sized) else value is not None


def _with_thinking_tags(ids: Tensor, tag_ids: list[int], kwargs: dict[str, Any]) -> Tensor:
    """Append the opener and the cue, and update the mask and streamer in `kwargs`, so that parsers see the tags."""
    tags = ids.new_tensor(tag_ids)
    if kwargs.get("attention_mask") is not None:
        kwargs["attention_mask"] = nn.functional.pad(kwargs["attention_mask"], (0, len(tags)), value=1)
    if kwargs.get("streamer") is not None:
        kwargs["streamer"] = _TagStreamer(kwargs["streamer"], ids.shape[1])
    return torch.cat([ids, tags.expand(len(ids), -1)], dim=1)


class _TagStreamer:
    """Streams the tags as new tokens, although the stock loop takes them for part of the prompt."""

    def __init__(self, streamer: Any, prompt_length: int) -> None:
        self.streamer, self.prompt_length, self.end = streamer, prompt_length, streamer.end

    def put(self, value: Tensor) -> None:
        pieces = (
            [value[:, : self.prompt_length], *value[:, self.prompt_length :].unbind(1)] if value.ndim == 2 else [value]
        )
        for piece in pieces:
            self.streamer.put(piece)


def _with_latents(output: ModelOutput, decoding: Decoding, prompt_length: int, fed_length: int) -> LatentGenerateOutput:
    if decoding.verifier is not None:
        decoding.verifier.roll_back()
    tokens = output.sequences[:, fed_length:]
    sources = torch.arange(len(tokens), device=tokens.device)[:, None].expand_as(tokens)
    if "beam_indices" in output:
        sources = output.beam_indices[:, : tokens.shape[1]].long().clamp(min=0)
    depths = decoding.exit_depths(tokens, sources)
    rows = sources[:, 0].to(decoding.latent_counts.device)
    return LatentGenerateOutput(
        **output,
        latent_states=decoding.latent_states[rows],
        latent_counts=decoding.latent_counts[rows],
        exit_depths=nn.functional.pad(depths, (fed_length - prompt_length, 0), value=decoding.depth),
    )
