"""What a request of continuous batching does at its cut: the latent steps of `latent_steps`, a request at a time."""

from typing import Any

import torch
from torch import Tensor

from .batching_request import LatentRequest


def advance_sequential(model: Any, requests: list[LatentRequest], states: Tensor, window: int | None) -> None:
    """Each of `requests` has reached its cut, with `states` `[R, D]`: it gets a latent, halts, or falls back."""
    latents = model.thinker(states)
    asks = [
        one.thinking.settings.halt_threshold is not None or one.thinking.settings.reasoning == "auto"
        for one in requests
    ]
    readiness = model.halt_head(states).sigmoid().tolist() if any(asks) else [0.0] * len(requests)
    for request, latent, ready in zip(requests, latents, readiness, strict=True):
        thinking = request.thinking
        settings, count = thinking.settings, len(thinking.latents)
        steps, threshold = settings.num_latent_steps, settings.halt_threshold
        thinking.confidence = max(thinking.confidence, ready * (count > 0))
        if count < steps and not (count and threshold is not None and ready > threshold):
            thinking.latents.append(latent)
            thinking.is_open = count + 1 < steps or settings.reasoning == "auto"
            continue
        thinking.is_open = False
        request.remove_slots(thinking.first + count, thinking.first + steps)
        if settings.reasoning == "auto" and settings.writes_chain(thinking.confidence):
            thinking.used_chain = True
            request.remove_slots(thinking.first - 1, len(request.initial_tokens))
            request.rewind(thinking.first - 2, window)


def advance_parallel(model: Any, request: LatentRequest, window: int | None) -> None:
    """One Jacobi iteration: every latent is made anew from the state before it, and all are fed again."""
    thinking = request.thinking
    steps, first = thinking.settings.num_latent_steps, thinking.first
    sources = [thinking.states[first - 1 + index * bool(thinking.iteration)] for index in range(steps)]
    thinking.latents, thinking.iteration = list(model.thinker(torch.stack(sources))), thinking.iteration + 1
    thinking.is_open = thinking.iteration < min(thinking.settings.latent_iterations, steps)
    if thinking.iteration > 1:
        request.rewind(first, window)
