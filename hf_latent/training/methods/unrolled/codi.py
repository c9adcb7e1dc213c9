"""CODI's two student terms as its authors compute them (Shen et al., arXiv 2502.21074).

With `teacher`, and a config with `step_joiner="space"` and `projection_gain=1`, they make CODI's loss.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from ....model import LatentForCausalLM
from ...step.chains import at_positions
from ...step.head_loss import token_loss
from ...step.sequences import IGNORED
from ...step.states import Branch, LatentStates, Update
from ...step.terms import LossTerm, Result
from .passes import UnrolledStates


class CodiAnswer(LossTerm):
    """The student's cross-entropy, as a mean over the cue too."""

    passes, teaches = ("student",), "latent"

    def prepare(self, model: LatentForCausalLM) -> None:
        self.config = model.config

    def _labels(self, batch: dict[str, Tensor]) -> Tensor:
        answers = batch["answer_labels"]
        return torch.cat([answers.new_tensor(self.config.cue_ids or []).expand(len(answers), -1), answers], dim=1)

    def count(self, batch: dict[str, Tensor], update: Update) -> Tensor:
        return (self._labels(batch) != IGNORED).sum()

    def forward(self, states: LatentStates) -> Result:
        labels, outputs = self._labels(states.batch), states.branches["answer"].hidden_states[-1]
        return token_loss(states.model.runner, outputs[:, -labels.shape[1] :], labels, count=states.count), {}


class CodiDistill(LossTerm[UnrolledStates]):
    """Smooth L1 for each entry of `hidden_states`, over the teacher's standard deviation across the micro-batch."""

    drops_last_step = True

    def forward(self, states: UnrolledStates) -> Result:
        batch, rows = states.batch, states.distill_mask
        student = _entries(states.branches["answer"], states.answer_anchor)[rows]
        teacher = _entries(states.branches["teacher"], batch["teacher_anchor"])[rows].detach()
        if not len(teacher):
            return student.sum(), {}
        distances = F.smooth_l1_loss(student, teacher, reduction="none").mean((0, 2))
        return (distances / teacher.std((0, 2)).clamp(min=1e-6)).mean(), {}


def _entries(branch: Branch, positions: Tensor) -> Tensor:
    """`[B, layers + 1, D]`: the first layer's input, each layer's output, and the last one after the final norm."""
    return at_positions([*branch.hidden_states[:-1], branch.final], positions).float()
