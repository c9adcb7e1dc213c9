"""Chains that are given whole, as one pass reads them: for training, and for `score`.

What belongs to a chain's token is flat, over the N such tokens of the batch, and what belongs to a latent over its M.
"""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ..backbone.runner import BackboneRunner
from .codec import LONGEST_CHUNK, Choices, ChunkCodec
from .history import GUESS, NEWEST, History


def describe_chains(prompts: Sequence[list[int]], chains: Sequence[list[int]]) -> dict[str, Tensor]:
    """What needs no weights. The contexts `[N, 5]` index `chain_tokens`, so that each token is embedded once."""
    contexts, matches = [], []
    for prompt, chain in zip(prompts, chains, strict=True):
        history = History(prompt)
        for token in chain:
            history.add(token)
            context, match = history.context()
            contexts.append(context)
            matches.append(match)
    tokens, indices = torch.tensor(contexts).unique(return_inverse=True)
    return {"chain_tokens": tokens, "chain_contexts": indices, "chain_matches": torch.tensor(matches)}


def offsets_of(lengths: Iterable[int]) -> Tensor:
    return torch.tensor([offset for length in lengths for offset in range(length)])


class GivenChains:
    """From the tensors of `describe_chains`."""

    def __init__(self, codec: ChunkCodec, runner: BackboneRunner, described: Mapping[str, Tensor]) -> None:
        self.codec, self.runner, self.matches = codec, runner, described["chain_matches"]
        tokens, contexts = described["chain_tokens"], described["chain_contexts"]
        embeds = runner.embed(tokens[None])[0]
        self.embeds = F.embedding(contexts[:, NEWEST], embeds.float())
        self.contexts = F.embedding(contexts, codec.token_features(embeds).to(codec.keys))
        self.ids, self.guesses = tokens[contexts[:, NEWEST]], tokens[contexts[:, GUESS]]

    @torch.no_grad()
    def cut(self, thresholds: Tensor) -> Tensor:
        """The offsets `[N]`, if a chunk goes on after each token at which the gate is above its own threshold `[N]`."""
        every = torch.arange(LONGEST_CHUNK - 1, device=thresholds.device)
        is_open = self.codec.gate(self.contexts[:, None], self.matches[:, None], every).sigmoid() > thresholds[:, None]
        offsets = [0]
        for bits in (is_open * 2**every).sum(1).tolist():
            offsets.append(offsets[-1] + 1 if bits >> offsets[-1] & 1 else 0)
        return torch.tensor(offsets[:-1], device=thresholds.device)


class ChunkedBatch:
    """Sequences `ids` `[B, T]`, padded on the right, in which each chunk of the tokens `in_chain` takes one position.

    Attributes:
        embeds, mask: `[B, P, D]` and `[B, P]`, what the backbone is fed.
        latents: `[M, D]`.
        positions: `[N]`, the flat index into `[B, P]` of each token's latent.
        ends_chunk: `[N]`, the tokens that are last in theirs.
    """

    def __init__(self, chains: GivenChains, offsets: Tensor, ids: Tensor, mask: Tensor, in_chain: Tensor) -> None:
        self.chains, self.offsets, self.ends_chunk = chains, offsets, offsets.roll(-1) == 0
        self.is_kept = mask.bool() & ~torch.zeros_like(in_chain).masked_scatter(in_chain, ~self.ends_chunk)
        counts = self.is_kept.sum(1, keepdim=True)
        self.mask = torch.arange(int(counts.max()), device=ids.device) < counts
        starts = torch.arange(len(ids), device=ids.device)[:, None] * self.mask.shape[1]
        self.positions = (starts + self.is_kept.cumsum(1) - self.is_kept.long())[in_chain]
        newest, codec = chains.contexts[:, NEWEST], chains.codec
        self.keyed = _sums_within_chunks(newest * F.embedding(offsets, codec.keys), offsets)
        parts = (_sums_within_chunks(chains.embeds, offsets), self.keyed, newest, offsets)
        ends = self.ends_chunk.nonzero()[:, 0]
        self.latent_positions, embeds = self.positions[ends], chains.runner.embed(self.shortened(ids, 0))
        self.latents = codec.encode(*(part.index_select(0, ends) for part in parts)).to(embeds)
        self.embeds = embeds.flatten(0, 1).index_copy(0, self.latent_positions, self.latents).view_as(embeds)

    def shortened(self, values: Tensor, fill: int) -> Tensor:
        """`[B, T]` to `[B, P]`. A latent gets the value of its last token, so labels of the next token still hold."""
        return values.new_full(self.mask.shape, fill).masked_scatter(self.mask, values[self.is_kept])

    def decode(self, states: Tensor) -> Choices:
        """What the decoder would write after each token, given the pass's `states` `[B, P, D]` after the final norm."""
        chains, codec = self.chains, self.chains.codec
        before = codec.state_features(states.flatten(0, 1).index_select(0, self.latent_positions.to(states.device) - 1))
        state = F.embedding((self.offsets == 0).cumsum(0) - 1, before.to(codec.keys))
        inputs = self.keyed, chains.contexts, chains.matches, self.offsets, chains.guesses
        return codec.decode(state, *inputs, codec.count_tokens())

    def losses(self, choices: Choices, may_join: Tensor | bool = True) -> Tensor:
        """`[N]`: the decoder's cross-entropy on the next token, and the gate's on whether the decoder was right.

        They also try the token after each chunk's end, which is how chunks grow. Mask each chain's last. The gate
        learns to stay shut after the tokens that are false in `may_join` `[N]`.
        """
        chains, targets = self.chains, choices.column_of(self.chains.ids.roll(-1))
        decoder = choices.cross_entropy(targets)
        opening = chains.codec.gate(chains.contexts, chains.matches, self.offsets)
        is_right = ((choices.logits.argmax(1) == targets) & may_join).float()
        return decoder + F.binary_cross_entropy_with_logits(opening, is_right, reduction="none")


def _sums_within_chunks(values: Tensor, offsets: Tensor) -> Tensor:
    """Each of `values` `[N, any]` plus those before it in its chunk. A running total would lose digits."""
    for power in range(int(offsets.max()).bit_length()):
        values = values + values.roll(2**power, 0) * (offsets[:, None] >= 2**power)
    return values
