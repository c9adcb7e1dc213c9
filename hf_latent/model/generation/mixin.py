"""Stock `generate`, with latents and exits."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationConfig, GenerationMixin, StoppingCriteriaList
from transformers.utils import ModelOutput, logging

from ..latents.options import REASONING_OPTIONS, options_in
from ..latents.rollout import latent_outputs
from ..modules import LatentModules
from ..readable.rollout import chunks_of
from ..readable.text import read_thoughts
from ..text.tokenizer import eos_ids
from .limit import StopAtPositionLimit
from .plan import GenerationPlan, plan_generation
from .prefix import crop_to, is_plain_cache, mark_not_reusable, note_tokens, prompt_mask, read_prefix
from .state import Decoding
from .tags import TagStreamer, append_tags, insert_in_rows

logger = logging.get_logger("transformers.hf_latent")


@dataclass
class LatentGenerateOutput(ModelOutput):
    """The stock outputs, plus `latent_states` `[B, N, D]`, `latent_counts` `[B]` and `exit_depths` `[B, new]`.

    `latents` `[B, N, D]` are the vectors that were fed, and `latent_depths` `[B, N]` the layers that each ran. Like
    the states, they are 0 after a row has halted. A token that prompt lookup drafted has depth 0.
    With `reasoning="auto"`, `used_chain` `[B]` says which rows wrote a chain, and `confidence` `[B]` why.
    Readable latents add `thoughts`, a string for each latent of each row, and `thought_ids` `[B, N, K]`, their tokens
    with the cue's, padded with -1. `ran_out` `[B]` marks the rows that never came to the cue, and answered anyway.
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
    thoughts: list[list[str]] | None = None
    thought_ids: Tensor | None = None
    ran_out: Tensor | None = None


