"""`ChunkCodec`: the small modules that spell a chunk out, say where it ends, and make a latent of it.

They treat each of N tokens alone. A token's `offset` is its place in its chunk, and its `context` `[N, 5, W]` and
`match` are its `History`. `keyed` `[N, W]` sums, over its chunk so far, each token's features times its offset's key.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..exits.gates import CLOSED_BIAS
from ..latents.modules import StateScaler
from .history import GUESS, LONGEST_MATCH, NEWEST

LONGEST_CHUNK = 16
WIDTH, GATE_WIDTH = 256, 64
# The decoder chooses among this many frequent tokens, and the guess. The LM head for each token would eat the gain.
VOCABULARY = 2048
FREE = -1
# The encoder's correction is scaled down. At full size it moves latents faster than the backbone learns to read them.
CORRECTION_GAIN = 0.1


def _normed(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


class GatedMLP(nn.Module):
    """It starts at 0."""

    def __init__(self, parts: int, width: int, outputs: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(parts * width, 2 * width, bias=False), nn.Linear(width, outputs, bias=False)
        nn.init.zeros_(self.down.weight)

    def forward(self, *parts: Tensor) -> Tensor:
        gate, value = self.up(_normed(torch.stack(parts, dim=-2)).flatten(-2)).chunk(2, -1)
        return self.down(F.silu(gate) * value)


class ChunkGate(nn.Module):
    """The logit that the decoder gets the next token right. It reads no state, so cuts can precede the pass."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden, self.output = nn.Linear((GUESS + 1) * width, GATE_WIDTH), nn.Linear(GATE_WIDTH, 1)
        self.offsets = nn.Parameter(torch.zeros(LONGEST_CHUNK, GATE_WIDTH))
        self.matches = nn.Parameter(torch.zeros(LONGEST_MATCH + 1, GATE_WIDTH))
        nn.init.constant_(self.output.bias, CLOSED_BIAS)

    def forward(self, context: Tensor, match: Tensor, offset: Tensor) -> Tensor:
        hidden = self.hidden(context.detach().flatten(-2)) + F.embedding(match, self.matches)
        return self.output(F.relu(hidden + F.embedding(offset, self.offsets)))[..., 0].float()


class Choices(NamedTuple):
    """The decoder's, for N tokens. The columns are its vocabulary, and then the guess."""

    logits: Tensor  # [N, S + 1]
    other: Tensor  # [N, 1], the logit of a token that it cannot write
    ids: Tensor  # [N, S + 1]

    def logprobs(self) -> Tensor:
        """`[N, S + 1]`."""
        return torch.cat([self.logits, self.other], dim=1).log_softmax(1)[:, :-1]

    def confidence(self) -> Tensor:
        return torch.cat([self.logits, self.other], dim=1).softmax(1)[:, :-1].amax(1)

    def cross_entropy(self, columns: Tensor) -> Tensor:
        """`[N]`, against what `column_of` gives."""
        return F.cross_entropy(torch.cat([self.logits, self.other], dim=1), columns, reduction="none")

    def column_of(self, tokens: Tensor) -> Tensor:
        """`[N]`; that of `other` for a token that it cannot write."""
        can_write, column = ((self.ids == tokens[:, None]) & self.logits.isfinite()).max(1)
        return column.where(can_write, self.ids.shape[1])


