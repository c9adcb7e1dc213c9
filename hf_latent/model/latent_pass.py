"""The one latent pass, which `generate`, `score` and training share: prompt, start, latents, end, then given tokens."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .backbone_layers import Plan
from .backbone_stream import Stream, join
from .configuration_latent import LatentConfig, check_settings
from .latent_exits import LatentDepths
from .latent_steps import Halting, LatentHook, think

NONE_TURNS_OFF = ("halt_threshold", "latent_iterations", "latent_exit_threshold")


@dataclass
class Settings:
    """How one call reasons and exits. The fields are those of `LatentConfig`, and `generate`'s `latent_hook`."""

    reasoning: str
    num_latent_steps: int
    latent_iterations: int | None
    early_exit: str
    exit_threshold: float
    skip_min_probability: float
    halt_threshold: float | None
    min_confidence: float
    latent_exit_threshold: float | None
    latent_hook: LatentHook | None = None

    @classmethod
    def pop_from(cls, kwargs: dict[str, Any], config: LatentConfig) -> "Settings":
        """Take the settings out of a call's `kwargs`. The rest come from `config`."""
        values: dict[str, Any] = {}
        for name in SETTINGS:
            default = getattr(config, name, None)
            value = kwargs.pop(name, default)
            values[name] = default if value is None and name not in NONE_TURNS_OFF else value
        check_settings(**values)
        config.check_exits(values["early_exit"], values["latent_exit_threshold"])
        if values["num_latent_steps"] and not config.num_latent_steps:
            raise ValueError("num_latent_steps must be 0: this model was built with none, so it has no projection")
        if values["reasoning"] == "auto":
            if not config.num_latent_steps:
                raise ValueError("reasoning='auto' chooses between latents and a chain, but this model has no latents")
            if values["halt_threshold"] is not None and config.trained_halt_threshold is None:
                # A row that halted before it was sure enough would write a chain that it may not need. Teacher-forced
                # latents are the exception: what they do past the end of a chain was never trained.
                values["halt_threshold"] = max(values["halt_threshold"], values["min_confidence"])
        return cls(**values)

    def writes_chain(self, confidence: Any) -> Any:
        """Whether a row with this confidence falls back on the chain. A sigmoid can round to 1."""
        return (confidence < self.min_confidence) | (self.min_confidence == 1)

    def thinks(self, config: LatentConfig) -> bool:
        return self.reasoning != "explicit" and config.num_latent_steps > 0

    def cue_ids(self, config: LatentConfig) -> list[int]:
        """The cue, where it is fed. Otherwise the model writes it itself."""
        return list(config.cue_ids or ()) if self.reasoning in ("latent", "auto") else []

    def hidden_positions(self, config: LatentConfig) -> int:
        """How many positions lie between the prompt and the first generated token."""
        return (self.num_latent_steps + 2) * self.thinks(config) + len(self.cue_ids(config))


SETTINGS = [field.name for field in fields(Settings)]


class LatentPass:
    """Call `think`, then `close`. Afterwards `stream` holds the whole pass, and can be continued.

    `latents` `[B, N, D]` are the vectors that were fed, and `states` `[B, N, D]` the final hidden states at them. Both
    are zero after a row has halted. `counts` `[B]` are how many each row used, and `depths` the layers that each ran.
    """

    def __init__(self, model: PreTrainedModel, stream: Stream, settings: Settings) -> None:
        self.model, self.stream, self.settings = model, stream, settings

    def think(
        self,
        prompt: Tensor,
        mask: Tensor | None = None,
        plan: Callable[[], Plan | None] | None = None,
        after_latent: Callable[[int], None] = lambda count: None,
    ) -> "LatentPass":
        """Feed `prompt` `[B, T, D]`, padded on the left, and take the latent steps. Each gets a new `plan`."""
        steps, threshold = self.settings.num_latent_steps, self.settings.halt_threshold
        self.prompt, self.counts = prompt, torch.full((len(prompt),), steps, device=prompt.device)
        # Until the steps are over, a fork has fed every latent that it has.
        self.latents = self.states = self.pending = prompt[:, :0, : len(self.model.thinker.start)]
        may_stop = not self.model.is_sharded
        halting = None if threshold is None else Halting(self.model.halt_head, threshold, self.counts, may_stop)
        options: dict[str, Any] = {"valid": mask, "hook": self.settings.latent_hook, "after_latent": after_latent}
        self.depths = LatentDepths(self.model, len(prompt), steps, self.settings.latent_exit_threshold)
        iterations, plan = self.settings.latent_iterations, plan or self.depths.next_plan
        thought = think(
            self.model.thinker, self.stream, prompt, steps, iterations, **options, halting=halting, plan=plan
        )
        self.latents, self.states, self.pending = thought.latents, thought.states, thought.pending
        self.counts = self.counts if halting is None else halting.counts
        return self

    @property
    def confidence(self) -> Tensor:
        """`[B]`, the halting head's highest value over each row's latents, once the pass is closed."""
        ready = self.model.halt_head(self.states).sigmoid().to(self.counts.device)
        used = torch.arange(ready.shape[1], device=ready.device) < self.counts[:, None]
        return nn.functional.pad(ready * used, (1, 0)).amax(1)

    def fork(self) -> "LatentPass":
        fork = copy.copy(self)
        fork.stream = self.stream.fork()
        return fork

    def closing_mask(self, tail_mask: Tensor) -> Tensor:
        """The mask of all that `close` feeds, from that of the tail."""
        return nn.functional.pad(tail_mask, (self.pending.shape[1] + 1, 0), value=1)

    def close(self, tail: Tensor, tail_mask: Tensor | None = None, plan: Plan | None = None) -> Tensor:
        """Feed the last latents, `end` and `tail` `[B, T, D]`, padded on the right. Return the final hidden states.

        In those, and in what `plan` sees, the tail's positions come last.
        """
        steps, counts = self.settings.num_latent_steps, self.counts
        embeds = join(self.prompt, self.pending, self.model.thinker.end, tail)
        hidden = self.stream.feed(embeds, None if tail_mask is None else self.closing_mask(tail_mask), plan)
        self.states = torch.cat([self.states, hidden[:, : self.pending.shape[1]]], dim=1)
        if self.settings.halt_threshold is not None:
            used = (torch.arange(steps, device=counts.device) < counts[:, None])[..., None]
            self.latents, self.states = (
                nn.functional.pad(x, (0, 0, 0, steps - x.shape[1])).to(counts.device) * used
                for x in (self.latents, self.states)
            )
        return hidden


def read_prompt(
    model: PreTrainedModel,
    stream: Stream,
    settings: Settings,
    ids: Tensor,
    mask: Tensor | None,
    given: Tensor,
    plan: Plan,
) -> LatentPass:
    """Feed prompts `[B, P]`, whatever `settings` put before the answer, and then the tokens `given` `[B, T]`."""
    prompt, config = model.embed(ids), model.config
    cue = ids.new_tensor(settings.cue_ids(config)).expand(len(ids), -1)
    tail, result = model.embed(torch.cat([cue, given], dim=1)), LatentPass(model, stream, settings)
    if settings.thinks(config):
        result.think(prompt, mask).close(tail, plan=plan)
    else:
        mask = None if mask is None else nn.functional.pad(mask, (0, tail.shape[1]), value=1)
        result.latents = result.states = stream.feed(join(prompt, prompt, tail), mask, plan)[:, :0]
        result.counts, result.depths = ids.new_zeros(len(ids)), LatentDepths(model, len(ids), 0, None)
    return result
