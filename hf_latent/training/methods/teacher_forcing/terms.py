"""The loss terms that read teacher-forced latents. Each returns a sum, which the objective divides by its count."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ....model import LatentConfig
from ....model.exits.gates import rms_norm
from ....model.latents.exits import TOKEN_BUCKETS, Guess
from ....model.tensor_ops import pick
from ...step.head_loss import cross_entropy
from ...step.states import Update
from ...step.terms import LossTerm, PmpsTerm, Result
from .passes import ForcedStates, latents_by_row

# A step target's weight stops falling this many tokens from the chunk's end, so that every token has some.
DECAYING_TOKENS = 8
# Commitment rises from nothing to its weight between these shares of the run.
COMMITMENT_RAMP = (0.25, 0.5)
# An exit is right if its code's squared error is under this. A wrong step's code may be only 0.1 away.
CLOSE_ERROR = 0.03
# An exit's own `step_decay`. Without Muon, its small head learns little from equal weights.
EXIT_STEP_DECAY = 0.7
# The weight of an exit's halting and gate, beside that of its code.
DECISION_SHARE = 0.2


class _PerLatentTerm(LossTerm[ForcedStates]):
    passes = ("student",)

    def count(self, batch: dict[str, Tensor], update: Update) -> Tensor:
        return batch["latent_mask"].sum()


class NextLatent(_PerLatentTerm):
    """The state before a latent should predict its code. This is what lets the model answer without the chain."""

    def forward(self, states: ForcedStates) -> Result:
        return (states.predicted_codes - states.codes.detach()).square().mean(-1).sum(), {}


class Commitment(_PerLatentTerm):
    """The same error, for the encoder alone. It rewards dropping what cannot be predicted, such as the wording.

    It sets in late, because at first the model can predict nothing, and the encoder would drop everything.
    """

    def forward(self, states: ForcedStates) -> Result:
        start, end = COMMITMENT_RAMP
        share = min(max((states.progress - start) / (end - start), 0.0), 1.0)
        return share * (states.codes - states.predicted_codes.detach()).square().mean(-1).sum(), {}


class StepTokens(_PerLatentTerm):
    """Through the LM head, the state before a latent should predict its chunk's tokens, in no order."""

    def count(self, batch: dict[str, Tensor], update: Update) -> Tensor:
        return batch["is_from_chain"].sum()

    def forward(self, states: ForcedStates) -> Result:
        ids, weights = states.batch["chunk_ids"], _token_weights(states.batch, self.args.step_decay)
        return cross_entropy(states.model.runner, states.outputs_before, ids, weights), {}


def _token_weights(batch: dict[str, Tensor], decay: float) -> Tensor:
    """`[M, K]`, summing to 1 for each chunk of a chain."""
    mask = batch["chunk_mask"]
    weights = mask * decay ** torch.arange(mask.shape[1], device=mask.device).clamp(max=DECAYING_TOKENS)
    return weights / weights.sum(1, keepdim=True) * batch["is_from_chain"][:, None]


class Halting(_PerLatentTerm):
    """The head should say "ready" at a row's last latent, and the backbone learns to mark it.

    With `halt_target="correct"`, a row whose chunks had to be merged is never ready, and so counts as cut off.
    """

    trains = ("halt_head",)

    def forward(self, states: ForcedStates) -> Result:
        ready = _is_ready(states.batch, self.args.halt_target)
        assert states.model.halt_head is not None
        logits = states.model.halt_head(states.states_at)
        return F.binary_cross_entropy_with_logits(logits, ready.float(), reduction="sum"), {}


class LatentExits(_PerLatentTerm):
    """At a latent, each exit should predict the next one's code and whether to halt, and its gate whether it did.

    It also predicts the next chunk's tokens, without which it never learns to look up a step's inputs.
    """

    trains, moves_backbone = ("latent_exits",), False

    @classmethod
    def applies_to(cls, config: LatentConfig) -> bool:
        return config.latent_exits

    def forward(self, states: ForcedStates) -> Result:
        exits, batch, losses, statistics = states.model.latent_exits, states.batch, [], {}
        assert exits is not None
        ids, at, goes_on = batch["answer_ids"], batch["latent_positions"], ~batch["is_last"]
        with torch.no_grad():
            embeds, in_prompt = states.model.embed(ids.clamp(min=0)), (ids < 0).cumsum(1) == 0
        targets, ready = states.codes.detach().roll(-1, 0), _is_ready(batch, self.args.halt_target)
        buckets = batch["chunk_ids"].roll(-1, 0) % TOKEN_BUCKETS
        weights = _token_weights(batch, EXIT_STEP_DECAY).roll(-1, 0) * goes_on[:, None]
        # The heads take the latents as [B, N], and the losses as [M].
        mask = batch["latent_mask"]
        padded = at[latents_by_row(mask).flatten()]
        flat = at // ids.shape[1] * mask.shape[1] + batch["latent_indices"]
        for layer, head in exits.heads().items():
            hidden = pick(states.branches["answer"].hidden_states[layer + 1].detach(), padded).unflatten(0, mask.shape)
            guess = Guess(*(x.flatten(0, 1)[flat] for x in head(hidden, head.read(embeds, in_prompt))))
            error = (guess.codes - targets.to(guess.codes)).square().mean(-1) * goes_on
            tokens = -(head.tokens(guess.features).log_softmax(-1).gather(1, buckets) * weights).sum()
            is_right = ((error < CLOSE_ERROR) & ((guess.ready > 0) == ready)).float()
            gate = exits.gate(layer).gate_proj(rms_norm(guess.features.detach())).squeeze(-1)
            logits, labels = torch.stack([guess.ready, gate]), torch.stack([ready.float(), is_right])
            decisions = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
            losses.append(error.sum() + tokens + DECISION_SHARE * decisions)
            statistics[f"right_after_{layer}"] = is_right.mean()
        return torch.stack(losses).mean(), statistics


def _is_ready(batch: dict[str, Tensor], halt_target: str) -> Tensor:
    return batch["is_last"] & batch["row_fits"] if halt_target == "correct" else batch["is_last"]


class PrototypeMatching(PmpsTerm[ForcedStates]):
    """PMPS between the states that make the latents and the embeddings of the chain's tokens.

    It teaches the order of a chunk's tokens, to which a step target is blind.
    """

    passes = ("student",)

    def match(self, states: ForcedStates, bias: float) -> Result:
        latents, tokens = states.batch["pmps_latents"], states.batch["pmps_tokens"]
        with torch.no_grad():
            embeds = states.model.get_input_embeddings()(tokens.clamp(min=0))
        hidden = states.states_before.index_select(0, latents.clamp(min=0).flatten()).unflatten(0, latents.shape)
        assert states.model.pmps is not None
        return states.model.pmps.match_chunks(hidden, embeds, latents >= 0, states.batch["pmps_owners"], bias)
