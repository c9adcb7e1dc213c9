"""State of one `generate` call: the latent pass on the first step, then the cache and each token's exit depth."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GenerationConfig
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..backbone.decoder import IncrementalDecoder
from ..backbone.layer_pass import LayerPass
from ..exits.drafts import Draft
from ..exits.skip import Skipper
from ..exits.verify import UnevenCache, Verifier
from ..latents.rollout import latent_outputs, read_prompt
from ..modules import LatentModules
from ..readable.rollout import ChunkRollout, unpadded
from ..text.tokenizer import eos_ids
from .limit import StopAtPositionLimit
from .plan import DEFAULT_NEW_TOKENS, GenerationPlan
from .static import StaticDecoder
from .unfinished import UnfinishedRows


class Decoding:
    """Carries out a `GenerationPlan`, one step of the stock loop at a time.

    The last `closer_length` ids of the loop's input are the cue, which is fed after the latents. `prefix` has read the
    start of the prompts, from the caller's cache. `ends_at_eos` says that the loop is sure to end a row at its EOS.
    """

    decoder: IncrementalDecoder

    def __init__(
        self,
        model: LatentModules,
        plan: GenerationPlan,
        generation: GenerationConfig,
        closer_length: int,
        prefix: IncrementalDecoder | None,
        ends_at_eos: bool,
    ) -> None:
        self.model, self.plan, self.generation = model, plan, generation
        self.closer_length, self.prefix, self.ends_at_eos = closer_length, prefix, ends_at_eos
        self.new_tokens, self.eos_ids = plan.max_new_tokens or DEFAULT_NEW_TOKENS, eos_ids(generation)
        self.depth = model.runner.depth
        self.skipper: Skipper | None = None
        self.verifier: Verifier | None = None
        self.unfinished: UnfinishedRows | None = None
        self.limit: StopAtPositionLimit | None = None
        # The positions that readable latents have added to each row's `prompt_positions`.
        self.added_positions = [0]
        # What each row's latents gave, and for each step its rows' depths and drafted tokens.
        self.row_outputs: dict[str, Tensor] = {}
        self.depths: list[list[int]] = []
        self.drafts: list[list[int]] = []

    def step(self, input_ids: Tensor, attention_mask: Tensor | None, cache: Cache) -> CausalLMOutputWithPast:
        depths = [self.depth] * len(input_ids)
        drafts: list[Draft | None] = [None] * len(input_ids)
        if not self.depths:
            logits = self._prefill(input_ids, attention_mask, cache)
        elif self.verifier is not None:
            logits, drafts = self.verifier.step(input_ids)
            depths = [self.depth if draft is None else draft.depth for draft in drafts]
        elif self.skipper is not None:
            logits, depths = self.skipper.step(input_ids)
        elif self.unfinished is not None:
            logits = self.unfinished.step(input_ids)
        else:
            logits = self.decoder.feed_token(input_ids)
        self.depths.append(depths)
        self.drafts.append([-1 if draft is None else draft.token for draft in drafts])
        # For a static cache, the stock loop would build masks that nothing reads.
        return CausalLMOutputWithPast(logits=logits, cache=cache if self.decoder.is_static else self.decoder.cache)

    def _open_decoder(self, ids: Tensor, cache: Cache) -> IncrementalDecoder:
        plan, generation = self.plan, self.generation
        if generation.cache_implementation == "static":
            length = ids.shape[1] + len(plan.layout.hidden_slots()) + self.new_tokens
            return StaticDecoder(self.model, generation, length)
        if self.prefix is None:
            return IncrementalDecoder(self.model.runner, UnevenCache() if plan.drafts else cache)
        decoder, copies = self.prefix, max(generation.num_beams, generation.num_return_sequences)
        if copies > 1:
            decoder.keep_rows(torch.arange(len(ids), device=ids.device) // copies)
        if plan.drafts:
            layers, decoder.cache = decoder.cache.layers, UnevenCache()
            decoder.cache.layers = layers
        return decoder

    def _start_verifier(self, ids: Tensor, mask: Tensor | None) -> Verifier:
        plan, remaining_tokens = self.plan, self.new_tokens - 1
        if (limit := self.model.config.position_limit) is not None:
            remaining_tokens = min(remaining_tokens, limit - max(plan.prompt_positions) - max(self.added_positions))
        prompts = unpadded(ids, mask)
        threshold = plan.options.exit_threshold if plan.options.early_exit == "verified" else None
        return Verifier(self.model, self.decoder, prompts, self.generation, threshold, remaining_tokens, self.eos_ids)

    def _prefill(self, input_ids: Tensor, input_mask: Tensor | None, cache: Cache) -> Tensor:
        model, options, length = self.model, self.plan.options, input_ids.shape[1] - self.closer_length
        self.decoder = self._open_decoder(input_ids, cache)
        self.decoder.position_limit = model.config.position_limit
        think = self._write_thoughts if self.plan.layout.is_readable else self._feed_layout
        output = think(input_ids[:, :length], None if input_mask is None else input_mask[:, :length])
        if options.early_exit == "skip":
            self.skipper = Skipper(model, self.decoder, options.exit_threshold, options.skip_min_probability)
        elif self.plan.drafts:
            self.verifier = self._start_verifier(input_ids, input_mask)
        elif self.ends_at_eos and self.plan.layout.is_readable:
            self.unfinished = UnfinishedRows(self.decoder, self.eos_ids, len(input_ids))
        return model.readout(output)

    def _write_thoughts(self, prompts: Tensor, mask: Tensor | None) -> Tensor:
        """Like `_feed_layout`, it returns the last layer's raw output `[B, 1, D]` before the answer."""
        rollout = ChunkRollout(self.model, self.decoder, self.plan.options, prompts, mask, self.generation)
        self.row_outputs, self.added_positions = rollout.outputs(prompts.device), rollout.added_positions
        if self.limit is not None:
            self.limit.shorten(self.added_positions)
        return rollout.output

    def _feed_layout(self, prompts: Tensor, prompt_mask: Tensor | None) -> Tensor:
        model, options, decoder, last = self.model, self.plan.options, self.decoder, LayerPass()
        ids, mask = prompts[:, decoder.length :], None if decoder.length else prompt_mask
        whole = prompts, prompt_mask
        rollout = read_prompt(model, decoder, options, self.plan.layout, ids, mask, ids[:, :0], last, whole)
        self.row_outputs = latent_outputs(model, rollout, ids)
        self.row_outputs["latent_depths"] = ids[:, :0] if rollout is None else rollout.depths()
        if rollout is not None and options.needs_last_state:
            readiness = self.row_outputs["readiness"] = rollout.thinking.readiness
            ran_out = map(options.has_run_out, rollout.counts.tolist(), readiness.tolist())
            self.row_outputs["ran_out"] = readiness.new_tensor(list(ran_out), dtype=torch.bool)
        return last.output[:, -1:]

    def outputs(self, tokens: Tensor, beam_indices: Tensor | None) -> dict[str, Any]:
        """What `LatentGenerateOutput` adds, for the new `tokens` `[B, T]`."""
        if self.verifier is not None:
            self.verifier.roll_back()
        # The batch row that each token came from.
        sources = torch.arange(len(tokens), device=tokens.device)[:, None].expand_as(tokens)
        if beam_indices is not None:
            sources = beam_indices[:, : tokens.shape[1]].long().clamp(min=0)
        depths = torch.tensor(self.depths[: tokens.shape[1]], device=tokens.device).T.gather(0, sources)
        if self.verifier is not None:
            depths = depths.masked_fill(tokens != tokens.new_tensor(self.drafts[: tokens.shape[1]]).T, self.depth)
        per_row = {name: values[sources[:, 0].to(values.device)] for name, values in self.row_outputs.items()}
        return per_row | {"exit_depths": depths}
