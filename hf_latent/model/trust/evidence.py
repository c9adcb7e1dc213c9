"""From what any engine saw while it wrote a reply, to that reply's confidence and flags."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ..configuration_latent import LatentConfig
from ..latents.options import ReasoningOptions
from .familiar import Familiar, count_turns


@dataclass
class Evidence:
    """Probabilities are the model's own, before any temperature, penalty or constraint.

    Attributes:
        tokens, logprobs: What the LM head chose after any latents, with the EOS.
        latents: How many the reply took, and `distances` those of the states at them. The last may be missing.
        thought_tokens, weakest_thought: For readable latents, their count of tokens and the lowest log-probability.
        readiness: The halting head's highest value.
        ran_out: Whether the latents came to their limit before the model was ready.
    """

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    latents: int = 0
    distances: list[float] = field(default_factory=list)
    thought_tokens: int = 0
    weakest_thought: float = 0.0
    readiness: float = 0.0
    ran_out: bool = False


class Assessment(NamedTuple):
    """The fields of that name in `Prediction`."""

    confidence: float = 0.0
    unsure: bool | None = None
    unfamiliar: bool = False
    unfamiliar_reason: str = ""


def assess(
    config: LatentConfig, options: ReasoningOptions, prompt: Sequence[int] | None, evidence: Evidence
) -> Assessment:
    # Rounded as a tensor would, so that the value which a caller sees is the one that is judged.
    confidence, reason = torch.tensor(confidence_of(config, options, evidence), device="cpu").item(), ""
    if prompt is not None and (familiar := Familiar.of(config)):
        reason = familiar.why_not_prompt(prompt, count_turns(config, prompt))
        # A chain without an end is as long as its limit, which tells nothing of the question.
        if evidence.latents and not reason and not (evidence.ran_out and evidence.thought_tokens):
            # Other chunks have other states.
            is_as_measured = familiar.chunk_threshold in (None, options.chunk_threshold)
            distances = evidence.distances[: evidence.latents - 1] if is_as_measured else []
            reason = familiar.why_not_thinking(evidence.thought_tokens or evidence.latents, distances)
    unsure = None if config.error_bound is None else confidence < config.error_bound["unsure_below"]
    return Assessment(confidence, unsure, bool(reason), reason)


def confidence_of(config: LatentConfig, options: ReasoningOptions, evidence: Evidence) -> float:
    """The probability of the answer, times that of the least likely token of its thoughts or its written chain.

    The whole chain's probability would mostly measure its length, since it could have been worded in many ways.
    """
    if options.asks_halting_head and options.reasoning == "auto":
        return evidence.readiness
    if evidence.ran_out:
        return 0.0
    tokens, logprobs, start = evidence.tokens, evidence.logprobs[: len(evidence.tokens)], 0
    if (
        options.reasoning in ("explicit", "mixed")
        and config.cue_ids
        and (answer := config.reply_layout().after_cue(tokens)) is not None
    ):
        start = len(tokens) - len(answer)
    return math.exp(min([evidence.weakest_thought, *logprobs[:start]]) + sum(logprobs[start:]))
