"""The interface of a way of training. A run has one `Method`, which makes its batches and its pass, and token exits.

The plan calls `obstacles`, `drawbacks`, `defaults` and `fit`. The trainer calls `prepare`, `start` and `begin_training`
once, `collate`, `plan_update` and `run` for each update, and then `finish`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from ...data.encoding import Encoder, Steps
from ...data.summary import share_with_steps
from ...evaluation.predicting import Prediction
from ...model import LatentConfig, LatentForCausalLM
from ..arguments import LatentTrainingArguments
from ..runtime.validation import Validation
from .sequences import Collator, Rows
from .states import LatentStates, Update
from .terms import LossTerm, ModuleTerm

# A row without steps teaches the model to answer at once.
MIN_SHARE_WITH_STEPS = 0.9


@dataclass(frozen=True)
class RunRequest:
    """What a trainer was given, beside its config and arguments.

    Attributes:
        examples: The training rows, or None.
        unset_fields: The fields of the model's config that nobody has set, and that may be fitted to the rows.
        extra_terms: The user's own terms, with their weights.
        can_use_muon: False under FSDP, or with an optimizer of the user's.
        is_trained: Whether an earlier run has taught the model to answer.
        weight_spread: The standard deviation of the input embeddings, which stands for the size of all the weights.
        resumed: The training checkpoint that the run goes on from.
    """

    examples: Any
    unset_fields: frozenset[str] = frozenset()
    extra_terms: Mapping[str, tuple[LossTerm, float]] = field(default_factory=dict)
    uses_lora: bool = False
    has_own_collator: bool = False
    can_use_muon: bool = True
    is_trained: bool = False
    weight_spread: float = 0.0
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
    def has_trained(cls, config: LatentConfig) -> bool:
        """Whether a trained model with this config was trained this way, so that a run has nothing new to build."""
        return config.latent_training == cls.name

    @classmethod
    def rate_share(cls, request: RunRequest) -> float:
        """Its default learning rate with LoRA, as a share of the usual one."""
        return 1

    @classmethod
    def defaults(cls, config: LatentConfig, args: LatentTrainingArguments) -> dict[str, object]:
        """Values for the arguments that are unset. A weight that is left out is 0."""
        return {}

    def fit(self, encoder: Encoder, request: RunRequest) -> list[str]:
        """Settle what depends on the rows, in `self.config` and `self.args`. Returns warnings."""
        return []

    def right_steps(self, validation: Validation, rows: Rows, predictions: list[Prediction]) -> list[bool]:
        """Whether each step of the held-out `rows` is right, which moves before accuracy does. It may have none."""
        return []

    def finish(self, validation: Validation, held_out: Callable[[int], Rows]) -> dict[str, Any]:
        """Set what is measured on the trained model, and return any findings with their `text`.

        `held_out(n)` gives about n encoded rows, or none.
        """
        return {}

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


def latent_only_obstacles(config: LatentConfig, args: LatentTrainingArguments, request: RunRequest) -> list[str]:
    """Those of every method whose one pass is over latents that it makes from the chain."""
    has_pmps, direction = args.pmps_weight != 0, (config.pmps_options or {}).get("direction", "cot_to_latent")
    found = {
        "pmps_target='shared'": has_pmps and args.pmps_target == "shared",
        f"PMPS's direction={direction!r}": has_pmps and direction != "cot_to_latent",
        "latent_iterations": config.latent_iterations is not None,
        "latent_projection=False": not config.latent_projection,
        "a data_collator": request.has_own_collator,
        "data in which no row has any steps": request.examples is not None and not share_with_steps(request.examples),
    }
    for name, (term, _) in request.extra_terms.items():
        needs_more = not isinstance(term, ModuleTerm) and set(term.passes) != {"student"}
        found[f"extra_losses[{name!r}] (its passes are not ('student',))"] = needs_more
    return [what for what, is_there in found.items() if is_there]


def latent_only_drawbacks(config: LatentConfig, request: RunRequest) -> list[str]:
    modules = [name for name, (term, _) in request.extra_terms.items() if isinstance(term, ModuleTerm)]
    found = [f"extra_losses[{name!r}] (a plain module may read the written chain's states)" for name in modules]
    return found + lacks_steps(config, request)


def lacks_steps(config: LatentConfig, request: RunRequest) -> list[str]:
    share = 1 if request.examples is None or config.plain_replies else share_with_steps(request.examples)
    return [f"data in which {1 - share:.1%} of the rows have no steps"] * (0 < share < MIN_SHARE_WITH_STEPS)
