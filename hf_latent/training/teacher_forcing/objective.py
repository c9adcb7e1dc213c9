"""The objective of a teacher-forced run. Most updates train the latents, and one in a few the written chain."""

from typing import Any

import torch
from torch import Tensor, nn

from ...data.chunks import SHORT_STEP_TOKENS
from ...data.encoding import Encoder
from ...model import LatentConfig, LatentForCausalLM
from ..arguments import LatentTrainingArguments
from ..setup.latent_training import check_can_teacher_force
from ..step.head_loss import with_gradients
from ..step.objective import ExtraLosses, Objective
from ..step.states import LatentStates, Update
from ..terms import TERMS, LossTerm
from .collator import TeacherForcedCollator
from .passes import add_padded_latents, run_sequence, run_with_latents
from .step_encoder import StepEncoder
from .terms import Commitment, Halting, LatentExits, NextLatent, PrototypeMatching, StepTokens

STEP_ENCODER = "step_encoder"


class TeacherForcedObjective(Objective):
    built_in_terms = TERMS | {
        "next_latent": NextLatent,
        "commitment": Commitment,
        "step_target": StepTokens,
        "halt": Halting,
        "latent_exit": LatentExits,
        "pmps": PrototypeMatching,
    }

    def __init__(self, config: LatentConfig, args: LatentTrainingArguments, extra_losses: ExtraLosses) -> None:
        super().__init__(config, args, extra_losses)
        check_can_teacher_force(config, args, extra_losses)

    def _training_modules(self, model: LatentForCausalLM) -> dict[str, nn.Module]:
        """A model that has a step encoder keeps it: it may be trained already, or sharded."""
        assert model.thinker is not None
        known = getattr(model.extra_losses, STEP_ENCODER, None)
        self.step_encoder: StepEncoder = known or StepEncoder(len(model.thinker.start)).to(model.device)
        return {STEP_ENCODER: self.step_encoder} | super()._training_modules(model)

    def collator(self, encoder: Encoder, eos_id: int) -> TeacherForcedCollator:
        return TeacherForcedCollator(
            encoder,
            eos_id,
            self.config.num_latent_steps,
            writes_chains=self.teacher,
            drop_last_step=False,
            additions=[term.collate for term in self.terms.values()],
            chunk_size=self.args.tokens_per_latent or SHORT_STEP_TOKENS,
            halts="halt" in self.terms,
        )

    def adamw_weights(self, model: LatentForCausalLM) -> set[Tensor]:
        # Orthogonalizing these square matrices would cost more than the pass saves.
        modules = filter(None, [model.thinker, model.exit_maps, model.halt_head, model.pmps, model.latent_exits])
        weights: set[Tensor] = {weight for module in modules for weight in module.parameters()}
        # An exit learns to compute a step from nothing. With AdamW it stalls, as it does if its ends get Muon too.
        heads = model.latent_exits.heads().values() if model.latent_exits else ()
        return weights.difference(*(head.hidden_matrices() for head in heads))

    def keeps_flash_attention(self) -> bool:
        return True

    def fed_mask(self, batch: dict[str, Tensor], step: int) -> Tensor:
        return batch[f"{self._branch(step)}_mask"]

    def _branch(self, step: int) -> str:
        """The second update is the first to write, so that even a short run trains both."""
        return "teacher" if self.teacher and step % self.args.written_chain_interval == 1 else "answer"

    def _new_update(self, step: int, total_steps: int, micro_batches: int) -> Update:
        return Update(step, total_steps, micro_batches, only_branch=self._branch(step))

    def _terms_of(self, update: Update) -> dict[str, LossTerm]:
        writes = update.only_branch == "teacher"
        return {
            name: term for name, term in self.terms.items() if (name == "teacher") == writes or "exits" in term.passes
        }

    def _count_padding(self, batch: dict[str, Tensor], update: Update) -> Tensor:
        return (batch[f"{update.only_branch}_mask"] == 0).sum()

    def _run(self, model: LatentForCausalLM, batch: dict[str, Tensor], update: Update, padding: Any) -> LatentStates:
        states = LatentStates(batch, update.progress, model=model, update=update, fast_paths=self.fast_paths)
        if update.only_branch == "answer":
            run_with_latents(states, self.step_encoder, self.args.latent_noise, padding)
            if self.extras:
                add_padded_latents(states)
            return states
        run_sequence(states, "teacher", model.embed(batch["teacher_ids"]), padding)
        # DDP waits for a gradient of every trained weight, also of those that a written chain does not reach.
        modules = filter(None, [model.thinker, model.halt_head, model.pmps, model.latent_exits, model.extra_losses])
        idle: list[Tensor] = [weight for module in modules for weight in module.parameters() if weight.requires_grad]
        zero = torch.zeros((), device=model.device)
        states.graph_anchor = states.graph_anchor + with_gradients(zero, idle, [torch.zeros_like(x) for x in idle])
        return states
