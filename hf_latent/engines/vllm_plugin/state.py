"""A worker's side: the vectors that placeholders stand for, and which tokens are forced.

Each kind of latents keeps its own `Replies`: tensors on the device, with a row for each of vLLM's request slots. They
are read and written by position, so a step needs no sync, and one whose output was dropped can be taken again.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from ...model.trust.familiar import distances, state_scale
from ..exported import ExportedLatents
from .projected import ProjectedReplies
from .readable import ReadableReplies
from .script import ENDED, RESTARTED, WARM_UP, hub_of, script_of


class LatentModelState(DefaultModelState):
    supports_prompt_embeds = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.script = script_of(self.model_config)
        self.modules = ExportedLatents(self.model_config.model, hub_of(self.model_config)).to(self.device)
        kind = ReadableReplies if self.script.config.is_readable else ProjectedReplies
        with torch.device(self.device):
            # At one address, as CUDA graphs need.
            self.embeds = torch.zeros(self.max_num_tokens, self.inputs_embeds_size, dtype=self.dtype)
            self.replies = kind(
                self.script, self.modules, self.model.embed_input_ids, self.max_num_reqs, self.max_model_len, self.dtype
            )
        self.state_scale = None if (scale := state_scale(self.script.config)) is None else scale.to(self.device)
        self.slot_of: dict[str, int] = {}
        self.writing_chains: set[str] = set()
        # A preempted request comes back with all its placeholders in one chunk, so its latents must be kept.
        self.preempted: dict[str, list[Tensor]] = {}
        # Those of the step that is being sampled.
        self.sampled: tuple[Tensor, Tensor, Tensor] | None = None

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        super().add_request(req_index, new_req_data)
        self.slot_of[new_req_data.req_id], tokens = req_index, new_req_data.prefill_token_ids
        prompt, writes_chain = list(tokens[: new_req_data.prompt_len]), new_req_data.req_id in self.writing_chains
        self.replies.admit(req_index, prompt, len(tokens), new_req_data.sampling_params, writes_chain)
        for tensor, value in zip(self.replies.kept, self.preempted.pop(new_req_data.req_id, ()), strict=False):
            tensor[req_index] = value

    def remove_request(self, req_id: str) -> None:
        """vLLM calls this alike for an ended request and for a preempted one. The scheduler's marks come first."""
        super().remove_request(req_id)
        if req_id.startswith((ENDED, RESTARTED)):
            marked = req_id.partition(":")[2]
            self.slot_of.pop(marked, None)
            self.preempted.pop(marked, None)
            (self.writing_chains.discard if req_id.startswith(ENDED) else self.writing_chains.add)(marked)
        elif (slot := self.slot_of.pop(req_id, None)) is not None and not WARM_UP.match(req_id):
            self.preempted[req_id] = [tensor[slot].clone() for tensor in self.replies.kept]

    def prepare_inputs(self, input_batch: Any, req_states: Any) -> dict[str, Tensor | None]:
        self.embeds[: input_batch.num_tokens] = self.replies.inputs(input_batch)
        return self.prepare_dummy_inputs(input_batch.num_reqs, input_batch.num_tokens_after_padding)

    def prepare_dummy_inputs(self, num_reqs: int, num_tokens: int) -> dict[str, Tensor | None]:
        return {"input_ids": None, "inputs_embeds": self.embeds[:num_tokens]}

    def compute_sample_logits(self, hidden_states: Tensor) -> Tensor:
        logits = super().compute_sample_logits(hidden_states)
        logits[:, self.script.placeholder :] = -torch.inf
        # A copy, since a grammar, a bias or a penalty is for the answer, and must reach no thought or confidence.
        logprobs = logits.log_softmax(-1, dtype=torch.float32)
        self.sampled = hidden_states, distances(hidden_states, self.state_scale), logprobs
        return logits

    def custom_sampler(self, sampler: Any) -> tuple["ForcingSampler", None]:
        return ForcingSampler(sampler, self), None


class ForcingSampler:
    """vLLM's sampler, with the last word on the tokens. No option for the answer can then disturb the latents."""

    def __init__(self, sampler: Any, state: LatentModelState) -> None:
        self.sampler, self.state = sampler, state

    def __getattr__(self, name: str) -> Any:
        return getattr(self.sampler, name)

    def __call__(self, logits: Tensor, input_batch: Any) -> Any:
        output, sampled, self.state.sampled = self.sampler(logits, input_batch), self.state.sampled, None
        # There is none in a run that only measures the sampler's memory.
        if sampled is not None and len(logits):
            tokens = self.state.replies.advance(input_batch, *sampled, output.sampled_token_ids[:, 0])
            output.sampled_token_ids = tokens[:, None]
        return output