class ChunkCodec(nn.Module):
    """A new one merges nothing. `vocabulary` has the decoder's tokens, and then `FREE` in the slots that are left."""

    vocabulary: Tensor

    def __init__(self, hidden_size: int, vocab_size: int) -> None:
        super().__init__()
        width, size = min(WIDTH, max(hidden_size, GATE_WIDTH)), min(VOCABULARY, vocab_size)
        self.register_buffer("vocabulary", torch.full((size,), FREE))
        self.token_scaler, self.state_scaler = StateScaler(hidden_size), StateScaler(hidden_size)
        self.token, self.state = nn.Linear(hidden_size, width), nn.Linear(hidden_size, width)
        self.keys = nn.Parameter(torch.randn(LONGEST_CHUNK, width).sign())
        self.context_keys = nn.Parameter(torch.randn(GUESS + 1, width).sign())
        self.offsets = nn.Parameter(torch.zeros(LONGEST_CHUNK, width))
        self.matches = nn.Parameter(torch.zeros(LONGEST_MATCH + 1, width))
        self.encoder = GatedMLP(2, width, hidden_size)
        self.first, self.second = GatedMLP(4, width, width), GatedMLP(1, width, width)
        # The first two rows are for the guess and for any other token.
        self.head, self.gate = nn.Linear(width, 2 + size), ChunkGate(width)

    def hidden_matrices(self) -> set[Tensor]:
        """The weights that are neither an embedding nor an output layer."""
        return {self.state.weight, *self.first.parameters(), *self.second.parameters(), self.encoder.up.weight}

    def count_tokens(self) -> int:
        return int((self.vocabulary != FREE).sum())

    def token_features(self, embeds: Tensor) -> Tensor:
        """Tokens' input vectors `[..., D]` to `[..., W]`."""
        return self.token(_normed(self.token_scaler(embeds[..., : self.token.in_features].detach().to(self.keys))))

    def state_features(self, states: Tensor) -> Tensor:
        """The states `[..., D]` before chunks, after the final norm, to `[..., W]`."""
        return self.state(_normed(self.state_scaler(states.to(self.keys))))

    def encode(self, total: Tensor, keyed: Tensor, newest: Tensor, offset: Tensor) -> Tensor:
        """The latents of chunks whose input vectors sum to `total` `[N, D]`. That of one token is its own vector.

        Pretrained vectors share a large mean. It is kept at one token's size, or it would drown the rest.
        """
        root, scaler = (offset[:, None] + 1).sqrt(), self.token_scaler
        correction = self.encoder(keyed, newest) * scaler.std * CORRECTION_GAIN * (offset[:, None] > 0)
        correction = correction - scaler.mean * (root - 1)
        return total / root + F.pad(correction, (0, total.shape[1] - correction.shape[1]))

    def encode_padded(self, embeds: Tensor, features: Tensor, offsets: Tensor) -> Tensor:
        """The same for chunks `[n, K, any]` whose last token, at `offsets` `[n]`, repeats to their end."""
        is_real = (torch.arange(embeds.shape[1], device=offsets.device) <= offsets[:, None])[..., None]
        keyed = (features * self.keys[: embeds.shape[1]] * is_real).sum(1)
        return self.encode((embeds * is_real).sum(1), keyed, features[:, -1], offsets)

    def decode(
        self, state: Tensor, keyed: Tensor, context: Tensor, match: Tensor, offset: Tensor, guess: Tensor, size: int
    ) -> Choices:
        """What may follow each token. `guess` `[N]` has ids, and `size` is `count_tokens()`, which needs a sync."""
        newest, around = context[:, NEWEST], (context * self.context_keys).sum(1)
        x = state + newest + F.embedding(offset, self.offsets) + F.embedding(match, self.matches)
        x = x + self.first(state, keyed, newest, around)
        x = _normed(x + self.second(x))
        logits = F.linear(x, self.head.weight[: 2 + size], self.head.bias[: 2 + size]).float()
        copied, other, known = logits.split([1, 1, size], dim=1)
        # A guess that is also in the vocabulary gets both shares, in its own column.
        ids = self.vocabulary[:size].expand(len(x), -1)
        is_guess = ids == guess[:, None]
        merged = torch.cat([known.masked_fill(~is_guess, -torch.inf), copied], dim=1).logsumexp(1, keepdim=True)
        has_guess = match[:, None] > 0
        known, merged = known.masked_fill(is_guess & has_guess, -torch.inf), merged.masked_fill(~has_guess, -torch.inf)
        return Choices(torch.cat([known, merged], dim=1), other, torch.cat([ids, guess[:, None]], dim=1))
