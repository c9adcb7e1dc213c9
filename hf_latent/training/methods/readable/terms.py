"""The loss terms that read readable latents. Sums are over tokens, whose count does not depend on the cuts."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ....model.tensor_ops import pick
from ...step.head_loss import token_loss
from ...step.sequences import IGNORED
from ...step.states import Update
from ...step.terms import PMPS_WINDOW, LossTerm, PmpsTerm, Result
from .passes import ReadableStates

# Of the decoder's gradient. With all of it, the backbone learns to plan long chunks, at the cost of its answers.
BACKBONE_SHARE = 0.15


class HeadTokens(LossTerm[ReadableStates]):
    """The cross-entropy of all that the LM head writes. With nothing merged, it is the chain-only model's loss."""

    passes, teaches = ("student",), "latent"

    def count(self, batch: dict[str, Tensor], update: Update) -> Tensor:
        return (batch["reply_labels"] != IGNORED).sum()

    def forward(self, states: ReadableStates) -> Result:
        count = states.count - (len(states.chunks.offsets) - len(states.chunks.latents))
        outputs = states.branches["answer"].hidden_states[-1]
        return token_loss(states.model.runner, outputs, states.batch["reply_labels"], count=count), {}


class ChunkTokens(LossTerm[ReadableStates]):
    """The decoder's cross-entropy, and the gate's on whether the decoder was right.

    They also try the token after each chunk's end, which is how chunks grow.
    """

    passes, trains = ("student",), ("codec",)

    def count(self, batch: dict[str, Tensor], update: Update) -> Tensor:
        return batch["chain_goes_on"].sum()

    def forward(self, states: ReadableStates) -> Result:
        chunks, chains, goes_on = states.chunks, states.chunks.chains, states.batch["chain_goes_on"]
        final = states.branches["answer"].final
        choices = chunks.decode(final.detach().lerp(final, BACKBONE_SHARE))
        targets = choices.column_of(chains.ids.roll(-1))
        decoder = F.cross_entropy(torch.cat([choices.logits, choices.other], dim=1), targets, reduction="none")
        is_right = (choices.logits.argmax(1) == targets).float()
        opening = chains.codec.gate(chains.contexts, chains.matches, chunks.offsets)
        gate = F.binary_cross_entropy_with_logits(opening, is_right, reduction="none")
        return ((decoder + gate) * goes_on).sum(), {"tokens_per_latent": len(targets) / len(chunks.latents)}


class PrototypeMatching(PmpsTerm[ReadableStates]):
    """PMPS between the state before each chunk and the embeddings of the chain's tokens."""

    passes = ("student",)

    def match(self, states: ReadableStates, bias: float) -> Result:
        chunks, starts = states.chunks, states.chunks.offsets == 0
        latents = starts.cumsum(0) - 1
        in_window = (latents - latents.where(states.batch["chain_places"] == 0, 0).cummax(0).values) % PMPS_WINDOW
        windows = (starts & (in_window == 0)).cumsum(0) - 1
        before = pick(states.branches["answer"].final, chunks.latent_positions - 1)
        hidden, latent_mask = _by_window(before, windows[starts])
        embeds, token_mask = _by_window(chunks.chains.embeds.detach(), windows)
        owners = in_window.new_full(token_mask.shape, -1).masked_scatter(token_mask, in_window)
        assert states.model.pmps is not None
        return states.model.pmps.match_chunks(hidden, embeds, latent_mask, owners, bias)


def _by_window(values: Tensor, windows: Tensor) -> tuple[Tensor, Tensor]:
    """`values` `[n, D]`, by their sorted `windows` `[n]`, as `[windows, most, D]` with its mask."""
    counts = windows.bincount()[:, None]
    mask = torch.arange(int(counts.max()), device=counts.device) < counts
    return F.embedding(mask.flatten().cumsum(0).view_as(mask) - 1, values), mask