class LatentGenerationMixin(LatentModules, GenerationMixin):
    @torch.no_grad()
    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Stock `generate`, with latents and exits.

        Args:
            inputs: `[B, P]`, the prompts, padded on the left. Also taken as `input_ids`.
            generation_config: As in Transformers.
            **kwargs: The stock options, and these, whose defaults come from the config: `reasoning`,
                `min_confidence`, `num_latent_steps`, `latent_iterations`, `halt_threshold`, `early_exit`,
                `exit_threshold`, `skip_min_probability`, `latent_exit_threshold` and `chunk_threshold`.
                `latent_hook(step, z)` may return a replacement for latent `z` `[B, D]`.
                A `cache` may hold a prefix of the prompt, and never gains the latents.

        Returns:
            The prompts and the new tokens `[B, P + new]`, or with `return_dict_in_generate` a `LatentGenerateOutput`.
        """
        kwargs |= zip(list(inspect.signature(GenerationMixin.generate).parameters)[3:], args, strict=False)
        ids, kwargs = kwargs.pop("input_ids", inputs), options_in(generation_config) | kwargs
        generation = merged_generation_config(self, generation_config, kwargs)
        has_exit_vocab = self.exit_vocab.ranking is not None
        plan = plan_generation(
            self.config, generation, kwargs, ids, is_sharded=self.is_sharded, has_exit_vocab=has_exit_vocab
        )
        for notice in plan.notices:
            logger.warning_once(notice)
        stock = {name: value for name, value in kwargs.items() if name not in (*REASONING_OPTIONS, "token_type_ids")}
        if plan.cached_tokens is not None:
            crop_to(stock["cache"], plan.cached_tokens)
        run = _generate_with_backbone if plan.uses_backbone_generate else _generate_with_latents
        return run(self, plan, ids, generation_config, generation, stock)


def merged_generation_config(
    model: LatentModules, given: GenerationConfig | None, arguments: Mapping[str, Any]
) -> GenerationConfig:
    """A call's stock options, from its `arguments`, the `given` config, the model's, and Transformers' defaults.

    `max_length` stays None unless one of the first three sets it.
    """
    generation, _ = model._prepare_generation_config(given)
    if all(source is None or source.max_length is None for source in (given, model.generation_config)):
        generation.max_length = None
    for name, value in arguments.items():
        if hasattr(generation, name):
            setattr(generation, name, value)
    return generation


def _generate_with_backbone(
    model: LatentModules,
    plan: GenerationPlan,
    ids: Tensor | None,
    given_config: GenerationConfig | None,
    generation: GenerationConfig,
    kwargs: dict[str, Any],
) -> Tensor | LatentGenerateOutput:
    cache, mask = kwargs.get("cache"), kwargs.get("attention_mask")
    has_whole_prompts = ids is not None and (mask is None or mask.shape == ids.shape)
    try:
        output = model.backbone.generate(ids, given_config, **kwargs)
    except BaseException:
        if plan.cached_tokens is not None:
            # It may have gained tokens of which there is no note.
            mark_not_reusable(cache, after=plan.cached_tokens)
        raise
    sequences = output if isinstance(output, Tensor) else output.sequences
    cache = cache if isinstance(output, Tensor) else output.get("cache")
    if ids is not None and has_whole_prompts and is_plain_cache(cache):
        _note_contents(cache, ids, sequences, prompt_mask(ids, mask, generation), generation)
    if isinstance(output, Tensor):
        return output
    tokens = sequences[:, 0 if ids is None else ids.shape[1] :]
    depths = {"exit_depths": torch.full_like(tokens, model.runner.depth), "latent_depths": tokens[:, :0]}
    return LatentGenerateOutput(**{**output, **latent_outputs(model, None, tokens), **depths})


def _note_contents(
    cache: Cache, ids: Tensor, sequences: Tensor, mask: Tensor | None, generation: GenerationConfig
) -> None:
    """For a cache that has been fed `sequences`, which continue the prompts `ids`."""
    if generation.num_beams > 1:
        mark_not_reusable(cache)
    else:
        note_tokens(cache, sequences, None if mask is None else mask.repeat_interleave(len(sequences) // len(ids), 0))


def _generate_with_latents(
    model: LatentGenerationMixin,
    plan: GenerationPlan,
    prompts: Tensor | None,
    given_config: GenerationConfig | None,
    generation: GenerationConfig,
    kwargs: dict[str, Any],
) -> Tensor | LatentGenerateOutput:
    """Stock `generate`, whose every step is `Decoding.step`."""
    assert prompts is not None
    layout, prompt_length = plan.layout, prompts.shape[1]
    # Under "auto", only the first step shows which rows get the closer.
    early_closer, late_closer = ([], layout.closer) if plan.options.reasoning == "auto" else (layout.closer, [])
    given_cache, mask = kwargs.pop("cache", None), prompt_mask(prompts, kwargs.get("attention_mask"), generation)
    prefix = None if given_cache is None else read_prefix(model.runner, given_cache, prompts, mask)
    decoding = Decoding(model, plan, generation, len(early_closer), prefix)
    ids = append_tags(prompts, [*layout.opener, *early_closer], kwargs)
    if kwargs.get("streamer") is not None and (layout.opener or layout.closer):
        kwargs["streamer"] = TagStreamer(
            kwargs["streamer"], prompt_length, lambda: [] if decoding.some_used_chain else late_closer
        )
    end_ids, limit = ([] if generation.pad_token_id is None else [generation.pad_token_id]) + eos_ids(generation), None
    if model.config.position_limit is not None:
        used = ids.new_tensor(plan.prompt_positions)
        limit = decoding.limit = StopAtPositionLimit(
            model.config.position_limit, used, ids.shape[1], can_pad=bool(end_ids)
        )
        kwargs["stopping_criteria"] = StoppingCriteriaList([*(kwargs.get("stopping_criteria") or ()), limit])
    if generation.cache_implementation == "static":
        # The step owns the static cache, and compiles itself.
        kwargs |= {"cache_implementation": "dynamic", "disable_compile": True}
    # The drafts are made inside the step, so the stock loop must not make its own.
    kwargs["prompt_lookup_num_tokens"] = None
    output = super(LatentGenerationMixin, model).generate(ids, given_config, decoding=decoding.step, **kwargs)
    sequences = output if isinstance(output, Tensor) else output.sequences
    if limit is not None:
        limit.warn_if_cut(sequences, end_ids)
    answered = ~decoding.used_chain[:: len(decoding.used_chain) // len(ids)]
    answered = answered.repeat_interleave(len(sequences) // len(ids))
    sequences = insert_in_rows(sequences, ids.shape[1], late_closer, answered, (end_ids or [0])[0])
    if isinstance(output, Tensor):
        if layout.is_readable and decoding.row_outputs["ran_out"].any():
            logger.warning("a chain did not come to its end, so its answer is a guess; see the output's ran_out")
        return sequences
    added, depth = decoding.outputs(output.sequences[:, ids.shape[1] :], output.get("beam_indices")), model.runner.depth
    depths = insert_in_rows(added["exit_depths"], 0, [depth] * len(late_closer), answered, depth)
    added["exit_depths"] = nn.functional.pad(depths, (ids.shape[1] - prompt_length, 0), value=depth)
    if layout.is_readable and model.tokenizer is not None:
        rows, eos = chunks_of(added["thought_ids"]), eos_ids(model.generation_config)
        added["thoughts"] = [read_thoughts(model.tokenizer, chunks, list(layout.cue), eos) for chunks in rows]
    cache = decoding.decoder.cache
    if layout.hidden_slots() or (plan.drafts and len(sequences) > 1):
        mark_not_reusable(cache)
    else:
        _note_contents(cache, prompts, sequences, mask, generation)
    cache = cache if given_cache is None else given_cache
    return LatentGenerateOutput(**{**output, **added, "sequences": sequences, "cache": cache})
