"""The latent steps, shared by training and generation, and the cached stream that they are fed into."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from .layers import Plan, following

LatentHook = Callable[[int, Tensor], Tensor | None]


def fork_cache(cache: Cache) -> Cache:
    """A cache that goes on from this one without changing it. Keys and values are shared, not copied."""
    fork = copy.copy(cache)
    fork.layers = [fork_layer(layer) for layer in cache.layers]
    return fork


def fork_layer(layer: Any) -> Any:
    fork = copy.copy(layer)
    for name, value in vars(layer).items():
        # Recurrent layers overwrite their counters, and the states in their dicts, in place.
        if isinstance(value, dict):
            setattr(fork, name, {key: _own(item) for key, item in value.items()})
        elif name not in ("keys", "values"):
            setattr(fork, name, _own(value))
    return fork


def _own(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def decoder_of(backbone: PreTrainedModel) -> PreTrainedModel:
    """The backbone without its head. `base_model` misses it where a family misnames its prefix."""
    return next((child for child in backbone.children() if isinstance(child, PreTrainedModel)), backbone)


class Stream:
    """A batch of sequences that grow in a cache. Only its first piece may be padded on the left."""

    def __init__(self, backbone: PreTrainedModel, cache: Cache) -> None:
        self.backbone, self.cache = backbone, cache
        self.decoder = decoder_of(backbone)
        self.takes_positions = "position_ids" in inspect.signature(backbone.forward).parameters
        self.length = 0
        self.mask: Tensor | None = None
        self.padding: Tensor | int = 0
        # A row that has ended is still fed padding while its batch goes on, and then stays at the last position.
        self.position_limit: int | None = None

    def advance(self, length: int, device: torch.device, valid: Tensor | None = None) -> dict[str, Any]:
        """Claim the next `length` positions, and return the backbone's arguments for them."""
        if valid is None:
            positions = torch.arange(self.length, self.length + length, device=device)[None] - self.padding
        else:
            # Padding repeats a real position, so that it cannot pass the position limit.
            positions = (valid.cumsum(1) - 1 + self.length - self.padding).clamp(min=0)
        if self.position_limit is not None and self.length + length > self.position_limit:
            positions = positions.clamp(max=self.position_limit - 1)
        if self.length == 0 and valid is not None:
            self.mask, self.padding = valid, length - valid.sum(1, keepdim=True)
        elif self.mask is not None:
            # Causality already hides padding on the right.
            self.mask = nn.functional.pad(self.mask, (0, length), value=1)
        self.length += length
        inputs = {"cache": self.cache, "attention_mask": self.mask, "use_cache": True, "return_dict": True}
        return {**inputs, "position_ids": positions} if self.takes_positions else inputs

    def rewind(self, length: int) -> None:
        """Give the last `length` positions back. The cache is the caller's to crop."""
        self.length -= length
        self.mask = None if self.mask is None else self.mask[:, : self.length]

    def feed(self, embeds: Tensor, valid: Tensor | None = None, plan: Plan | None = None) -> Tensor:
        """Append `embeds` `[B, T, D]`, of which `valid` `[B, T]` are real, and return their final hidden states."""
        with following(plan):
            inputs = self.advance(embeds.shape[1], embeds.device, valid)
            return self.decoder(inputs_embeds=embeds, **inputs).last_hidden_state

    def fork(self) -> "Stream":
        fork = copy.copy(self)
        fork.cache = fork_cache(self.cache)
        return fork


class Thinker(nn.Module):
    """The `start` and `end` vectors, and the projection from a hidden state to the next latent."""

    def __init__(self, hidden_size: int, embedding_scale: float) -> None:
        super().__init__()
        self.start = nn.Parameter(torch.randn(hidden_size) * embedding_scale)
        self.end = nn.Parameter(torch.randn(hidden_size) * embedding_scale)
        norm = nn.LayerNorm(hidden_size)
        nn.init.constant_(norm.weight, embedding_scale)
        self.projection = nn.Sequential(
            nn.Linear(hidden_size, hidden_size), nn.GELU(), nn.Linear(hidden_size, hidden_size), norm
        )

    def forward(self, states: Tensor) -> Tensor:
        return self.projection(states.to(self.start))


def join(like: Tensor, *pieces: Tensor) -> Tensor:
    """Concatenate pieces `[D]`, `[T, D]` or `[B, T, D]` in time, with the batch, dtype and device of `like`."""
    return torch.cat([torch.atleast_2d(piece).to(like).expand(len(like), -1, -1) for piece in pieces], dim=1)


class Thought(NamedTuple):
    """Latents `[B, n, D]`, and the states `[B, m, D]` of the first m. The rest have not been fed yet.

    The caller feeds those together with `end` and the cue, which saves a pass.
    """

    latents: Tensor
    states: Tensor

    @property
    def pending(self) -> Tensor:
        return self.latents[:, self.states.shape[1] :]


def think(
    thinker: Thinker,
    stream: Stream,
    opening: Tensor,
    steps: int,
    iterations: int | None = None,
    *,
    valid: Tensor | None = None,
    hook: LatentHook | None = None,
    should_stop: Callable[[int, Tensor], bool] | None = None,
    plan: Callable[[], Plan | None] = lambda: None,
) -> Thought:
    """Feed `opening` `[B, T, D]` and `start`, then take latent steps. `should_stop(count, state)` may end them."""
    valid = None if valid is None else nn.functional.pad(valid, (0, 1), value=1)
    state = stream.feed(join(opening, opening, thinker.start), valid, plan())[:, -1:]
    nothing = opening[:, :0]

    def latents_from(states: Tensor, first_step: int) -> Tensor:
        latents = thinker(states).to(opening)
        return latents if hook is None else _hooked(hook, latents, first_step)

    if iterations is not None and steps:
        # Jacobi iteration: after t passes, the first t states are those of sequential steps.
        sources = state.expand(-1, steps, -1)
        for _ in range(min(iterations, steps) - 1):
            outputs = stream.fork().feed(latents_from(sources, 0), plan=plan())
            sources = torch.cat([state, outputs[:, :-1]], dim=1)
        return Thought(latents_from(sources, 0), state[:, :0])

    latents, states = [nothing], [state[:, :0]]
    for step in range(steps):
        latents.append(latents_from(state, step))
        if step == steps - 1:
            break
        state = stream.feed(latents[-1], plan=plan())
        states.append(state)
        if should_stop is not None and should_stop(step + 1, state[:, 0]):
            break
    return Thought(torch.cat(latents, dim=1), torch.cat(states, dim=1))


def _hooked(hook: LatentHook, latents: Tensor, first_step: int) -> Tensor:
    results = []
    for step, latent in enumerate(latents.unbind(1), first_step):
        replaced = hook(step, latent)
        if replaced is not None and replaced.shape != latent.shape:
            raise ValueError(f"latent_hook returned shape {list(replaced.shape)}, but must keep {list(latent.shape)}")
        results.append(latent if replaced is None else replaced.to(latent))
    return torch.stack(results, dim=1)
