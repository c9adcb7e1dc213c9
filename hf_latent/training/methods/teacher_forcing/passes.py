"""The given latents: the step encoder makes them from the chain's chunks, and one pass runs over them all."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ....model.tensor_ops import PRIME, pick, scrambled
from ...step.sequences import run_sequence
from ...step.states import LatentStates

STEP_ENCODER = "step_encoder"
HEADS = 16
# Tokens that lie further than this from the end of their chunk share one position bias.
POSITIONS = 32
# A code also says which latent of its row it is, modulo this, so that the model need not count to find its step.
INDICES, INDEX_SHARE = 32, 0.5


class StepEncoder(nn.Module):
    """Attention pooling and an MLP, at a width that does not grow with the backbone's. Only training uses it."""

    index_codes: Tensor

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        width = HEADS * min(max(hidden_size // HEADS, 8), 16)
        self.scores = nn.Linear(hidden_size, HEADS, bias=False)
        self.values = nn.Linear(hidden_size, width, bias=False)
        # Each head starts out looking at its own position, so that the code tells "3 - 5" from "5 - 3".
        distances = (torch.arange(POSITIONS)[:, None] - torch.arange(HEADS) / 2).abs()
        self.position_bias = nn.Parameter(-0.5 * distances.clamp(max=8).flatten())
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.output = nn.Linear(width, hidden_size, bias=False)
        self.register_buffer("index_codes", torch.randn(INDICES, hidden_size))

    def forward(self, embeds: Tensor, mask: Tensor, indices: Tensor) -> Tensor:
        """Chunks `[M, K, D]`, last token first, their `mask` and `indices` in their rows, to normed codes `[M, D]`."""
        tokens = F.layer_norm(embeds.float(), embeds.shape[-1:])
        positions = torch.arange(tokens.shape[1], device=tokens.device).clamp(max=POSITIONS - 1)
        scores = self.scores(tokens) + self.position_bias.view(POSITIONS, HEADS)[positions]
        attention = scores.masked_fill(~mask[..., None], -torch.inf).softmax(1)
        pooled = (attention[..., None] * self.values(tokens).unflatten(-1, (HEADS, -1))).sum(1).flatten(1)
        codes = self.output(pooled + self.mlp(pooled)).float()
        codes = F.layer_norm(codes, codes.shape[-1:]) + INDEX_SHARE * self.index_codes[indices % INDICES]
        return F.layer_norm(codes, codes.shape[-1:])


@dataclass(kw_only=True)
class ForcedStates(LatentStates):
    """What the terms read about the M latents of a batch. Each is `[M, D]`."""

    codes: Tensor  # the step encoder's, layer-normed
    predicted_codes: Tensor  # the projection's, from `states_before`, layer-normed
    states_before: Tensor  # after the final norm, at the position before each latent
    outputs_before: Tensor  # the last layer's raw outputs there
    states_at: Tensor  # after the final norm, at each latent


def run_with_latents(states: LatentStates, noise: float, for_users: bool) -> ForcedStates:
    """Add the branch "answer". `for_users` fills the `[B, N, D]` fields, which are zero after a row's last latent."""
    model, batch, thinker, at = states.model, states.batch, states.model.thinker, states.batch["latent_positions"]
    assert thinker is not None
    with torch.no_grad():
        chunk_embeds = model.get_input_embeddings()(batch["chunk_ids"])
    codes = model.extra_losses[STEP_ENCODER](chunk_embeds, batch["chunk_mask"], batch["latent_indices"])
    latents = thinker.latents_from_codes(codes + noise * gaussian_noise(batch, codes.shape[-1], states.update.step))
    branch = run_sequence(states, "answer", thinker.embed_slots(model.runner, batch["answer_ids"], latents))
    before, outputs, states_at = pick(branch.final, at - 1), branch.hidden_states[-1], pick(branch.final, at)
    if for_users:
        mask = states.latent_mask = batch["latent_mask"]
        padded = (x[latents_by_row(mask)] * mask[..., None] for x in (latents, states_at, pick(outputs, at)))
        states.latents, states.latent_states, states.latent_outputs = padded
    predicted, earlier = thinker.predict_codes(before), pick(outputs, at - 1)
    return ForcedStates(
        **vars(states),
        codes=codes,
        predicted_codes=predicted,
        states_before=before,
        outputs_before=earlier,
        states_at=states_at,
    )


def latents_by_row(mask: Tensor) -> Tensor:
    """`[B, N]`, each latent's index among the batch's M. Where `mask` is False, the last index repeats."""
    return mask.flatten().cumsum(0).view_as(mask) - 1


def gaussian_noise(batch: dict[str, Tensor], width: int, step: int) -> Tensor:
    """`[M, width]`, from each latent's row and the update alone: the same in any batch, on any rank, after a resume."""
    coordinates = batch["latent_indices"][:, None] * width + torch.arange(width, device=batch["latent_indices"].device)
    uniform = scrambled(batch["latent_seeds"][:, None], coordinates, step) / PRIME
    return torch.special.ndtri(uniform.clamp(1e-6, 1 - 1e-6))
