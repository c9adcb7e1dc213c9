"""Stock `generate`, with latents and exits."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, EosTokenCriteria, GenerationConfig, GenerationMixin, StoppingCriteriaList
from transformers.utils import ModelOutput, logging

from ..latents.options import REASONING_OPTIONS, options_in
from ..latents.rollout import latent_outputs
from ..modules import LatentModules
from ..readable.rollout import chunks_of, unpadded
from ..readable.text import read_thoughts
from ..text.tokenizer import eos_ids
from ..trust.evidence import Evidence
from .assessing import ChosenTokens, assess_rows, assessed_fields, evidence_of_latents, warn_of
from .auto import Fields, with_chains_where_unsure
from .limit import StopAtPositionLimit
from .plan import GenerationPlan, plan_generation
from .prefix import crop_to, is_plain_cache, mark_not_reusable, note_tokens, prompt_mask, read_prefix
from .state import Decoding
from .tags import TagStreamer, append_tags

logger = logging.get_logger("transformers.hf_latent")


@dataclass
class LatentGenerateOutput(ModelOutput):
    """The stock outputs, plus `latent_states` `[B, N, D]`, `latent_counts` `[B]` and `exit_depths` `[B, new]`.

    `latents` `[B, N, D]` are the vectors that were fed, and `latent_depths` `[B, N]` the layers that each ran. Like
    the states, they are 0 after a row has halted. A token that prompt lookup drafted has depth 0.
    `confidence`, `unsure` and `unfamiliar` `[B]` and `unfamiliar_reasons` are as in `Prediction`. `ran_out` `[B]` marks
    the rows that answered although their latents had not come to an end. With `reasoning="auto"`, `used_chain` `[B]`
    says which rows wrote a chain, and `discarded_tokens` `[B]` how long the answer was that each gave up.
    Readable latents add `thoughts`, a string for each latent of each row, and `thought_ids` `[B, N, K]`, their tokens
    with the cue's, padded with -1.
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
    discarded_tokens: Tensor | None = None
    unsure: Tensor | None = None
    unfamiliar: Tensor | None = None
    unfamiliar_reasons: list[str] | None = None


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
        facts = {"is_sharded": self.is_sharded, "follows_latents": kwargs.pop("_follows_latents", False)}
        generation = merged_generation_config(self, generation_config, kwargs)
        facts["has_exit_vocab"] = self.exit_vocab.ranking is not None
        plan = plan_generation(self.config, generation, kwargs, ids, engine="generate", **facts)
        for notice in plan.notices:
            logger.warning_once(notice)
        stock = {name: value for name, value in kwargs.items() if name not in (*REASONING_OPTIONS, "token_type_ids")}
        if plan.cached_tokens is not None:
            crop_to(stock["cache"], plan.cached_tokens)
        run = _generate_with_backbone if plan.uses_backbone_generate else _generate_with_latents
        if plan.options.reasoning != "auto":
            return _finished(self, run(self, plan, ids, generation_config, generation, stock), generation)
        as_dict = copy.copy(generation)
        as_dict.return_dict_in_generate = stock["return_dict_in_generate"] = True
        first = run(self, plan, ids, generation_config, as_dict, stock | {"streamer": None})
        exits = {name: getattr(plan.options, name) for name in ("early_exit", "exit_threshold", "skip_min_probability")}
        chains = partial(
            self.generate, generation_config=generation_config, reasoning="explicit", _follows_latents=True, **exits
        )
        fields = with_chains_where_unsure(first, chains, plan, ids, generation, stock, self.is_sharded)
        return _finished(self, fields, generation)


