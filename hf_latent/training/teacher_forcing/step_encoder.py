"""The step encoder: from the tokens of one chunk of a chain to the code that its latent should have."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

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
