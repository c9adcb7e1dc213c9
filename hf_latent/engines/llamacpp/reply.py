"""`Reply`: one prompt on llama.cpp, with all that is settled about its answer and all that writing it has shown."""

from dataclasses import dataclass, field
from threading import Event

from torch import Tensor

from ...model.latents.layout import ReplyLayout
from ...model.latents.options import ReasoningOptions
from ...model.readable.writing import Chain
from ...model.trust.evidence import Assessment, Evidence
from .context import Sampling


@dataclass
class Reply:
    """Writing it fills in the fields from `latents` on.

    Attributes:
        is_answer_at_once: Whether the prompt has closed the think block, or the model has no cue to write.
        grammar: From `Grammars.compile`. It holds for the answer, and not for a chain before it.
        most_drafts: How many tokens prompt lookup may draft for one pass.
        likeliest: For each chosen token, the `top_logprobs` likeliest ids, with their log-probabilities.
        abandoned: Another thread may set this, to end the reply at its next pass.
        kept, rejected: Under "auto": an answer from the latents that is kept, or the assessment of one that is not.
    """

    prompt: list[int]
    options: ReasoningOptions
    layout: ReplyLayout
    max_tokens: int
    sampling: Sampling
    is_answer_at_once: bool
    most_drafts: int
    grammar: str | None = None
    top_logprobs: int = 0
    abandoned: Event = field(default_factory=Event)
    latents: list[Tensor] = field(default_factory=list)
    chain: Chain | None = None
    evidence: Evidence = field(default_factory=Evidence)
    likeliest: list[list[tuple[int, float]]] = field(default_factory=list)
    kept: list[int] | None = None
    rejected: Assessment | None = None
    discarded_tokens: int = 0

    @property
    def used_chain(self) -> bool | None:
        return self.rejected is not None if self.options.reasoning == "auto" else None

    @property
    def writes_chain(self) -> bool:
        """Whether the tokens that the model chooses are a chain and its cue, and only then the answer."""
        return not self.is_answer_at_once and (bool(self.used_chain) or self.options.reasoning in ("explicit", "mixed"))

    def latent_at(self, step: int, _: Tensor) -> Tensor | None:
        """A `latent_hook` that gives another reply these latents."""
        return self.latents[step][None] if step < len(self.latents) else None
