"""The interface of a way of training. A run has one `Method`, which makes its batches and its pass, and token exits.

The plan calls `obstacles`, `drawbacks`, `defaults` and `fit`. The trainer calls `prepare`, `start` and `begin_training`
once, and `collate`, `plan_update` and `run` for each update.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from ...data.encoding import Encoder, Steps
from ...model import LatentConfig, LatentForCausalLM
from ..arguments import LatentTrainingArguments
from .sequences import Collator, Rows
from .states import LatentStates, Update
from .terms import LossTerm


@dataclass(frozen=True)
class RunRequest:
    """What a trainer was given, beside its config and arguments.

    Attributes:
        examples: The training rows, or None.
        unset_fields: The fields of the model's config that nobody has set, and that may be fitted to the rows.
        extra_terms: The user's own terms, with their weights.
        can_use_muon: False under FSDP, or with an optimizer of the user's.
        resumed: The training checkpoint that the run goes on from.
    """

    examples: Any
    unset_fields: frozenset[str] = frozenset()
    extra_terms: Mapping[str, tuple[LossTerm, float]] = field(default_factory=dict)
    uses_lora: bool = False
    has_own_collator: bool = False
    can_use_muon: bool = True
    resumed: Path | None = None


class Part:
    """Brings loss terms to a run. Each has the argument `<name>_weight`."""

    terms: ClassVar[Mapping[str, type[LossTerm]]]

    @classmethod
    def terms_for(cls, config: LatentConfig, args: LatentTrainingArguments) -> dict[str, tuple[LossTerm, float]]:
        """Those that are on, with their weights."""
        weights = {name: getattr(args, f"{name}_weight") for name, kind in cls.terms.items() if kind.applies_to(config)}
        return {name: (cls.terms[name](), weight) for name, weight in weights.items() if weight}

    @classmethod
    def begin_training(cls, model: LatentForCausalLM, trained: set[str], rows: Any, collator: Collator) -> None:
        """Called before the first update, with the names of the modules that train and the encoded rows."""


class Method(Part, ABC):
    """One way to train a model to its answers.

    Attributes:
        name: Its value of `latent_training`, and its name in a sentence.
        arguments: Those that it honours, and that some other method does not.
        active, passes: All the terms of the run, also those of other parts, and the passes that they read.
        thinks: Whether it trains latents.
        halt_threshold: What the trained model should halt at, if anything.
        drops_last_step: Whether the written chain lacks its last step.
        note: What a preview of the rows says about it.
    """

    name: ClassVar[str]
    arguments: ClassVar[tuple[str, ...]] = ()
    takes_flash_attention: ClassVar[bool] = True
    thinks = drops_last_step = False
    halt_threshold: float | None = None
    note = ""

    def __init__(
        self, config: LatentConfig, args: LatentTrainingArguments, request: RunRequest, terms: Mapping[str, LossTerm]
    ) -> None:
        self.config, self.args, self.active = config, args, terms
        self.passes = {name for term in terms.values() for name in term.passes}
        self.has_extra_terms, self.resumes = bool(request.extra_terms), request.resumed is not None

    @classmethod
    def obstacles(cls, config: LatentConfig, args: LatentTrainingArguments, request: RunRequest) -> list[str]:
        """What it cannot honour in this run, apart from other methods' `arguments`."""
        return []

    @classmethod
    def drawbacks(cls, config: LatentConfig, request: RunRequest) -> list[str]:
        """What it can take if it is asked to, but should not be chosen for."""
        return []

    @classmethod
    def defaults(cls, config: LatentConfig, args: LatentTrainingArguments) -> dict[str, object]:
        """Values for the arguments that are unset. A weight that is left out is 0."""
        return {}

    def fit(self, encoder: Encoder, request: RunRequest) -> list[str]:
        """Settle what depends on the rows, in `self.config` and `self.args`. Returns warnings."""
        return []

    def latent_targets(self, steps: Steps) -> Steps:
        """The tokens that each of a row's latents is taught."""
        return steps

    def prepare(self, model: LatentForCausalLM) -> dict[str, nn.Module]:
        """Return its own modules, which are trained and resumed, and never published."""
        return {}

    def start(self, model: LatentForCausalLM, rows: Any, collator: Collator) -> None:
        """The set-up that runs the backbone. `rows` are encoded, or None."""

    def adamw_weights(self, model: LatentForCausalLM) -> set[Tensor]:
        """The weights that Muon leaves to AdamW, besides embeddings, LM heads and vectors."""
        return set()

    @abstractmethod
    def collate(self, rows: Rows, collator: Collator) -> dict[str, Tensor]:
        """The batch. Each branch has its `<branch>_labels`."""

    @abstractmethod
    def plan_update(self, update: Update) -> None:
        """Set the update's `branches`, and take out of its `terms` those that rest."""

    @abstractmethod
    def run(self, states: LatentStates) -> LatentStates:
        """Run `states.batch` through the model, and return all that the terms read."""
