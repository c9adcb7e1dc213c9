"""The loss terms that read readable latents. Sums are over tokens, whose count does not depend on the cuts."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from ....model import LatentConfig
from ....model.exits.gates import rms_norm
from ....model.exits.head import ExitHead
from ....model.readable.codec import LONGEST_CHUNK
from ....model.readable.exits import first_token_logits, guessed_states
from ....model.tensor_ops import pick
from ...step.head_loss import token_loss
from ...step.sequences import IGNORED
from ...step.states import Update
from ...step.terms import PMPS_WINDOW, LossTerm, PmpsTerm, Result
from .passes import ReadableStates

# Of the decoder's gradient. With all of it, the backbone learns to plan long chunks, at the cost of its answers.
BACKBONE_SHARE = 0.15
# An exit's first token will do if full depth gives it this share of its best one's probability: wordings vary.
ACCEPTED_SHARE = 0.3
# PMPS matches a state to this many tokens beyond its chunk.
TOKENS_AHEAD = 4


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
    """What teaches the decoder and the gate."""

    passes, trains = ("student",), ("codec",)

    def count(self, batch: dict[str, Tensor], update: Update) -> Tensor:
        return batch["chain_goes_on"].sum()

    def forward(self, states: ReadableStates) -> Result:
        chunks, final = states.chunks, states.branches["answer"].final
        losses = chunks.losses(
            chunks.decode(final.detach().lerp(final, BACKBONE_SHARE)), states.batch["chain_may_join"]
        )
        return (losses * states.batch["chain_goes_on"]).sum(), {"tokens_per_latent": len(losses) / len(chunks.latents)}


class EarlyChunks(LossTerm[ReadableStates]):
    """At a latent, the exit should give the next chunk's first token, and a state from which the decoder gets the rest.

    Its gate learns whether full depth accepts that token, and whether the decoder loses no token by that state.
    """

    passes, trains, moves_backbone = ("student",), ("latent_exits",), False

    @classmethod
    def applies_to(cls, config: LatentConfig) -> bool:
        return config.latent_exits

    def count(self, batch: dict[str, Tensor], update: Update) -> Tensor:
        return batch["chain_goes_on"].sum()

    def forward(self, states: ReadableStates) -> Result:
        model, chunks, branch = states.model, states.chunks, states.branches["answer"]
        exits, codec, ids = model.latent_exits, chunks.chains.codec, chunks.chains.ids
        assert exits is not None
        ((layer, head),) = exits.heads().items()
        in_prompt = chunks.shortened(states.batch["in_chain"], True).cumsum(1) == 0
        guess = head(branch.hidden_states[layer + 1].detach(), head.read(chunks.embeds.detach(), in_prompt))
        # A row's first chunk follows its prompt, which never exits.
        starts, latents = chunks.offsets == 0, (chunks.offsets == 0).cumsum(0) - 1
        follows = states.batch["chain_places"][starts] > 0
        before, vocabulary = chunks.latent_positions - 1, codec.vocabulary[: codec.count_tokens()]
        own = type(guess)(*(x.flatten(0, 1).index_select(0, before) for x in guess))
        logits = first_token_logits(head, own, len(vocabulary))
        is_known, column = (vocabulary == ids[starts, None]).max(1)
        first = F.cross_entropy(logits, column.where(is_known, len(vocabulary)), reduction="none")

        choices = chunks.decode(guessed_states(codec, guess))
        targets, is_inside = choices.column_of(ids.roll(-1)), ~chunks.ends_chunk
        rest = choices.cross_entropy(targets)
        with torch.no_grad():
            full = ExitHead(model.runner, vocabulary)(pick(branch.hidden_states[-1], before)).float()
            margin = full.gather(1, logits[:, :-1].argmax(1, keepdim=True))[:, 0] - full.amax(1)
            is_lost = (choices.logits.argmax(1) != targets) & (chunks.decode(branch.final).logits.argmax(1) == targets)
            losses = torch.zeros_like(before).index_add(0, latents, (is_lost & is_inside).long())
            is_right = (is_known & (margin > math.log(ACCEPTED_SHARE)) & (losses == 0)).float()
        opening = exits.gate(layer).gate_proj(rms_norm(own.features.detach()))[:, 0]
        gate = F.binary_cross_entropy_with_logits(opening, is_right, reduction="none")
        total = ((first + gate) * follows).sum() + (rest * (is_inside & follows[latents])).sum()
        return total, {f"right_after_{layer}": (is_right * follows).sum() / follows.sum().clamp(min=1)}


class PrototypeMatching(PmpsTerm[ReadableStates]):
    """PMPS between the state before each chunk and the embeddings of its tokens, and of the next few.

    A state that already holds what follows its chunk lets the chunk grow. During `pmps_delay` only the supervisor
    learns: early in a run, this gradient costs a pretrained backbone accuracy that it does not win back.
    """

    passes = ("student",)

    def match(self, states: ReadableStates, bias: float) -> Result:
        chunks, opens_chain = states.chunks, states.batch["chain_places"] == 0
        firsts, lasts = (chunks.offsets == 0).nonzero()[:, 0], chunks.ends_chunk.nonzero()[:, 0]
        latents = torch.arange(len(firsts), device=firsts.device)
        in_window = (latents - latents.where(opens_chain[firsts], 0).cummax(0).values) % PMPS_WINDOW
        windows, rows = (in_window == 0).cumsum(0) - 1, opens_chain.cumsum(0)
        # Backwards, since `match_chunks` counts places from the end, and here only the start is fixed.
        tokens = firsts[:, None] + torch.arange(LONGEST_CHUNK + TOKENS_AHEAD, device=firsts.device).flip(0)
        stops = torch.searchsorted(rows, rows[firsts], right=True).minimum(lasts + 1 + TOKENS_AHEAD)
        owners, columns = (tokens < stops[:, None]).nonzero().unbind(1)
        before = pick(states.branches["answer"].final, chunks.latent_positions - 1)
        before = before.detach() if states.progress < self.args.pmps_delay else before
        hidden, latent_mask = _by_window(before, windows)
        embeds, token_mask = _by_window(chunks.chains.embeds.detach()[tokens[owners, columns]], windows[owners])
        owners = owners.new_full(token_mask.shape, -1).masked_scatter(token_mask, in_window[owners])
        assert states.model.pmps is not None
        return states.model.pmps.match_chunks(hidden, embeds, latent_mask, owners, bias)


def _by_window(values: Tensor, windows: Tensor) -> tuple[Tensor, Tensor]:
    """`values` `[n, D]`, by their sorted `windows` `[n]`, as `[windows, most, D]` with its mask."""
    counts = windows.bincount()[:, None]
    mask = torch.arange(int(counts.max()), device=counts.device) < counts
    return F.embedding(mask.flatten().cumsum(0).view_as(mask) - 1, values), mask
