"""`LatentStep`: making the next latent, halting, and falling back on the written chain.

It holds no cache and runs no backbone, so any driver can use it: `LatentRollout` and the llama.cpp runner, which own
their loops, and continuous batching and vLLM, which call it back. The decisions take a number, or a tensor with one
for each row.
"""

from typing import Any

import torch
from torch import Tensor

from .modules import HasLatentModules
from .options import ReasoningOptions


class LatentStep:
    def __init__(self, model: HasLatentModules, options: ReasoningOptions) -> None:
        assert model.thinker is not None and model.halt_head is not None
        self.projector, self.halt_head, self.options = model.thinker, model.halt_head, options

    def __call__(self, states: Tensor) -> Tensor:
        """Hidden states `[..., D]`, after the final norm, to the latents that follow them."""
        return self.projector(states)

    def hooked(self, latents: Tensor, first_step: int) -> Tensor:
        """`latents` `[B, n, D]` after the caller's `latent_hook`, if there is one."""
        if (hook := self.options.latent_hook) is None:
            return latents
        results = []
        for step, latent in enumerate(latents.unbind(1), first_step):
            replaced = hook(step, latent)
            if replaced is not None and replaced.shape != latent.shape:
                raise ValueError(
                    f"latent_hook returned shape {list(replaced.shape)}, but must keep {list(latent.shape)}"
                )
            results.append(latent if replaced is None else replaced.to(latent))
        return torch.stack(results, dim=1)

    def confidence(self, states: Tensor) -> Tensor:
        """The halting head's probability `[...]` that the answer is ready, from the states `[..., D]` at latents."""
        return self.halt_head(states).sigmoid()

    def halts(self, confidence: Any) -> Any:
        """Whether thinking ends at a latent with this confidence."""
        return self.options.halt_threshold is not None and confidence > self.options.halt_threshold

    def falls_back(self, highest_confidence: Any) -> Any:
        """Whether, under "auto", a row writes its chain. A sigmoid can round to 1, and 1 must always fall back."""
        return (highest_confidence < self.options.min_confidence) | (self.options.min_confidence == 1)

    @property
    def parallel_iterations(self) -> int:
        """How often parallel latents are made; 0 for sequential ones. After N times, they equal sequential ones."""
        return min(self.options.latent_iterations or 0, self.options.num_latent_steps)

    def parallel_inputs(self, start_state: Tensor, latent_states: Tensor | None) -> Tensor:
        """The states `[B, N, D]` from which a Jacobi iteration makes all latents.

        `start_state` `[B, 1, D]` is the state at START, and `latent_states` are those of the previous iteration.
        """
        if latent_states is None:
            return start_state.expand(-1, self.options.num_latent_steps, -1)
        return torch.cat([start_state, latent_states[:, :-1]], dim=1)
