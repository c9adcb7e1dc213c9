"""`exit_map="attention"`: one small attention block that stands in for the layers after an exit.

It reads the exit layer's outputs at the prompt and at every token since, so it keeps keys and values of its own.
"""

import torch
from torch import Tensor, nn

from ..backbone.layer_pass import LayerPass
from ..backbone.runner import BackboneRunner
from .gates import ExitGate, rms_norm

HEAD_WIDTH, ROTARY_BASE = 64, 10_000.0
# The memory grows by this many positions at a time.
MEMORY_STEP = 128


class MapMemory:
    """One map's keys and values `[B, heads, capacity, width]`. Each row fills its first `lengths` positions."""

    def __init__(self, rows: int) -> None:
        self.lengths = [0] * rows
        self.stored: list[Tensor] = []

    def append(self, keys: Tensor, values: Tensor, positions: Tensor, key_offsets: Tensor) -> list[Tensor]:
        """Write at `positions` `[B, T]`, each head's keys shifted by `key_offsets`, and return all that is filled."""
        self.lengths = [length + keys.shape[2] for length in self.lengths]
        self.stored, filled = self.stored or [keys[:, :, :0], values[:, :, :0]], max(self.lengths)
        if (missing := filled + 1 - self.stored[0].shape[2]) > 0:
            self.stored = [nn.functional.pad(x, (0, 0, 0, missing + MEMORY_STEP)) for x in self.stored]
        indices = positions[:, None, :, None].expand_as(keys)
        self.stored[0].scatter_(2, indices + key_offsets, keys)
        self.stored[1].scatter_(2, indices, values)
        return [x[:, :, :filled] for x in self.stored]

    def drop_last(self, counts: list[int]) -> None:
        self.lengths = [length - count for length, count in zip(self.lengths, counts, strict=True)]

    def keep_rows(self, rows: list[int]) -> None:
        self.lengths, self.stored = [self.lengths[row] for row in rows], [x[rows] for x in self.stored]


class AttentionMap(nn.Module):
    """Attention and an MLP. A new one changes only its input's scale.

    Half of the heads shift their keys by one position, so that this one block can act as an induction head.
    """

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.heads = max(2, hidden_size // HEAD_WIDTH)
        inner = self.heads * HEAD_WIDTH
        self.qkv, self.attended = nn.Linear(hidden_size, 3 * inner, bias=False), nn.Linear(inner, hidden_size)
        self.up, self.down = nn.Linear(hidden_size, hidden_size), nn.Linear(hidden_size, hidden_size)
        with torch.no_grad():
            # Equal tokens match from the start.
            self.qkv.weight[inner : 2 * inner] = self.qkv.weight[:inner]
            for weight in (*self.attended.parameters(), *self.down.parameters()):
                weight.zero_()

    def forward(self, states: Tensor, memory: MapMemory | None = None) -> Tensor:
        """Map `states` `[B, T, D]`, padded on the right, which follow what `memory` holds."""
        x, memory = rms_norm(states).to(self.qkv.weight), memory or MapMemory(len(states))
        positions = torch.tensor(memory.lengths, device=x.device)[:, None] + torch.arange(x.shape[1], device=x.device)
        projected = self.qkv(x).unflatten(-1, (3, self.heads, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        queries, keys = _rotated(projected[:2], positions)
        key_offsets = torch.arange(self.heads, device=x.device)[:, None, None] % 2
        is_first = not any(memory.lengths)
        keys, values = memory.append(keys, projected[2], positions, key_offsets)
        # A mask over a whole prompt would grow with its square.
        visible = None if is_first else torch.arange(keys.shape[2], device=x.device) <= positions[:, None, :, None]
        attended = nn.functional.scaled_dot_product_attention(queries, keys, values, visible, is_causal=is_first)
        x = x + self.attended(attended.transpose(1, 2).flatten(2))
        return (x + self.down(nn.functional.gelu(self.up(rms_norm(x).to(x))))).to(states)


def _rotated(x: Tensor, positions: Tensor) -> Tensor:
    """Rotary positions for `x` `[..., B, heads, T, width]`."""
    rates = ROTARY_BASE ** -torch.linspace(0, 1, HEAD_WIDTH // 2, device=x.device)
    angles = positions[:, None, :, None] * rates
    cos, sin, (first, second) = angles.cos().to(x), angles.sin().to(x), x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


def draft_logit(gate: ExitGate, mapped: Tensor, top_probability: Tensor) -> Tensor:
    """The log-odds that an attention map's top token is full depth's. The gate corrects the map's own probability."""
    correction = gate.gate_proj(rms_norm(mapped.detach())).squeeze(-1)
    return top_probability.logit(eps=1e-4) + correction.to(top_probability)


@torch.no_grad()
def exit_states(runner: BackboneRunner, layers: list[int], ids: Tensor) -> dict[int, Tensor]:
    """Each exit layer's raw outputs `[B, T, D]` for `ids` `[B, T]`, padded on the right. No later layer runs."""
    layer_pass = LayerPass(record=True, stop_after=lambda layer, _: layer == layers[-1])
    runner.run(runner.embed(ids), {"use_cache": False}, layer_pass)
    return {layer: layer_pass.hidden_states[layer + 1] for layer in layers}
