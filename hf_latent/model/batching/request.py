"""One request of continuous batching, as slots: its prompt and its `ReplyLayout` are all prefill to the engine.

A latent's vector is known only once the slot before it has run, so a chunk must end before the first that is not.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestState
from transformers.utils import logging

from ..configuration_latent import LatentConfig
from ..generation.plan import GenerationPlan, plan_generation
from ..latents.options import options_in
from ..latents.thinking import Thinking
from ..trust.evidence import Assessment, Evidence, assess

logger = logging.get_logger("transformers.hf_latent")


@dataclass
class LatentBatchOutput(GenerationOutput):
    """The stock output, plus the request's count of latents, whether they ran out, and whether "auto" wrote a chain.

    A finished one also has the confidence and the flags of a `Prediction`.
    """

    latent_count: int = 0
    used_chain: bool = False
    discarded_tokens: int = 0
    ran_out: bool = False
    confidence: float | None = None
    unsure: bool | None = None
    unfamiliar: bool = False
    unfamiliar_reason: str = ""
    # If this is set, the output is not delivered, and that request writes the chain in its place.
    fallback: "LatentRequest | None" = field(default=None, repr=False)


@dataclass
class RequestLatentState:
    """What a request keeps when it is preempted."""

    config: LatentConfig
    plan: GenerationPlan
    prompt_length: int
    is_thinking: bool
    # As the caller asked. Under "auto", an answer from the latents is held back until it is whole.
    max_new_tokens: int | None
    streams: bool
    # Set for a request from `transformers serve`: the tokens that may close a think block in its reply.
    served_closer: list[int] | None = None
    latents: list[Tensor] = field(default_factory=list)
    # For parallel latents: the state at START and at each latent, by position.
    states: dict[int, Tensor] = field(default_factory=dict)
    iteration: int = 0
    evidence: Evidence = field(default_factory=Evidence)
    # That of the answer from the latents, once the chain is written in its place.
    rejected: Assessment | None = None
    discarded_tokens: int = 0

    def __post_init__(self) -> None:
        self.thinking = Thinking(self.plan.options)

    def __deepcopy__(self, memo: dict[int, object]) -> "RequestLatentState":
        """Samples of one prompt part only after their latents."""
        other = copy.copy(self)
        other.evidence = copy.deepcopy(self.evidence)
        return other

    @property
    def used_chain(self) -> bool:
        return self.rejected is not None

    def assess(self, prompt: list[int], tokens: list[int]) -> Assessment:
        evidence, options = self.evidence, self.plan.options
        evidence.tokens, evidence.latents, evidence.readiness = (
            tokens,
            len(self.latents),
            float(self.thinking.readiness),
        )
        evidence.ran_out = options.has_run_out(evidence.latents, evidence.readiness) and not self.used_chain
        return self.rejected or assess(self.config, options, prompt, evidence)

    @property
    def start_position(self) -> int:
        """The first position after the prompt and the opener."""
        return self.prompt_length + len(self.plan.layout.opener)

    @property
    def first_latent(self) -> int:
        return self.start_position + len(self.plan.layout.before_latents)

    @property
    def next_latent_position(self) -> int | None:
        """Where a chunk must end, while the state before that position is still needed."""
        return self.first_latent + len(self.latents) if self.is_thinking else None


@dataclass(kw_only=True)
class LatentRequest(RequestState):
    latent_state: RequestLatentState

    def create_equivalent_initial_request(self) -> "LatentRequest":
        fresh = LatentRequest(self.request_id, [], latent_state=copy.deepcopy(self.latent_state))
        fresh.__dict__.update(vars(super().create_equivalent_initial_request()))
        return fresh

    def to_generation_output(self) -> LatentBatchOutput:
        output, state = super().to_generation_output(), self.latent_state
        tags = [*state.plan.layout.opener, *([] if state.used_chain else state.plan.layout.closer)]
        output.prompt_ids = self.initial_tokens[: state.prompt_length]
        found, fallback = dict[str, Any](), None
        if output.is_finished() and output.error is None:
            assessment = state.assess(output.prompt_ids, output.generated_tokens)
            found = assessment._asdict() | {"ran_out": state.evidence.ran_out}
            if not state.used_chain and state.plan.options.falls_back(assessment.confidence):
                fallback = self._for_chain(assessment)
        if state.served_closer is not None:
            self._fit_to_server(output, state.served_closer)
        elif output.generated_tokens:
            output.generated_tokens = tags + output.generated_tokens
            # The tags were not chosen, so they score 0 and come with the first token.
            output.logprobs = output.logprobs and [0.0] * len(tags) + output.logprobs
            output.timestamps = output.timestamps and output.timestamps[:1] * len(tags) + output.timestamps
        found |= {"latent_count": len(state.latents), "used_chain": state.used_chain, "fallback": fallback}
        return LatentBatchOutput(**vars(output), **found, discarded_tokens=state.discarded_tokens)

    def _for_chain(self, rejected: Assessment) -> "LatentRequest":
        state = copy.deepcopy(self.latent_state)
        state.rejected, state.discarded_tokens = rejected, len(state.evidence.tokens)
        settings = {"streaming": state.streams, "max_new_tokens": state.max_new_tokens, "num_children": 0}
        tokens = self.initial_tokens[: state.start_position]
        return LatentRequest(self.request_id, tokens, latent_state=state, **self.get_request_config() | settings)

    def _fit_to_server(self, output: GenerationOutput, closer: list[int]) -> None:
        """The server takes a reply's usage and its `finish_reason` from the count of these tokens alone.

        Without a think block, it also takes them all for content.
        """
        state, tokens = self.latent_state, output.generated_tokens
        layout, limit = state.plan.layout, state.plan.max_new_tokens
        is_cut = output.is_finished() and bool(tokens) and tokens[-1] not in self._eos_token_ids
        if state.used_chain and not layout.cue_is_returned:
            is_ordinary_reply = output.is_finished() and not (is_cut or layout.cue_is_fed)
            answer = layout.after_cue(tokens) if output.is_finished() else None
            tokens = answer if answer is not None else tokens if is_ordinary_reply else []
        elif tokens and state.used_chain:
            tokens = [*layout.opener, *tokens]
        elif tokens and layout.closer and not layout.opener:
            # The prompt has opened the block. One that the model would open is left out, as it is empty.
            tokens = closer + tokens
        output.generated_tokens = tokens[:limit]
        if (is_cut or state.evidence.ran_out) and len(tokens) < (limit or 0) and output.error is None:
            output.error = (
                "the reply was cut off, at the limit of its latents or positions, or by max_tokens after a hidden "
                "chain, and this server would call it complete; shorten the prompt, or raise max_tokens"
            )

    def remove_slots(self, start: int, stop: int) -> None:
        del self.initial_tokens[start:stop]
        if self._true_initial_tokens:
            self._true_initial_tokens -= stop - start
        self.remaining_prefill_tokens = self.initial_tokens[self.position_offset :]

    def rewind(self, position: int, window: int | None) -> None:
        """Feed the slots from `position` on again. A sliding `window` that has wrapped has lost those before them."""
        self.position_offset = 0 if window is not None and self.position_offset > window else position
        self.remaining_prefill_tokens = self.initial_tokens[self.position_offset :]


def plan_request(
    config: LatentConfig, generation: GenerationConfig, arguments: Mapping[str, Any], ids: Sequence[int] | None
) -> GenerationPlan:
    """Without `ids`, it checks the options alone."""
    prompt = None if ids is None else torch.tensor([list(ids)], dtype=torch.long)
    plan = plan_generation(config, generation, {**options_in(generation), **arguments}, prompt, engine="batching")
    for notice in plan.notices:
        logger.warning_once(notice)
    return plan


def plan_requests(
    config: LatentConfig, generation: GenerationConfig, arguments: Mapping[str, Any], prompts: list[list[int]]
) -> None:
    """Refuse the options, or the first of `prompts` that cannot be answered."""
    plan_request(config, generation, arguments, None)
    for index, ids in enumerate(prompts):
        try:
            plan_request(config, generation, arguments, ids)
        except ValueError as error:
            raise ValueError(f"prompt {index}: {error}") from None
