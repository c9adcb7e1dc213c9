"""`LossTerm`: what a term needs, what it counts, and its sum. Built-in terms and users' terms are both one of these."""

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ...model import LatentForCausalLM
from ..step.collator import Collator
from ..step.states import LatentStates, Update

if TYPE_CHECKING:
    from ..arguments import LatentTrainingArguments

Result = tuple[Tensor, dict[str, Any]]


class LossTerm(nn.Module):
    """One term of the training loss. Its own parameters are trained and resumed, and are never published.

    Attributes:
        passes: The passes that it reads: "student", "teacher", or "prompt" to run its own after the prompt.
        needs: "latents", "exits" or "latent_exits", for a built-in term that is left out of a model without them.
        trains: The model's own modules that are frozen unless some term names them.
        moves_backbone: Whether its gradient reaches the backbone.
        teaches: The way of reasoning that it teaches the model to answer in, if any.
        drops_last_step: Whether the teacher should, by default, leave out the step that gives the answer away.
        args: The run's `LatentTrainingArguments`, which the trainer sets.
        branches: Those of "answer" and "teacher" that this run computes, which the trainer sets.
    """

    passes: tuple[str, ...] = ("student", "teacher")
    needs: str | None = "latents"
    trains: tuple[str, ...] = ()
    moves_backbone = True
    teaches: str | None = None
    drops_last_step = False
    args: "LatentTrainingArguments" = None  # type: ignore[assignment]
    branches: list[str] = []

    def prepare(self, model: LatentForCausalLM) -> None:
        """Build whatever depends on the model, before the optimizer is made.

        Args:
            model: The `LatentForCausalLM`, with its adapters.
        """

    def collate(self, rows: list[dict[str, Any]], collator: Collator) -> dict[str, Tensor]:
        """Add tensors to a batch.

        Args:
            rows: The encoded rows, with `prompt_ids`, `step_ids` and `answer_ids`.
            collator: Has the `encoder`, the `eos_id` and `num_latent_steps`.

        Returns:
            The tensors, which then stand in `states.batch`.
        """
        return {}

    def before_update(self, update: Update, optimizer: Any) -> None:
        """Called once before each update.

        Args:
            update: Has the `step` and the `progress`.
            optimizer: The run's optimizer.
        """

    def count(self, batch: dict[str, Tensor], update: Update) -> Tensor | None:
        """What the term's sum is divided by. It comes from the batch alone, so a whole update is counted first.

        Args:
            batch: One micro-batch.
            update: Has the `step` and the `progress`.

        Returns:
            This micro-batch's count, or None if `forward` returns a mean over the micro-batch.
        """
        return None

    def forward(self, states: LatentStates) -> Result:
        """Compute the term on one micro-batch.

        Args:
            states: What the passes gave.

        Returns:
            The sum, shaped like the count, or else the mean; and statistics to log.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(states)")


class ModuleTerm(LossTerm):
    """A user's plain module, from `LatentStates` to a mean loss and its statistics."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, states: LatentStates) -> Result:
        return self.module(states)
