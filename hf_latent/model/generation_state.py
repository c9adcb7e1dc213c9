"""State of one `generate` call: the latent pass on the first step, then the cache and each token's exit depth."""

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from .backbone_layers import LastOutputs
from .backbone_stream import Stream
from .exit_skip import Skipper
from .exit_verify import UnevenCache, Verifier
from .generation_limit import StopAtPositionLimit
from .latent_pass import Settings, read_prompt


class Decoding:
    """The last `visible_cue_length` ids of the input are the cue, which is fed after the latents."""

    def __init__(
        self, model: PreTrainedModel, settings: Settings, visible_cue_length: int, new_tokens: int, eos_ids: list[int]
    ) -> None:
        self.model, self.settings, self.visible_cue_length = model, settings, visible_cue_length
        self.new_tokens, self.eos_ids = new_tokens, eos_ids
        self.depth, self.limit = len(model.exit_gates), model.config.position_limit
        self.skipper: Skipper | None = None
        self.verifier: Verifier | None = None
        self.depths: list[list[int]] = []
        self.drafts: list[int | None] = []

    def limit_criterion(self, ids: Tensor, mask: Tensor | None, can_pad: bool) -> StopAtPositionLimit | None:
        """What ends each row at the position limit, if the model has one. Call it before the first step."""
        if self.limit is None:
            return None
        used = (torch.ones_like(ids) if mask is None else mask).sum(1) - self.visible_cue_length
        used = used + self.settings.hidden_positions(self.model.config)
        self.longest = int(used.max())
        return StopAtPositionLimit(self.limit, used, ids.shape[1], can_pad)

    def step(self, input_ids: Tensor, attention_mask: Tensor | None, cache: Cache) -> CausalLMOutputWithPast:
        depths, draft = [self.depth] * len(input_ids), None
        if not self.depths:
            logits = self._prefill(input_ids, attention_mask, cache)
        else:
            if self.verifier is not None:
                logits, draft, depths[0] = self.verifier.step(input_ids)
            elif self.skipper is not None:
                logits, depths = self.skipper.step(input_ids)
            else:
                logits = self.model.backbone(input_ids=input_ids, **self.stream.advance(1, input_ids.device)).logits
        self.depths.append(depths)
        self.drafts.append(draft)
        return CausalLMOutputWithPast(logits=logits, cache=self.stream.cache)

    def _prefill(self, input_ids: Tensor, mask: Tensor | None, cache: Cache) -> Tensor:
        model, settings = self.model, self.settings
        length = input_ids.shape[1] - self.visible_cue_length
        stream, last = (
            Stream(model.backbone, UnevenCache() if settings.early_exit == "verified" else cache),
            LastOutputs(1),
        )
        stream.position_limit, mask = self.limit, None if mask is None else mask[:, :length]
        done = read_prompt(model, stream, settings, input_ids[:, :length], mask, input_ids[:, :0], last)
        self.stream, self.latent_states, self.latent_counts = done.stream, done.states.to(input_ids.device), done.counts
        if settings.early_exit == "skip":
            self.skipper = Skipper(model, self.stream, settings.exit_threshold, settings.skip_min_probability)
        elif settings.early_exit == "verified":
            room = self.new_tokens - 1 if self.limit is None else min(self.new_tokens - 1, self.limit - self.longest)
            self.verifier = Verifier(
                model, self.stream, settings.exit_threshold, self.stream.length + room, self.eos_ids
            )
        return model.readout(last.states)

    def exit_depths(self, tokens: Tensor, sources: Tensor) -> Tensor:
        """The layers spent on each of `tokens` `[B, T]`, which came from the batch rows `sources` `[B, T]`."""
        depths = torch.tensor(self.depths[: tokens.shape[1]], device=tokens.device).T.gather(0, sources)
        if self.verifier is None:
            return depths
        drafts = tokens.new_tensor([-1 if draft is None else draft for draft in self.drafts[: tokens.shape[1]]])
        return depths.masked_fill(tokens != drafts, self.depth)
