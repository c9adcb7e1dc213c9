"""`ReasoningOptions`: how one call reasons and exits, from its arguments and the model's config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from torch import Tensor
from transformers import GenerationConfig

from ..configuration_latent import LatentConfig, check_settings

LatentHook = Callable[[int, Tensor], Tensor | None]
NONE_TURNS_OFF = ("halt_threshold", "latent_iterations", "latent_exit_threshold")


@dataclass(frozen=True)
class ReasoningOptions:
    """The fields are those of `LatentConfig`, and `generate`'s `latent_hook`."""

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
    def resolve(cls, config: LatentConfig, arguments: Mapping[str, Any]) -> "ReasoningOptions":
        """Each option from `arguments`, or else from `config`. Other keys are ignored."""
        values: dict[str, Any] = {}
        for name in REASONING_OPTIONS:
            default = getattr(config, name, None)
            value = arguments.get(name, default)
            values[name] = default if value is None and name not in NONE_TURNS_OFF else value
        check_settings(**values)
        config.check_exits(values["early_exit"], values["latent_exit_threshold"])
        if values["num_latent_steps"] and not config.num_latent_steps:
            raise ValueError("num_latent_steps must be 0: this model was built with none, so it has no projection")
        if values["reasoning"] == "auto":
            if not config.num_latent_steps:
                raise ValueError("reasoning='auto' chooses between latents and a chain, but this model has no latents")
            if values["halt_threshold"] is not None and config.trained_halt_threshold is None:
                # A row that halted below `min_confidence` would write a chain that it may not need. Teacher-forced
                # latents are the exception: what they do past the end of a chain was never trained.
                values["halt_threshold"] = max(values["halt_threshold"], values["min_confidence"])
        return cls(**values)


REASONING_OPTIONS = tuple(field.name for field in fields(ReasoningOptions))


def options_in(generation: GenerationConfig | None) -> dict[str, Any]:
    """The reasoning options that have been added to a `GenerationConfig`."""
    return {name: getattr(generation, name) for name in REASONING_OPTIONS if hasattr(generation, name)}
