"""What a request of continuous batching does when the engine reaches its next latent: what its `Thinking` says."""

import torch
from torch import Tensor

from ..latents.layout import LATENT
from ..latents.rollout import parallel_inputs
from ..latents.thinking import CHAIN
from ..modules import LatentModules
from .request import LatentRequest


def advance_sequential(model: LatentModules, requests: list[LatentRequest], states: Tensor, window: int | None) -> None:
    """Each of `requests` is at a latent boundary, with `states` `[R, D]`: it gets a latent, halts, or falls back."""
    assert model.thinker is not None and model.halt_head is not None
    options = [request.latent_state.plan.options for request in requests]
    asks_head = any(own.halt_threshold is not None or own.reasoning == "auto" for own in options)
    confidences = model.halt_head(states).sigmoid().cpu().split(1) if asks_head else [None] * len(requests)
    for request, latent, confidence in zip(requests, model.thinker(states), confidences, strict=True):
        state = request.latent_state
        slot = int(state.thinking.advance(confidence).next_slots)
        state.is_thinking = slot == LATENT and state.thinking.needs_state
        if slot == LATENT:
            state.latents.append(latent)
            continue
        unused = state.first_latent + len(state.latents), state.first_latent + state.plan.options.num_latent_steps
        request.remove_slots(*unused)
        if slot == CHAIN:
            state.used_chain = True
            request.remove_slots(state.start_position, len(request.initial_tokens))
            request.rewind(state.start_position - 1, window)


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