def _finished(model: LatentModules, fields: Fields, generation: GenerationConfig) -> Tensor | LatentGenerateOutput:
    if not generation.return_dict_in_generate:
        warn_of(fields["unfamiliar_reasons"], bool(fields["ran_out"].any()))
        return fields["sequences"]
    if "thought_ids" in fields and model.tokenizer is not None:
        rows, cue, eos = chunks_of(fields["thought_ids"]), model.config.cue_ids, eos_ids(model.generation_config)
        fields["thoughts"] = [read_thoughts(model.tokenizer, chunks, cue, eos) for chunks in rows]
    fields["logits"] = fields.get("logits") if generation.output_logits else None
    return LatentGenerateOutput(**fields)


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
) -> Fields:
    cache, mask = kwargs.get("cache"), kwargs.get("attention_mask")
    has_whole_prompts = ids is not None and (mask is None or mask.shape == ids.shape)
    chosen = ChosenTokens(generation, kwargs) if generation.return_dict_in_generate else None
    try:
        output = model.backbone.generate(ids, given_config, **kwargs)
    except BaseException:
        if plan.cached_tokens is not None:
            # It may have gained tokens of which there is no note.
            mark_not_reusable(cache, after=plan.cached_tokens)
        raise
    sequences = output if isinstance(output, Tensor) else output.sequences
    cache = cache if isinstance(output, Tensor) else output.get("cache")
    prompts = None
    if ids is not None and has_whole_prompts:
        mask = prompt_mask(ids, mask, generation)
        prompts = unpadded(ids, mask) if model.config.familiar else None
        if is_plain_cache(cache):
            _note_contents(cache, ids, sequences, mask, generation)
    fields, rows = {"sequences": sequences}, [Evidence() for _ in sequences]
    if chosen is not None:
        chosen.fill(rows, tokens := sequences[:, 0 if ids is None else ids.shape[1] :], output)
        depths = {"exit_depths": torch.full_like(tokens, model.runner.depth), "latent_depths": tokens[:, :0]}
        fields = {**output, **latent_outputs(model, None, tokens), **depths}
    return fields | assessed_fields(assess_rows(model.config, plan.options, prompts, rows), rows, sequences.device)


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
) -> Fields:
    """Stock `generate`, whose every step is `Decoding.step`."""
    assert prompts is not None
    layout, prompt_length = plan.layout, prompts.shape[1]
    given_cache, mask = kwargs.pop("cache", None), prompt_mask(prompts, kwargs.get("attention_mask"), generation)
    prefix = None if given_cache is None else read_prefix(model.runner, given_cache, prompts, mask)
    # A caller's own EOS criterion replaces the stock one.
    has_own_eos = any(isinstance(one, EosTokenCriteria) for one in kwargs.get("stopping_criteria") or ())
    ends_at_eos = generation.num_beams == 1 and not (has_own_eos or kwargs.get("custom_generate"))
    decoding = Decoding(model, plan, generation, len(layout.closer), prefix, ends_at_eos)
    ids = append_tags(prompts, [*layout.opener, *layout.closer], kwargs)
    if kwargs.get("streamer") is not None and (layout.opener or layout.closer):
        kwargs["streamer"] = TagStreamer(kwargs["streamer"], prompt_length)
    chosen = ChosenTokens(generation, kwargs) if generation.return_dict_in_generate else None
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
    tokens = sequences[:, ids.shape[1] :]
    added = decoding.outputs(tokens, output.get("beam_indices")) if chosen else decoding.row_outputs
    rows = evidence_of_latents(model.config, added)
    if chosen is not None:
        chosen.fill(rows, tokens, output, limit and limit.room(sequences, ids.shape[1]))
    found = assess_rows(model.config, plan.options, unpadded(prompts, mask) if model.config.familiar else None, rows)
    fields = {"sequences": sequences} | assessed_fields(found, rows, sequences.device)
    if chosen is None:
        return fields
    if plan.options.reasoning == "auto":
        added["discarded_tokens"] = tokens.new_tensor([len(row.tokens) for row in rows])
    added = {name: value for name, value in added.items() if name in LatentGenerateOutput.__annotations__}
    tags = ids.shape[1] - prompt_length
    added["exit_depths"] = nn.functional.pad(added["exit_depths"], (tags, 0), value=model.runner.depth)
    cache = decoding.decoder.cache
    if layout.hidden_slots() or (plan.drafts and len(sequences) > 1):
        mark_not_reusable(cache)
    else:
        _note_contents(cache, prompts, sequences, mask, generation)
    return {**output, **added, **fields, "cache": cache if given_cache is None else given_cache}
