"""Self-distillation: where the answer begins, each layer's output should be the teacher's."""

from torch import Tensor
from torch.nn import functional as F

from ...model.tensor_ops import first_true
from ..step.states import LatentStates, Update
from .base import LossTerm, Result


class Distill(LossTerm):
    drops_last_step = True

    def count(self, batch: dict[str, Tensor], update: Update) -> Tensor:
        return (batch["step_counts"] > 0).sum()

    def forward(self, states: LatentStates) -> Result:
        assert states.student_states is not None and states.teacher_states is not None
        assert states.distill_mask is not None
        rows = first_true(states.distill_mask, states.count).to(states.student_states.device)
        student, teacher = states.student_states.index_select(0, rows), states.teacher_states.index_select(0, rows)
        teacher = teacher.detach().float()
        distances = F.smooth_l1_loss(student.float(), teacher, reduction="none").mean(-1)
        spread = teacher.std(-1) if len(teacher) else distances.new_ones(())
        return (distances / spread.clamp(min=1e-6)).mean(1).sum(), {}
