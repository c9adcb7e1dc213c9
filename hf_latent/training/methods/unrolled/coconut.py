"""Coconut's curriculum (Hao et al., arXiv 2412.06769): latents replace the first steps, and the model writes the rest.

With c latents per step and N latents, stage k replaces k steps by k × c latents, from k = 0 to N / c. A last stage
removes every step, unless `coconut_writes_rest` is set. The stages share the updates equally, and each starts with a
fresh optimizer.
"""

from typing import Any

import torch
from torch import Tensor

from ....model import LatentForCausalLM
from ...step.head_loss import token_loss
from ...step.sequences import IGNORED, Collator, Rows, pad
from ...step.states import Update
from ...step.terms import LossTerm, Result
from .passes import UnrolledStates, run_after_latents

# The step that the cue and the answer are filed under, which no stage removes.
ANSWER = 2**30


class Coconut(LossTerm[UnrolledStates]):
    passes = ("prompt",)

    @property
    def teaches(self) -> str:  # type: ignore[override]
        return "mixed" if self.args.coconut_writes_rest else "latent"

    def prepare(self, model: LatentForCausalLM) -> None:
        latents, per_step = model.config.num_latent_steps, self.args.coconut_latents_per_step
        if per_step < 1 or latents % per_step:
            raise ValueError(f"coconut_latents_per_step is {per_step}, but must divide num_latent_steps, {latents}")
        self.replaced_steps = latents // per_step
        self.stages = self.replaced_steps + (1 if self.args.coconut_writes_rest else 2)

    def _stage(self, step: int, update: Update) -> int:
        return min(step * self.stages // update.total_steps, self.stages - 1)

    def before_update(self, update: Update, optimizer: Any) -> None:
        starts_stage = update.step and self._stage(update.step, update) != self._stage(update.step - 1, update)
        if starts_stage and optimizer is not None:
            optimizer.state.clear()

    def collate(self, rows: Rows, collator: Collator) -> dict[str, Tensor]:
        """Each row's whole text `[B, T]`, and the step of each token; -1 on padding."""
        texts, steps = [], []
        for row in rows:
            pieces = dict(enumerate(collator.encoder.chain_ids(row["step_ids"])))
            pieces[ANSWER] = [*collator.encoder.cue_ids, *row["answer_ids"], collator.eos_id]
            texts.append([token for piece in pieces.values() for token in piece])
            steps.append([step for step, piece in pieces.items() for _ in piece])
        return {"coconut_ids": pad(texts, IGNORED), "coconut_steps": pad(steps, -1)}

    def _written(self, batch: dict[str, Tensor], update: Update) -> Tensor:
        stage = self._stage(update.step, update)
        return batch["coconut_steps"] >= (stage if stage <= self.replaced_steps else ANSWER)

    def count(self, batch: dict[str, Tensor], update: Update) -> Tensor:
        return self._written(batch, update).sum()

    def forward(self, states: UnrolledStates) -> Result:
        stage = self._stage(states.update.step, states.update)
        written, order = self._written(states.batch, states.update).sort(dim=1, descending=True, stable=True)
        labels = states.batch["coconut_ids"].gather(1, order).masked_fill(~written, IGNORED)[:, : written.sum(1).max()]
        latents = min(stage, self.replaced_steps) * self.args.coconut_latents_per_step
        loss = token_loss(states.model.runner, run_after_latents(states, latents, labels), labels, count=states.count)
        assert states.model.thinker is not None
        # DDP waits for a gradient of every weight, and the first stage uses no projection.
        unused = [weight.sum() for weight in states.model.thinker.projection.parameters()] if not latents else []
        return loss + 0 * torch.stack([loss, *unused]).sum(), {"stage": stage}
