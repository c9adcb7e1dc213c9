"""The latent steps: the modules that make and halt them, and the loop that feeds them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .backbone_layers import Plan
from .backbone_stream import Stream, join
from .exit_gate import Float32Linear, closed_linear, rms_norm

LatentHook = Callable[[int, Tensor], Tensor | None]


class StateScaler(nn.Module):
    """Standardizes hidden states by a fixed mean and spread.

    Some pretrained models' states are nearly all one constant vector, which a new linear layer cannot learn around.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(hidden_size))
        self.register_buffer("std", torch.ones(hidden_size))

    def forward(self, states: Tensor) -> Tensor:
        return ((states - self.mean) / self.std).to(states.dtype)


class Thinker(nn.Module):
    """The `start` and `end` vectors, and the projection from a hidden state to the next latent."""

    def __init__(
        self, hidden_size: int, embedding_scale: float, projects: bool = True, gain: float | None = None
    ) -> None:
        """Unless it `projects`, a latent is the hidden state itself. `gain` is the projection's first scale."""
        super().__init__()
        self.start = nn.Parameter(torch.randn(hidden_size) * embedding_scale)
        self.end = nn.Parameter(torch.randn(hidden_size) * embedding_scale)
        self.scaler: nn.Module = nn.Identity()
        self.projection = nn.Sequential()
        if projects:
            norm = nn.LayerNorm(hidden_size)
            nn.init.constant_(norm.weight, embedding_scale if gain is None else gain)
            self.projection = nn.Sequential(
                nn.Linear(hidden_size, hidden_size), nn.GELU(), nn.Linear(hidden_size, hidden_size), norm
            )

    def forward(self, states: Tensor) -> Tensor:
        return self.projection(self.scaler(states.to(self.start)))

    def predict_codes(self, states: Tensor) -> Tensor:
        """The first half of `forward`. A code is a latent before its learnt scale and shift, with unit variance."""
        *layers, norm = self.projection
        projected = nn.Sequential(self.scaler, *layers)(states.to(self.start))
        return nn.functional.layer_norm(projected.float(), norm.normalized_shape)

    def latents_from_codes(self, codes: Tensor) -> Tensor:
        """The second half of `forward`."""
        norm = self.projection[-1]
        return torch.addcmul(norm.bias, codes, norm.weight)


class HaltHead(nn.Module):
    """Latent states `[..., D]` to the logit `[...]` of "the answer is ready"."""

    def __init__(self, hidden_size: int, width: int = 128) -> None:
        super().__init__()
        self.scaler: nn.Module = nn.Identity()
        self.hidden = Float32Linear(hidden_size, width)
        self.ready = closed_linear(width)

    def forward(self, states: Tensor) -> Tensor:
        return self.ready(nn.functional.gelu(self.hidden(rms_norm(self.scaler(states))))).squeeze(-1)


def set_state_scalers(model: Any, scales_states: bool) -> None:
    """Give the modules that read latent states new scalers, which change nothing until they are filled, or none."""
    model.config.scales_states = scales_states
    for reader in (model.thinker, model.halt_head):
        reader.scaler = StateScaler(len(model.thinker.start)).to(model.device) if scales_states else nn.Identity()


class Halting:
    """Which rows have stopped thinking. `counts` `[B]` are the latents that each row keeps."""

    def __init__(self, head: HaltHead, threshold: float, counts: Tensor, may_stop: bool = True) -> None:
        """Unless it `may_stop`, every step is run, with the same result. Sharded ranks must all run the same."""
        self.head, self.threshold, self.counts, self.may_stop = head, threshold, counts, may_stop
        self.some_halted = self.all_halted = False

    def update(self, count: int, state: Tensor, may_wait: bool) -> None:
        """Ask the head after latent `count`. Unless it `may_wait` for the device, the steps run to their end."""
        ready = (self.head(state).sigmoid() > self.threshold).to(self.counts.device)
        self.counts = self.counts.masked_fill(ready & (self.counts > count), count)
        halted = (self.counts <= count).tolist() if may_wait and self.may_stop else [True, False]
        self.some_halted, self.all_halted = any(halted), all(halted)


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
    halting: Halting | None = None,
    after_latent: Callable[[int], None] = lambda count: None,
    plan: Callable[[], Plan | None] = lambda: None,
) -> Thought:
    """Feed `opening` `[B, T, D]` and `start`, then take latent steps. A row that has halted keeps no later one."""
    valid = None if valid is None else nn.functional.pad(valid, (0, 1), value=1)
    state = stream.feed(join(opening, opening, thinker.start), valid, plan())[:, -1:]
    nothing = state[:, :0].to(opening)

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
        before = stream.fork() if halting is not None and halting.some_halted else None
        if step == steps - 1 and before is None:
            latents.append(latents_from(state, step))
            break
        if hook is None:
            latent, state = stream.feed_latent(thinker, state, plan())
        else:
            state = stream.feed(latent := latents_from(state, step), plan=plan())
        latents.append(latent)
        states.append(state)
        after_latent(step + 1)
        if halting is not None:
            if before is not None:
                stream.restore_rows(before, halting.counts <= step)
            halting.update(step + 1, state[:, 0], may_wait=not stream.is_static)
            if halting.all_halted:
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
