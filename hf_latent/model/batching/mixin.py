"""The entry points of continuous batching.

The engine builds on internals of Transformers, and a published checkpoint's code can never be mended. So its modules
are imported at the first use: if those internals change, the checkpoint still loads and generates.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from transformers import GenerationConfig

from ..generation.mixin import merged_generation_config
from ..latents.options import REASONING_OPTIONS
from ..score import ScoreMixin

if TYPE_CHECKING:
    from transformers import ContinuousBatchingConfig

    from .engine import LatentBatchingManager

# The keyword arguments of `generate_batch` that are about the engine, and not about the tokens.
ENGINE_ARGUMENTS = ("continuous_batching_config", "record_timestamps", "progress_bar", "persistent_manager", "warmup")


@contextmanager
def _importing_the_engine() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"continuous batching does not fit this version of Transformers ({error}); use generate, or install "
            "hf_latent, whose code then replaces the checkpoint's"
        ) from error


class BatchingMixin(ScoreMixin):
    @torch.no_grad()
    def init_continuous_batching(
        self,
        generation_config: GenerationConfig | None = None,
        continuous_batching_config: "ContinuousBatchingConfig | None" = None,
        workload_hints: Any = None,
    ) -> "LatentBatchingManager":
        """Transformers' continuous batching, with latents, at full depth.

        Args:
            generation_config: It may also hold the settings of `generate` for reasoning and latents.
            continuous_batching_config, workload_hints: As in Transformers.

        Returns:
            The stock manager. Its `add_request` takes those settings too, and its results add `latent_count`,
            `ran_out`, `used_chain`, and the confidence and flags of a `Prediction`.
        """
        with _importing_the_engine():
            from .startup import open_manager

        if generation_config is not None and not getattr(generation_config, "has_defaults", False):
            generation_config = merged_generation_config(self, generation_config, {})
        return open_manager(self, generation_config, continuous_batching_config, workload_hints)

    def generate_batch(
        self,
        inputs: list[list[int]],
        generation_config: GenerationConfig | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """Answer many prompts by continuous batching.

        Args:
            inputs: The prompts' ids, without padding.
            generation_config: As in Transformers.
            **kwargs: Those of the stock call, and the options of `generate`. One that cannot be honoured is refused.

        Returns:
            Each request's output, by its id, in the order of the prompts.
        """
        with _importing_the_engine():
            from .request import plan_requests

        for_engine = {name: kwargs.pop(name) for name in ENGINE_ARGUMENTS if name in kwargs}
        arguments = {name: value for name, value in kwargs.items() if value is not None or name != "max_new_tokens"}
        generation = merged_generation_config(self, generation_config, arguments)
        # The stock call would only log an error in a prompt, and return nothing.
        plan_requests(self.config, generation, arguments, inputs)
        vars(generation).update({name: arguments[name] for name in REASONING_OPTIONS if name in arguments})
        # The stock call hands this to `init_continuous_batching`, which must not fill in an explicit None.
        generation.has_defaults = True
        return super().generate_batch(inputs, generation, *args, **for_engine)
