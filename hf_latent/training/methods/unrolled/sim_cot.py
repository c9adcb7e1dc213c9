"""SIM-CoT (arXiv 2509.20317): a second LM gets latent k alone as its prefix, and is taught to write step k."""

import copy

import torch
from torch import Tensor

from ....model import LatentForCausalLM
from ....model.backbone.decoder import UncachedDecoder
from ....model.backbone.layer_pass import LayerPass
from ....model.tensor_ops import join
from ...step.head_loss import token_loss
from ...step.sequences import IGNORED, Collator, Rows, pad
from ...step.states import LatentStates, Update
from ...step.terms import LossTerm, Result
from .terms import tokens_by_latent


class SimCot(LossTerm):
    """The step decoder starts as a copy of the backbone, and trains the same weights: all, or only its adapters."""

    passes = ("student",)

    def prepare(self, model: LatentForCausalLM) -> None:
        if model.is_sharded:
            raise ValueError("sim_cot cannot copy a model that is already sharded; load it again")
        self.runner = copy.deepcopy(model.runner)
        self.decoder = self.runner.backbone

    def collate(self, rows: Rows, collator: Collator) -> dict[str, Tensor]:
        """Each latent's step and an EOS `[B, N, T]`. An unused latent has none."""
        steps = [tokens and [*tokens, collator.eos_id] for tokens in tokens_by_latent(rows, collator.num_latent_steps)]
        return {"sim_cot_labels": pad(steps, IGNORED).view(len(rows), collator.num_latent_steps, -1)}

    def count(self, batch: dict[str, Tensor], update: Update) -> Tensor:
        return (batch["sim_cot_labels"][..., 0] != IGNORED).sum()

    def forward(self, states: LatentStates) -> Result:
        """The sum over steps of each one's mean cross-entropy."""
        assert states.latents is not None
        labels = states.batch["sim_cot_labels"].flatten(0, 1)
        # The first always runs, so that a rank without steps still gives the decoder a gradient.
        decoded = (labels[:, 0] != IGNORED) | (torch.arange(len(labels), device=labels.device) == 0)
        labels, prefixes = labels[decoded], states.latents.flatten(0, 1)[decoded, None]
        text, last = self.runner.embed(labels[:, :-1].clamp(min=0)), LayerPass()
        UncachedDecoder(self.runner).feed(join(text, prefixes, text), layer_pass=last)
        shares = 1 / (labels != IGNORED).sum(1, keepdim=True).clamp(min=1)
        return token_loss(self.runner, last.output, labels, shares.expand_as(labels)), {}
