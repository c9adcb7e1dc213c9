"""Step targets: through the LM head, latent i should predict the tokens of step i, and most of all its last ones."""

from typing import Any

import torch
from torch import Tensor

from ...model.tensor_ops import first_true, pick
from ..step.collator import Collator, mask_of, pad
from ..step.head_loss import cross_entropy
from ..step.states import LatentStates, Update
from .base import LossTerm, Result

# A token this light changes a step target by less than fp32 can show.
LIGHTEST_TARGET = 1e-9


class StepTarget(LossTerm):
    passes = ("student",)

    def collate(self, rows: list[dict[str, Any]], collator: Collator) -> dict[str, Tensor]:
        """Each latent's bag of tokens `[B, N, K]`, with weights that sum to 1, or to 0 for an unused latent."""
        bags = collator.tokens_per_latent(rows)
        decay = self.args.step_decay ** torch.arange(max(1, *map(len, bags)), dtype=torch.float64)
        kept = int((decay > LIGHTEST_TARGET).sum())
        bags = [bag[::-1][:kept] for bag in bags]
        weights = mask_of(bags) * decay[:kept].float()
        weights /= weights.sum(1, keepdim=True).clamp(min=1)
        shape = (len(rows), collator.num_latent_steps, -1)
        return {"target_ids": pad(bags, 0).view(shape), "target_weights": weights.view(shape)}

    def count(self, batch: dict[str, Tensor], update: Update) -> Tensor:
        return (batch["target_weights"][..., 0] > 0).sum()

    def forward(self, states: LatentStates) -> Result:
        assert states.latent_outputs is not None
        ids, shares = states.batch["target_ids"], states.batch["target_weights"]
        positions = first_true(shares[..., 0] > 0, states.count)
        picked = (pick(values, positions) for values in (states.latent_outputs, ids, shares))
        return cross_entropy(states.model.runner, *picked), {}
