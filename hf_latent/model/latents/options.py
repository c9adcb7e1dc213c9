"""`ReasoningOptions`: how one call reasons and exits, from its arguments and the model's config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from ..configuration_latent import DEFAULT_CHUNK_THRESHOLD, LatentConfig, check_settings

LatentHook = Callable[[int, Tensor], Tensor | None]
NONE_TURNS_OFF = ("halt_threshold", "latent_iterations", "latent_exit_threshold")
DERIVED = ("ready_threshold", "asks_halting_head")


@dataclass(frozen=True)
class ReasoningOptions:
    """The fields are those of `LatentConfig`, `generate`'s `latent_hook`, and these.

    Attributes:
        cut_temperature: Samples where chunks end, by logistic noise of this scale on the threshold's logit.
        ready_threshold: Latents that never get the halting head above this have run out. None where they cannot.
        asks_halting_head: Whether "auto" takes that head's highest value for the confidence.
    """

    reasoning: str
    num_latent_steps: int
    latent_iterations: int | None
    early_exit: str
    exit_threshold: float
    skip_min_probability: float
    halt_threshold: float | None
    min_confidence: float
    latent_exit_threshold: float | None
    chunk_threshold: float = DEFAULT_CHUNK_THRESHOLD
    latent_hook: LatentHook | None = None
    cut_temperature: float | None = None
    ready_threshold: float | None = None
    asks_halting_head: bool = False

    @classmethod
    def resolve(cls, config: LatentConfig, arguments: Mapping[str, Any]) -> "ReasoningOptions":
        """Each option from `arguments`, or else from `config`. Other keys are ignored."""
        values: dict[str, Any] = {}
        for name in REASONING_OPTIONS:
            default = getattr(config, name, None)
            value = arguments.get(name, default)
            values[name] = default if value is None and name not in NONE_TURNS_OFF else value
        check_settings(**values)
        config.check_exits(values["early_exit"], values["latent_exit_threshold"])
        config.check_readable(values)
        if values["chunk_threshold"] is None:
            del values["chunk_threshold"]
        elif arguments.get("chunk_threshold") is not None and not config.is_readable:
            raise ValueError("chunk_threshold is set, but this model has no readable latents; leave it out")
        if (scale := values["cut_temperature"]) is not None and not (config.is_readable and scale > 0):
            raise ValueError(f"cut_temperature is {scale}, but must be above 0, and needs readable latents")
        if values["num_latent_steps"] and not config.num_latent_steps:
            raise ValueError("num_latent_steps must be 0: this model was built with none, so it has no projection")
        if values["reasoning"] == "auto" and not config.num_latent_steps:
            raise ValueError("reasoning='auto' chooses between latents and a chain, but this model has no latents")
        values["asks_halting_head"] = values["reasoning"] == "auto" and config.auto_by_halting
        if values["halt_threshold"] is not None and config.trained_halt_threshold is not None:
            values["ready_threshold"] = min(values["halt_threshold"], config.trained_halt_threshold)
        elif values["halt_threshold"] is not None and values["asks_halting_head"]:
            # A row that halted below `min_confidence` would write a chain that it may not need.
            values["halt_threshold"] = max(values["halt_threshold"], values["min_confidence"])
        return cls(**values)

    @property
    def parallel_iterations(self) -> int:
        """How often parallel latents are made; 0 for sequential ones. After N times, they equal sequential ones."""
        return min(self.latent_iterations or 0, self.num_latent_steps)

    @property
    def needs_last_state(self) -> bool:
        """Whether the halting head must also read the state at the last latent that a row may take."""
        return self.ready_threshold is not None or self.asks_halting_head

    def halts(self, readiness: Tensor) -> Tensor:
        """Whether thinking ends at latents where the halting head has this value, which is never above 1."""
        return readiness > (1 if self.halt_threshold is None else self.halt_threshold)

    def has_run_out(self, latents: int, highest_readiness: float) -> bool:
        """Latents that were not trained to halt are meant to be all taken, and so never do."""
        is_at_limit = 0 < self.num_latent_steps <= latents
        return is_at_limit and self.ready_threshold is not None and highest_readiness <= self.ready_threshold

    def falls_back(self, confidence: float) -> bool:
        """Whether an answer gives way to a written chain. A probability can round to 1, and 1 must always fall back."""
        return self.reasoning == "auto" and (confidence < self.min_confidence or self.min_confidence == 1)

    def hooked(self, latents: Tensor, first_step: int) -> Tensor:
        """`latents` `[B, n, D]` after the caller's `latent_hook`, if there is one."""
        if self.latent_hook is None:
            return latents
        results = []
        for step, latent in enumerate(latents.unbind(1), first_step):
            replaced = self.latent_hook(step, latent)
            if replaced is not None and replaced.shape != latent.shape:
                raise ValueError(
                    f"latent_hook returned shape {list(replaced.shape)}, but must keep {list(latent.shape)}"
                )
            results.append(latent if replaced is None else replaced.to(latent))
        return torch.stack(results, dim=1)


REASONING_OPTIONS = tuple(field.name for field in fields(ReasoningOptions) if field.name not in DERIVED)


def options_in(generation: GenerationConfig | None) -> dict[str, Any]:
    """The reasoning options that have been added to a `GenerationConfig`."""
    return {name: getattr(generation, name) for name in REASONING_OPTIONS if hasattr(generation, name)}
