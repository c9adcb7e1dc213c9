"""State of one `generate` call: the latent pass on the first step, then the cache and each token's exit depth."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicLayer, GenerationConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from .backbone_layers import LastOutputs
from .backbone_stream import Stream
from .exit_drafts import Draft
from .exit_skip import Skipper
from .exit_verify import UnevenCache, Verifier
from .generation_checks import stop_drafting
from .generation_limit import StopAtPositionLimit
from .generation_static import StaticStream
from .latent_pass import Settings, read_prompt


class Decoding:
    """The last `visible_cue_length` ids of the input are the cue, which is fed after the latents."""

    def __init__(
        self, model: PreTrainedModel, settings: Settings, options: GenerationConfig, visible_cue_length: int
    ) -> None:
        self.model, self.settings, self.options, self.visible_cue_length = model, settings, options, visible_cue_length
        self.new_tokens = options.max_new_tokens or options.max_length
        self.eos_ids = [] if options.eos_token_id is None else torch.tensor(options.eos_token_id).view(-1).tolist()
        self.depth, self.limit = len(model.exit_gates), model.config.position_limit
        # A stream that has read the start of the prompts, from the caller's cache.
        self.prefix: Stream | None = None
        self.skipper: Skipper | None = None
        self.verifier: Verifier | None = None
        self.confidence: Tensor | None = None
        self.some_used_chain = False
        # The rows that the stream still holds, where those that have ended are dropped.
        self.live_rows: Tensor | None = None
        self.depths: list[list[int]] = []
        self.drafts: list[list[int]] = []

    @property
    def drafts_ahead(self) -> bool:
        return self.settings.early_exit == "verified" or bool(self.options.prompt_lookup_num_tokens)

    def limit_criterion(self, ids: Tensor, mask: Tensor | None, can_pad: bool) -> StopAtPositionLimit | None:
        """What ends each row at the position limit, if the model has one. Call it before the first step."""
        if self.limit is None:
            return None
        used = (torch.ones_like(ids) if mask is None else mask).sum(1) - self.visible_cue_length
        used = used + self.settings.hidden_positions(self.model.config)
        self.longest = int(used.max())
        return StopAtPositionLimit(self.limit, used, ids.shape[1], can_pad)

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
        elif self.live_rows is not None:
            logits = self._step_live_rows(input_ids, self.live_rows)
        else:
            logits = self.stream.feed_token(input_ids)
        self.depths.append(depths)
        self.drafts.append([-1 if draft is None else draft.token for draft in drafts])
        # For a static cache, the stock loop would build masks that nothing reads.
        return CausalLMOutputWithPast(logits=logits, cache=cache if self.stream.is_static else self.stream.cache)

    def _step_live_rows(self, input_ids: Tensor, rows: Tensor) -> Tensor:
        """A few long chains must not drag the short answers along. A row that has ended gets logits of 0."""
        going = (~torch.isin(input_ids[rows, 0], input_ids.new_tensor(self.eos_ids))).nonzero()[:, 0]
        if 0 < len(going) < len(rows):
            self.stream.keep_rows(going)
            rows = self.live_rows = rows[going]
        logits = self.stream.feed_token(input_ids[rows])
        return logits.new_zeros(len(input_ids), *logits.shape[1:]).index_copy_(0, rows.to(logits.device), logits)

    def _open_stream(self, ids: Tensor, cache: Cache) -> Stream:
        model, settings = self.model, self.settings
        if self.options.cache_implementation == "static":
            return StaticStream(
                model, self.options, ids.shape[1] + settings.hidden_positions(model.config) + self.new_tokens
            )
        if self.prefix is None:
            return Stream(model.backbone, UnevenCache() if self.drafts_ahead else cache)
        stream, copies = self.prefix, max(self.options.num_beams, self.options.num_return_sequences)
        if copies > 1:
            stream.keep_rows(torch.arange(len(ids), device=ids.device) // copies)
        if self.drafts_ahead:
            if any(type(layer) is not DynamicLayer for layer in stream.cache.layers):
                # A sliding window has dropped what a rejected draft would bring back into view.
                stop_drafting(settings, self.options)
            else:
                layers, stream.cache = stream.cache.layers, UnevenCache()
                stream.cache.layers = layers
        return stream

    def _start_verifier(self, ids: Tensor, mask: Tensor | None) -> Verifier:
        room = self.new_tokens - 1 if self.limit is None else min(self.new_tokens - 1, self.limit - self.longest)
        prompts = (
            ids.tolist() if mask is None else [row[real.bool()].tolist() for row, real in zip(ids, mask, strict=True)]
        )
        threshold = self.settings.exit_threshold if self.settings.early_exit == "verified" else None
        return Verifier(self.model, self.stream, prompts, self.options, threshold, room, self.eos_ids)

    def _prefill(self, input_ids: Tensor, input_mask: Tensor | None, cache: Cache) -> Tensor:
        model, settings, length = self.model, self.settings, input_ids.shape[1] - self.visible_cue_length
        stream = self.stream = self._open_stream(input_ids, cache)
        stream.position_limit, last = self.limit, LastOutputs(1)
        ids = input_ids[:, stream.length : length]
        mask = None if input_mask is None or stream.length else input_mask[:, :length]
        self.used_chain = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
        if settings.reasoning == "auto":
            stream.feed(model.embed(ids), mask, last)
            before_latents, after_prompt, ids, mask = stream.fork(), last.states, ids[:, :0], None
        done = read_prompt(model, stream, settings, ids, mask, ids[:, :0], last)
        self.latent_states, self.latent_counts = done.states.to(ids.device), done.counts
        self.latents = done.latents.to(ids.device)
        self.latent_depths = done.depths.of(done.counts)
        if settings.reasoning == "auto":
            self.confidence = done.confidence
            self._fall_back(before_latents)
            last.states = torch.where(self.used_chain[:, None, None].to(after_prompt.device), after_prompt, last.states)
        if settings.early_exit == "skip":
            self.skipper = Skipper(model, stream, settings.exit_threshold, settings.skip_min_probability)
        elif self.drafts_ahead:
            self.verifier = self._start_verifier(input_ids, input_mask)
        return model.readout(last.states)

    def _fall_back(self, before_latents: Stream) -> None:
        """Put the rows that are not sure enough back to the end of their prompts."""
        self.used_chain = self.settings.writes_chain(self.confidence)
        self.some_used_chain = bool(self.used_chain.any())
        if self.some_used_chain:
            self.stream.restore_rows(before_latents, self.used_chain)
            if self.options.num_beams == 1 and not self.stream.is_static:
                self.live_rows = torch.arange(len(self.used_chain), device=self.used_chain.device)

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
        per_row = {name: getattr(self, name) for name in ("latents", "latent_states", "latent_counts", "latent_depths")}
        if self.confidence is not None:
            per_row |= {"used_chain": self.used_chain, "confidence": self.confidence}
        return {name: values[sources[:, 0].to(values.device)] for name, values in per_row.items()} | {
            "exit_depths": depths
        }
