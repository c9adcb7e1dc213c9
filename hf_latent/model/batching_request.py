"""One request of continuous batching, as slots: its prompt, start, latents, end and cue are all prefill to the engine.

A latent's vector is known only once the slot before it has run, so a chunk must end before the first that is not.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestState

from .configuration_latent import LatentConfig
from .generation_prompts import check_cue, prepare_reply
from .latent_pass import SETTINGS, Settings

# Ids that no token has. The engine itself uses -1.
START, LATENT, END = -2, -3, -4
NEEDS_GENERATE = ("latent_hook", "latent_exit_threshold")


@dataclass
class LatentBatchOutput(GenerationOutput):
    """The stock output, plus how many latents the request used, and whether "auto" wrote a chain, and why."""

    latent_count: int = 0
    used_chain: bool = False
    confidence: float | None = None


@dataclass
class Thinking:
    """What a request keeps when it is preempted. `first` is the position of its first latent."""

    settings: Settings
    prompt_length: int
    first: int
    # A thinking model's tags, which are fed but are part of the reply.
    opener: list[int]
    closer: list[int]
    # How many slots follow the prompt and the opener.
    hidden_positions: int
    is_open: bool
    latents: list[Tensor] = field(default_factory=list)
    # For parallel latents: the state at `start` and at each latent, by position.
    states: dict[int, Tensor] = field(default_factory=dict)
    iteration: int = 0
    confidence: float = 0.0
    used_chain: bool = False

    @property
    def cut(self) -> int | None:
        """The position at which a chunk must end, while the state before it is still needed."""
        return self.first + len(self.latents) if self.is_open else None


@dataclass
class LatentRequest(RequestState):
    thinking: Any = None

    def create_equivalent_initial_request(self) -> "LatentRequest":
        fresh = LatentRequest(self.request_id, [])
        fresh.__dict__.update(vars(super().create_equivalent_initial_request()), thinking=self.thinking)
        return fresh

    def to_generation_output(self) -> LatentBatchOutput:
        output, thinking = super().to_generation_output(), self.thinking
        tags = thinking.opener + ([] if thinking.used_chain else thinking.closer)
        output.prompt_ids = self.initial_tokens[: thinking.prompt_length]
        if output.generated_tokens:
            output.generated_tokens = tags + output.generated_tokens
            # The tags were not chosen, so they score 0 and come with the first token.
            output.logprobs = [0.0] * len(tags) * bool(output.logprobs) + output.logprobs
            output.timestamps = output.timestamps and output.timestamps[:1] * len(tags) + output.timestamps
        confidence = thinking.confidence if thinking.settings.reasoning == "auto" else None
        return LatentBatchOutput(
            **vars(output), latent_count=len(thinking.latents), used_chain=thinking.used_chain, confidence=confidence
        )

    def remove_slots(self, start: int, stop: int) -> None:
        del self.initial_tokens[start:stop]
        self.thinking.hidden_positions -= stop - start
        self._true_initial_tokens -= (stop - start) * bool(self._true_initial_tokens)
        self.remaining_prefill_tokens = self.initial_tokens[self.position_offset :]

    def rewind(self, position: int, window: int | None) -> None:
        """Feed the slots from `position` on again. A sliding `window` that has wrapped has lost those before them."""
        self.position_offset = 0 if window is not None and self.position_offset > window else position
        self.remaining_prefill_tokens = self.initial_tokens[self.position_offset :]


def request_settings(config: LatentConfig, options: GenerationConfig, kwargs: dict[str, Any]) -> Settings:
    """Take a request's settings out of `kwargs`. The rest come from `options`, and then from `config`."""
    chosen = {name: getattr(options, name) for name in SETTINGS if hasattr(options, name)}
    chosen |= {name: kwargs.pop(name) for name in SETTINGS if name in kwargs}
    if chosen.get("early_exit") == "skip" or any(chosen.get(name) is not None for name in NEEDS_GENERATE):
        raise ValueError(
            "continuous batching runs every layer, and takes neither early_exit='skip', latent_exit_threshold nor "
            "latent_hook; use generate for those"
        )
    return Settings.pop_from(chosen, config)


def lay_out(config: LatentConfig, ids: list[int], settings: Settings) -> tuple[list[int], Thinking]:
    """A request's slots, and its state before any has run."""
    if not ids or not 0 <= min(ids) <= max(ids) < config.vocab_size:
        raise ValueError(f"a prompt needs at least one token, and only ids from 0 to {config.vocab_size - 1}")
    opener = prepare_reply(config, settings, torch.tensor([ids]))
    check_cue(config, settings)
    thinks, cue = settings.thinks(config), settings.cue_ids(config)
    hidden = [START, *[LATENT] * settings.num_latent_steps, END] * thinks + cue
    if (limit := config.position_limit) is not None and (needed := len(ids + opener + hidden)) > limit:
        raise ValueError(
            f"the prompt, latents and cue need {needed} positions, but this model's position limit is {limit}; "
            "shorten the prompt"
        )
    is_open = thinks and (settings.num_latent_steps > 0 or settings.reasoning == "auto")
    closer = cue if config.think_close_ids else []
    first = len(ids + opener) + 1
    return ids + opener + hidden, Thinking(settings, len(ids), first, opener, closer, len(hidden), is_open)


def check_prompts(config: LatentConfig, inputs: list[list[int]], settings: Settings) -> None:
    for index, ids in enumerate(inputs):
        try:
            lay_out(config, list(ids), Settings(**vars(settings)))
        except ValueError as error:
            raise ValueError(f"prompt {index}: {error}") from None
