"""The cross-entropy of the answer after the latents, and that of the written chain."""

from torch import Tensor

from ..step.collator import IGNORED
from ..step.head_loss import token_loss
from ..step.states import LatentStates, Update
from .base import LossTerm, Result


class Answer(LossTerm):
    """The answer and the EOS."""

    passes, needs, teaches, branch = ("student",), None, "latent", "answer"

    def count(self, batch: dict[str, Tensor], update: Update) -> Tensor:
        return (batch[f"{self.branch}_labels"] != IGNORED).sum()

    def forward(self, states: LatentStates) -> Result:
        branch = states.branches[self.branch]
        return token_loss(states.model.runner, branch.layers[-1], branch.labels, count=states.count), {}


class Teacher(Answer):
    """The steps, the cue, the answer and the EOS."""

    passes, teaches, branch = ("teacher",), "explicit", "teacher"
