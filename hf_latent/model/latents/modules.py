"""The trained modules that make latents and halt them, and the vectors that a layout's slots stand for."""

from typing import cast

import torch
from torch import Tensor, nn

from ..backbone.runner import BackboneRunner
from ..exits.gates import Float32Linear, closed_linear, rms_norm
from .layout import END, LATENT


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


class LatentProjector(nn.Module):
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
        projected = self.projection[:-1](self.scaler(states.to(self.start)))
        return nn.functional.layer_norm(projected.float(), projected.shape[-1:])

    def latents_from_codes(self, codes: Tensor) -> Tensor:
        """The second half of `forward`."""
        norm = cast(nn.LayerNorm, self.projection[-1])
        return torch.addcmul(norm.bias, codes, norm.weight)

    def codes_of(self, latents: Tensor) -> Tensor:
        """The inverse of `latents_from_codes`."""
        norm = cast(nn.LayerNorm, self.projection[-1])
        return (latents - norm.bias) / norm.weight

    def slot_vectors(self, slots: Tensor, latents: Tensor | None = None) -> Tensor:
        """`[..., D]`: `start`, `end`, or the next of `latents` `[M, D]`. What a token's slot gets means nothing."""
        table, indices = torch.stack([self.start, self.end]), (slots == END).long()
        if latents is not None:
            is_latent = slots == LATENT
            table = torch.cat([table, latents.to(table)])
            indices = torch.where(is_latent, is_latent.flatten().cumsum(0).view_as(slots) + 1, indices)
        return nn.functional.embedding(indices.to(table.device), table)

    def embed_slots(self, runner: BackboneRunner, slots: Tensor, latents: Tensor | None = None) -> Tensor:
        """The input vectors `[B, T, D]` of `slots` `[B, T]`. The LATENT slots get `latents` `[M, D]`, row by row."""
        embeds = runner.embed(slots.clamp(min=0))
        vectors = self.slot_vectors(slots, latents).to(embeds)
        if vectors.shape[-1] < embeds.shape[-1]:
            # Where tokens have per-layer embeddings, those of a latent are zero.
            vectors = nn.functional.pad(vectors, (0, embeds.shape[-1] - vectors.shape[-1]))
        return torch.where(slots[..., None] < 0, vectors, embeds)


class HaltHead(nn.Module):
    """Latent states `[..., D]` to the logit `[...]` of "the answer is ready"."""

    def __init__(self, hidden_size: int, width: int = 128) -> None:
        super().__init__()
        self.scaler: nn.Module = nn.Identity()
        self.hidden = Float32Linear(hidden_size, width)
        self.ready = closed_linear(width)

    def forward(self, states: Tensor) -> Tensor:
        return self.ready(nn.functional.gelu(self.hidden(rms_norm(self.scaler(states))))).squeeze(-1)


def set_state_scalers(projector: LatentProjector, halt_head: HaltHead, scales_states: bool) -> None:
    """Give the modules that read latent states new scalers, which change nothing until they are filled, or none."""
    for reader in (projector, halt_head):
        reader.scaler = StateScaler(len(projector.start)).to(projector.start.device) if scales_states else nn.Identity()
