"""Self-distillation: where the answer begins, each layer's output should be the teacher's."""

from torch import Tensor
from torch.nn import functional as F

from ..passes import LatentStates, Update
from .base import LossTerm, Result


class Distill(LossTerm):
    drops_last_step = True

    def count(self, batch: dict[str, Tensor], update: Update) -> Tensor:
        return (batch["step_counts"] > 0).sum()

    def forward(self, states: LatentStates) -> Result:
        assert states.student_states is not None and states.teacher_states is not None
        student, teacher = states.student_states[states.distill_mask], states.teacher_states[states.distill_mask]
        teacher = teacher.detach().float()
        distances = F.smooth_l1_loss(student.float(), teacher, reduction="none").mean(-1)
        spread = teacher.std(-1) if len(teacher) else distances.new_ones(())
        return (distances / spread.clamp(min=1e-6)).mean(1).sum(), {}
