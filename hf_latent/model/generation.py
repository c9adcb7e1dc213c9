"""Stock `generate`, with latents and exits."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, StoppingCriteriaList
from transformers.utils import ModelOutput

from .backbone import has_only_attention
from .generation_checks import NO_PROMPT, check_request, refused_options
from .generation_prefix import check_reusable, mark_as_spent, read_prefix
from .generation_prompts import check_left_padding, prepare_reply
from .generation_state import Decoding
from .generation_tags import TagStreamer, append_tags, insert_in_rows
from .latent_pass import SETTINGS, Settings


@dataclass
class LatentGenerateOutput(ModelOutput):
    """The stock outputs, plus `latent_states` `[B, N, D]`, `latent_counts` `[B]` and `exit_depths` `[B, new]`.

    `latents` `[B, N, D]` are the vectors that were fed, and `latent_depths` `[B, N]` the layers that each ran. Like
    the states, they are 0 after a row has halted. A token that prompt lookup drafted has depth 0.
    With `reasoning="auto"`, `used_chain` `[B]` says which rows wrote a chain, and `confidence` `[B]` why.
    """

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
    used_chain: Tensor | None = None
    confidence: Tensor | None = None
    latent_depths: Tensor | None = None
    latents: Tensor | None = None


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
                `min_confidence`, `num_latent_steps`, `latent_iterations`, `halt_threshold`, `early_exit`,
                `exit_threshold`, `skip_min_probability` and `latent_exit_threshold`. `latent_hook(step, z)` may return
                a replacement for latent `z` `[B, D]`.
                A `cache` may hold a prefix of the prompt, and is left holding the prompt alone.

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
        check_reusable(kwargs.get("cache"))
        is_custom = kwargs.get("cache") is not None or options.cache_implementation or refused_options(options, kwargs)
        # The stock lookup takes one row, and drafts whether or not that pays.
        looks_up = options.prompt_lookup_num_tokens and ids is not None and has_only_attention(self.config)
        if is_stock and (is_custom or not (looks_up or self._may_run_out_of_positions(ids, options))):
            output = self.backbone.generate(ids, generation_config, **kwargs)
            return output if isinstance(output, Tensor) else self._without_latents(output, ids)
        check_request(self, ids, settings, options, kwargs)
        return self._generate_with_latents(ids, opener, generation_config, settings, options, kwargs)

    def _generate_with_latents(
        self,
        ids: Tensor,
        opener: list[int],
        generation_config: GenerationConfig | None,
        settings: Settings,
        options: GenerationConfig,
        kwargs: dict[str, Any],
    ) -> Any:
        prompt_length, closer = ids.shape[1], settings.cue_ids(self.config) if self.config.think_close_ids else []
        # Under "auto", only the first step shows which rows get the closer.
        visible_cue, late_cue = ([], closer) if settings.reasoning == "auto" else (closer, [])
        decoding, given_cache = Decoding(self, settings, options, len(visible_cue)), kwargs.pop("cache", None)
        prompt_mask, ids = kwargs.get("attention_mask"), append_tags(ids, opener + visible_cue, kwargs)
        if kwargs.get("streamer") is not None and (opener or closer):
            if late_cue and max(len(ids), options.num_return_sequences) > 1:
                raise ValueError("with reasoning='auto', a thinking model streams only one sequence at a time")
            kwargs["streamer"] = TagStreamer(
                kwargs["streamer"], prompt_length, lambda: [] if decoding.some_used_chain else late_cue
            )
        end_ids = ([] if options.pad_token_id is None else [options.pad_token_id]) + decoding.eos_ids
        limit = decoding.limit_criterion(ids, kwargs.get("attention_mask"), can_pad=bool(end_ids))
        if limit is not None:
            kwargs["stopping_criteria"] = StoppingCriteriaList([*(kwargs.get("stopping_criteria") or ()), limit])
        if given_cache is not None:
            decoding.prefix = read_prefix(self, given_cache, ids[:, :prompt_length], prompt_mask, options)
        if options.cache_implementation == "static":
            # The step owns the static cache, and compiles itself.
            kwargs |= {"cache_implementation": "dynamic", "disable_compile": True}
        # The drafts are made inside the step, so the stock loop must stay the plain one.
        kwargs["prompt_lookup_num_tokens"] = None
        output = super().generate(ids, generation_config, decoding=decoding, **kwargs)
        sequences = output if isinstance(output, Tensor) else output.sequences
        if limit is not None:
            limit.warn_if_cut(sequences, end_ids)
        answered = ~decoding.used_chain[:: len(decoding.used_chain) // len(ids)]
        answered = answered.repeat_interleave(len(sequences) // len(ids))
        sequences = insert_in_rows(sequences, ids.shape[1], late_cue, answered, (end_ids or [0])[0])
        if isinstance(output, Tensor):
            return sequences
        added = decoding.outputs(output.sequences[:, ids.shape[1] :], output.get("beam_indices"))
        depths = insert_in_rows(added["exit_depths"], 0, [decoding.depth] * len(late_cue), answered, decoding.depth)
        added["exit_depths"] = nn.functional.pad(depths, (ids.shape[1] - prompt_length, 0), value=decoding.depth)
        is_spent = settings.hidden_positions(self.config) > 0 or (decoding.verifier is not None and len(sequences) > 1)
        cache = mark_as_spent(decoding.stream.cache, is_spent) if given_cache is None else given_cache
        return LatentGenerateOutput(**{**output, **added, "sequences": sequences, "cache": cache})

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

    def _without_latents(self, output: ModelOutput, ids: Tensor | None) -> LatentGenerateOutput:
        tokens = output.sequences[:, 0 if ids is None else ids.shape[1] :]
        no_latents = self.get_input_embeddings()(tokens[:, :0])
        return LatentGenerateOutput(
            **output,
            latents=no_latents,
            latent_states=no_latents,
            latent_counts=tokens.new_zeros(len(tokens)),
            exit_depths=torch.full_like(tokens, len(self.exit_gates)),
            latent_depths=tokens[:, :0],
        )
