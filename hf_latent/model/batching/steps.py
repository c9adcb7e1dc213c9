"""What a request of continuous batching does when the engine reaches its next latent: `LatentStep`, called back."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..latents.step import LatentStep
from .request import LatentRequest

if TYPE_CHECKING:
    from ..modeling_latent import LatentForCausalLM


def advance_sequential(
    model: "LatentForCausalLM", requests: list[LatentRequest], states: Tensor, window: int | None
) -> None:
    """Each of `requests` is at a latent boundary, with `states` `[R, D]`: it gets a latent, halts, or falls back."""
    steps = [LatentStep(model, request.latent_state.plan.options) for request in requests]
    asks_head = any(step.options.halt_threshold is not None or step.options.reasoning == "auto" for step in steps)
    # The steps differ only in their thresholds, so the first can run the modules for all.
    confidences = steps[0].confidence(states).tolist() if asks_head else [0.0] * len(requests)
    for request, step, latent, confidence in zip(requests, steps, steps[0](states), confidences, strict=True):
        state, most, is_auto = request.latent_state, step.options.num_latent_steps, step.options.reasoning == "auto"
        if count := len(state.latents):
            state.highest_confidence = max(state.highest_confidence, confidence)
        if count < most and not (count and step.halts(confidence)):
            state.latents.append(latent)
            state.is_thinking = count + 1 < most or is_auto
            continue
        state.is_thinking = False
        request.remove_slots(state.first_latent + count, state.first_latent + most)
        if is_auto and step.falls_back(state.highest_confidence):
            state.used_chain = True
            request.remove_slots(state.start_position, len(request.initial_tokens))
            request.rewind(state.start_position - 1, window)


def advance_parallel(model: "LatentForCausalLM", request: LatentRequest, window: int | None) -> None:
    """One Jacobi iteration: every latent is made anew from the state before it, and all are fed again."""
    state = request.latent_state
    step, positions = (
        LatentStep(model, state.plan.options),
        range(state.start_position, state.next_latent_position or 0),
    )
    states = torch.stack([state.states[position] for position in positions])[None]
    state.latents = list(step(step.parallel_inputs(states[:, :1], states[:, 1:] if state.iteration else None))[0])
    state.iteration += 1
    state.is_thinking = state.iteration < step.parallel_iterations
    if state.iteration > 1:
        request.rewind(state.first_latent, window)
