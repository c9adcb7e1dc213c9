"""One call of `generate`, seen from inside: think on the first step, then give the next logits on each later one."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from .layers import LayerCall
from .position_limit import StopAtPositionLimit
from .skipping import Skipper
from .thinking import LatentHook, Stream, Thought, join, think
from .verifying import UnevenCache, Verifier


@dataclass
class Settings:
    reasoning: str
    num_latent_steps: int
    latent_iterations: int | None
    early_exit: str
    exit_threshold: float
    skip_min_probability: float
    halt_threshold: float | None
    latent_hook: LatentHook | None = None


class Decoding:
    """The state of one generation. `shown` ids at the end of the input are the cue, which is fed after the latents."""

    def __init__(
        self, model: PreTrainedModel, settings: Settings, shown: int, new_tokens: int, eos_ids: list[int]
    ) -> None:
        self.model, self.settings, self.shown = model, settings, shown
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
        used = (torch.ones_like(ids) if mask is None else mask).sum(1) - self.shown
        if self.settings.reasoning == "latent":
            used = used + len(self.model.config.cue_ids or ())
            used = used + (self.settings.num_latent_steps + 2) * (self.model.thinker is not None)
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
        length = input_ids.shape[1] - self.shown
        prompt, mask = model.embed(input_ids[:, :length]), None if mask is None else mask[:, :length]
        answers_at_once = settings.reasoning == "latent"
        cue = model.embed(input_ids.new_tensor((model.config.cue_ids or []) if answers_at_once else []))
        thinks = answers_at_once and model.thinker is not None

        self.stream = Stream(model.backbone, UnevenCache() if settings.early_exit == "verified" else cache)
        self.latent_states, self.latent_counts = prompt[:, :0], input_ids.new_zeros(len(prompt))
        recorder = _LastState()
        if thinks:
            self._think(prompt, mask, cue, recorder)
        else:
            mask = None if mask is None else nn.functional.pad(mask, (0, len(cue)), value=1)
            self.stream.feed(join(prompt, prompt, cue), mask, recorder)
        self.stream.position_limit = self.limit
        if settings.early_exit == "skip":
            self.skipper = Skipper(model, self.stream, settings.exit_threshold, settings.skip_min_probability)
        elif settings.early_exit == "verified":
            room = self.new_tokens - 1 if self.limit is None else min(self.new_tokens - 1, self.limit - self.longest)
            self.verifier = Verifier(
                model, self.stream, settings.exit_threshold, self.stream.length + room, self.eos_ids
            )
        return model.readout(recorder.state)

    def _think(self, prompt: Tensor, mask: Tensor | None, cue: Tensor, recorder: "_LastState") -> None:
        model, settings = self.model, self.settings
        steps, threshold = settings.num_latent_steps, settings.halt_threshold
        counts = self.latent_counts = torch.full_like(self.latent_counts, steps)

        def all_halted(count: int, state: Tensor) -> bool:
            ready = (model.halt_head(state).sigmoid() > threshold).to(counts.device)
            counts.masked_fill_(ready & (counts == steps), count)
            return bool((counts < steps).all())

        thought = think(
            model.thinker,
            self.stream,
            prompt,
            steps,
            settings.latent_iterations,
            valid=mask,
            hook=settings.latent_hook,
            should_stop=None if threshold is None else all_halted,
        )
        if threshold is not None and bool((counts != counts[0]).any()):
            states = self._start_again(prompt, mask, thought, cue, recorder)
        else:
            hidden = self.stream.feed(join(prompt, thought.pending, model.thinker.end, cue), plan=recorder)
            states = torch.cat([thought.states, hidden[:, : thought.pending.shape[1]]], dim=1)
        states = nn.functional.pad(states, (0, 0, 0, steps - states.shape[1])).to(counts.device)
        self.latent_states = states * (torch.arange(steps, device=counts.device) < counts[:, None])[..., None]

    def _start_again(
        self, prompt: Tensor, mask: Tensor | None, thought: Thought, cue: Tensor, recorder: "_LastState"
    ) -> Tensor:
        """Prefill each row with only its own latents: a gap in the cache would break a sliding window."""
        thinker, counts = self.model.thinker, self.latent_counts
        embeds = join(prompt, prompt, thinker.start, thought.latents, thinker.end, cue)
        length, steps = prompt.shape[1], thought.latents.shape[1]
        valid = torch.ones(embeds.shape[:2], dtype=torch.long, device=embeds.device)
        valid[:, :length] = 1 if mask is None else mask
        valid[:, length + 1 : length + 1 + steps] = torch.arange(steps, device=counts.device) < counts[:, None]
        valid, order = valid.sort(dim=1, stable=True)
        self.stream = Stream(self.model.backbone, DynamicCache(config=self.model.config))
        hidden = self.stream.feed(embeds.take_along_dim(order[..., None], dim=1), valid, recorder)
        places = order.argsort(dim=1)[:, length + 1 : length + 1 + steps]
        return hidden.take_along_dim(places[..., None].to(hidden.device), dim=1)

    def exit_depths(self, tokens: Tensor, sources: Tensor) -> Tensor:
        """The layers spent on each of `tokens` `[B, T]`, which came from the batch rows `sources` `[B, T]`."""
        depths = torch.tensor(self.depths[: tokens.shape[1]], device=tokens.device).T.gather(0, sources)
        if self.verifier is None:
            return depths
        drafts = tokens.new_tensor([-1 if draft is None else draft for draft in self.drafts[: tokens.shape[1]]])
        return depths.masked_fill(tokens != drafts, self.depth)


class _LastState:
    """A plan that keeps the raw output of the last layer at the last position."""

    state: Tensor

    def __call__(self, call: LayerCall, states: Tensor) -> Tensor:
        states = call.run(states)
        self.state = states[:, -1:]
        return states
