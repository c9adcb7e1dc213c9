"""`LossTerm`: what a term needs, what it counts, and its sum. With it, the terms that several methods share."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from ...model import LatentConfig, LatentForCausalLM
from ..arguments import LatentTrainingArguments
from .head_loss import token_loss
from .sequences import IGNORED, Collator, Rows
from .states import LatentStates, Update

# A method's own terms read its own subclass.
States = TypeVar("States", bound=LatentStates)
Result = tuple[Tensor, dict[str, Any]]
# PMPS matches chain tokens to latents within runs of this many latents, which keeps its memory linear in the chain.
PMPS_WINDOW = 32


class LossTerm(nn.Module, Generic[States]):
    """One term of the training loss. Its own parameters are trained and resumed, and are never published.

    Attributes:
        passes: The passes that it reads: "student", "teacher", or "prompt" to run its own after the prompt.
        trains: The model's own modules that are frozen unless some term names them.
        moves_backbone: Whether its gradient reaches the backbone.
        teaches: The way of reasoning that it teaches the model to answer in, if any.
        drops_last_step: Whether the teacher should, by default, leave out the step that gives the answer away.
        args: The run's `LatentTrainingArguments`, which the trainer sets.
    """

    passes: tuple[str, ...] = ("student", "teacher")
    trains: tuple[str, ...] = ()
    moves_backbone = True
    teaches: str | None = None
    drops_last_step = False
    args: LatentTrainingArguments

    @classmethod
    def applies_to(cls, config: LatentConfig) -> bool:
        """False leaves a built-in term out of a model that lacks its modules."""
        return True

    def prepare(self, model: LatentForCausalLM) -> None:
        """Build whatever depends on the model, before the optimizer is made.

        Args:
            model: The `LatentForCausalLM`, with its adapters.
        """

    def collate(self, rows: Rows, collator: Collator) -> dict[str, Tensor]:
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

    def forward(self, states: States) -> Result:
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
        try:
            return self.module(states)
        except (TypeError, AttributeError) as error:
            if states.chain_states is not None or "NoneType" not in str(error):
                raise
            raise ValueError(
                f"{type(self.module).__name__} in extra_losses failed ({error}), and this run gives a term no states "
                "of a written chain; read only the latent fields, or set latent_training='unrolled'"
            ) from error


def as_terms(extra_losses: Mapping[str, tuple[nn.Module, float]]) -> dict[str, tuple[LossTerm, float]]:
    """Those of a user's losses that have a weight."""
    for name, entry in extra_losses.items():
        if not (isinstance(entry, tuple | list) and len(entry) == 2 and isinstance(entry[0], nn.Module)):
            raise ValueError(f"extra_losses[{name!r}] must be (an nn.Module, a weight)")
    return {
        name: (term if isinstance(term, LossTerm) else ModuleTerm(term), weight)
        for name, (term, weight) in extra_losses.items()
        if weight
    }


class Answer(LossTerm):
    """The cross-entropy of the answer and the EOS."""

    passes, teaches, branch = ("student",), "latent", "answer"

    def count(self, batch: dict[str, Tensor], update: Update) -> Tensor:
        return (batch[f"{self.branch}_labels"] != IGNORED).sum()

    def forward(self, states: LatentStates) -> Result:
        branch = states.branches[self.branch]
        return token_loss(states.model.runner, branch.hidden_states[-1], branch.labels, count=states.count), {}


class Teacher(Answer):
    """That of the steps, the cue, the answer and the EOS."""

    passes, teaches, branch = ("teacher",), "explicit", "teacher"


class PmpsTerm(LossTerm[States]):
    """The model's supervisor, with the run's position bias, and its sums over all ranks."""

    trains = ("pmps",)

    def match(self, states: States, bias: float) -> Result:
        raise NotImplementedError

    def forward(self, states: States) -> Result:
        assert states.model.pmps is not None
        ratio = self.args.position_bias_ratio
        bias = self.args.position_bias_start * max(0.0, 1 - states.progress / ratio) if ratio else 0.0
        with states.model.pmps.over_ranks(self.args.world_size > 1):
            loss, statistics = self.match(states, bias)
        return loss, statistics | {"position_bias": bias}
