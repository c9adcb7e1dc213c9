"""What a request of continuous batching does when the engine reaches its next latent: what its `Thinking` says."""

import torch
from torch import Tensor

from ..latents.rollout import parallel_inputs
from ..modules import LatentModules
from ..trust.familiar import distances, state_scale
from .request import LatentRequest


def advance_sequential(model: LatentModules, requests: list[LatentRequest], states: Tensor) -> None:
    """Each of `requests` is at a latent boundary, with `states` `[R, D]`: it gets a latent, or halts."""
    assert model.thinker is not None and model.halt_head is not None
    measured = torch.stack([model.halt_head(states).sigmoid(), distances(states, state_scale(model.config))], 1).cpu()
    for request, latent, values in zip(requests, model.thinker(states), measured, strict=True):
        state = request.latent_state
        state.evidence.distances += values[1:].tolist() if state.latents else []
        goes_on = bool(state.thinking.advance(values[:1]).goes_on)
        state.is_thinking = goes_on and state.thinking.needs_state
        if goes_on:
            state.latents.append(latent)
        else:
            most = state.plan.options.num_latent_steps
            request.remove_slots(state.first_latent + len(state.latents), state.first_latent + most)


def advance_parallel(model: LatentModules, request: LatentRequest, window: int | None) -> None:
    """One Jacobi iteration: every latent is made anew from the state before it, and all are fed again."""
    state = request.latent_state
    options, positions = state.plan.options, range(state.start_position, state.next_latent_position or 0)
    states = torch.stack([state.states[position] for position in positions])[None]
    inputs = parallel_inputs(options, states[:, :1], states[:, 1:] if state.iteration else None)
    assert model.thinker is not None
    state.latents = list(model.thinker(inputs)[0])
    state.iteration += 1
    state.is_thinking = state.iteration < options.parallel_iterations
    if state.iteration > 1:
        request.rewind(state.first_latent, window)
