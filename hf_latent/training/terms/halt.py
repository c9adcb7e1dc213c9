"""Halting: the head should say "ready" from latent min(steps, N) on, and the model should answer after that many.

A row whose latent answer is wrong is never ready, which is how the head learns that N latents are too few for it.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from ...model import LatentForCausalLM
from ..step.collator import IGNORED
from ..step.head_loss import is_greedy, token_loss
from ..step.passes import early_labels
from ..step.states import LatentStates, Update
from .base import LossTerm, Result


class Halt(LossTerm):
    """Two sums, each with its own count: the head's, and the early answer's."""

    passes, trains = ("student", "early"), ("halt_head",)

    def prepare(self, model: LatentForCausalLM) -> None:
        self.latents = model.config.num_latent_steps

    def count(self, batch: dict[str, Tensor], update: Update) -> Tensor:
        answers = (early_labels(batch, update.early or 0) != IGNORED).sum()
        return torch.stack([(batch["step_counts"] > 0).sum() * self.latents, answers])

    def forward(self, states: LatentStates) -> Result:
        assert states.latent_states is not None and states.model.halt_head is not None
        logits, steps = states.model.halt_head(states.latent_states.detach()), states.batch["step_counts"][:, None]
        ready = torch.arange(1, self.latents + 1, device=steps.device) >= steps.clamp(max=self.latents)
        if self.args.halt_target == "correct":
            branch = states.branches["answer"]
            ready &= is_greedy(states.model.runner, branch.layers[-1], branch.labels).all(1, keepdim=True)
        head = (F.binary_cross_entropy_with_logits(logits, ready.float(), reduction="none") * (steps > 0)).sum()
        early = states.branches.get("early")
        answer = (
            token_loss(states.model.runner, early.layers[-1], early.labels, count=states.count[1])
            if early
            else head.new_zeros(())
        )
        return torch.stack([head, answer]), {}
