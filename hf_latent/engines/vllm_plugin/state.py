"""A worker's side: each request's latents, the vectors that its placeholders stand for, and which tokens are forced.

It all follows from a token's position and a few numbers for each request, on the device, so a step needs no sync.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from ...model.latents.layout import LATENT
from ...model.latents.thinking import CHAIN
from ..exported import ExportedLatents
from .script import ENDED, hub_of, script_of
from .thinking import RequestsThinking

# The position of START in a request that has no latents.
NEVER = 1 << 40


class LatentModelState(DefaultModelState):
    """The tensors have a row for each of vLLM's request slots.

    Attributes:
        start_positions: Where START is.
        prompt_ends, first_new: The first position after the prompt, and the first that has not been sampled yet.
        latents: `[slots, N + 1, D]`. The last of each row takes the writes that must have no effect.
    """

    supports_prompt_embeds = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.script = script_of(self.model_config)
        self.modules = ExportedLatents(self.model_config.model, hub_of(self.model_config)).to(self.device)
        assert self.modules.thinker is not None and self.modules.halt_head is not None
        self.projector, self.halt_head = self.modules.thinker, self.modules.halt_head
        self.most, slots, size = self.script.options.num_latent_steps, self.max_num_reqs, self.inputs_embeds_size
        with torch.device(self.device):
            self.thinking = RequestsThinking(self.script.options, self.script.config.reply_layout(), slots)
            # At one address, as CUDA graphs need.
            self.embeds = torch.zeros(self.max_num_tokens, size, dtype=self.dtype)
            self.latents = torch.zeros(slots, self.most + 1, size, dtype=self.dtype)
            self.start_positions = torch.full((slots,), NEVER)
            self.prompt_ends, self.first_new = self.start_positions.clone(), self.start_positions.clone()
        self.slot_of: dict[str, int] = {}
        # A preempted request comes back with all its placeholders in one chunk, so its latents must be kept.
        self.preempted: dict[str, list[Tensor]] = {}
        self.sampled_states = self.embeds[:0]

    def _kept(self) -> list[Tensor]:
        return [self.latents, self.thinking.counts, self.thinking.confidences, self.thinking.fell_back]

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        super().add_request(req_index, new_req_data)
        length, tokens = new_req_data.prompt_len, new_req_data.prefill_token_ids
        layout, self.slot_of[new_req_data.req_id] = self.script.layout_after(list(tokens[:length])), req_index
        self.start_positions[req_index] = length + len(layout.opener) if layout.has_latents else NEVER
        self.prompt_ends[req_index], self.first_new[req_index] = length if layout.has_latents else NEVER, len(tokens)
        values: list[Any] = self.preempted.pop(new_req_data.req_id, [0, self.most, 0, False])
        for tensor, value in zip(self._kept(), values, strict=True):
            tensor[req_index] = value

    def remove_request(self, req_id: str) -> None:
        """vLLM calls this alike for an ended request and for a preempted one. The mark of an end comes first."""
        super().remove_request(req_id)
        if req_id.startswith(ENDED):
            self.slot_of.pop(req_id.removeprefix(ENDED), None)
            self.preempted.pop(req_id.removeprefix(ENDED), None)
        elif (slot := self.slot_of.pop(req_id, None)) is not None:
            self.preempted[req_id] = [tensor[slot].clone() for tensor in self._kept()]

    def prepare_inputs(self, input_batch: Any, req_states: Any) -> dict[str, Tensor | None]:
        count, requests = input_batch.num_tokens, input_batch.num_reqs
        ids, ends = input_batch.input_ids[:count].long(), input_batch.query_start_loc[1 : requests + 1].contiguous()
        rows = torch.searchsorted(ends, torch.arange(count, device=self.device), right=True).clamp(max=requests - 1)
        slots = input_batch.idx_mapping[rows].long()
        offsets = input_batch.positions[:count] - self.start_positions[slots]
        meant = torch.where(ids == self.script.placeholder, self.thinking.slots_at(slots, offsets), ids)
        embeds = self.model.embed_input_ids(meant.clamp(min=0))
        embeds = torch.where(meant[:, None] < 0, self.projector.slot_vectors(meant).to(embeds), embeds)
        latents = self.latents[slots, (offsets - 1).clamp(0, self.most)]
        self.embeds[:count] = torch.where(meant[:, None] == LATENT, latents, embeds)
        return self.prepare_dummy_inputs(requests, input_batch.num_tokens_after_padding)

    def prepare_dummy_inputs(self, num_reqs: int, num_tokens: int) -> dict[str, Tensor | None]:
        return {"input_ids": None, "inputs_embeds": self.embeds[:num_tokens]}

    def compute_sample_logits(self, hidden_states: Tensor) -> Tensor:
        self.sampled_states, logits = hidden_states, super().compute_sample_logits(hidden_states)
        logits[:, self.script.placeholder :] = -torch.inf
        return logits

    def custom_sampler(self, sampler: Any) -> tuple["ForcingSampler", None]:
        return ForcingSampler(sampler, self), None

    def advance(self, input_batch: Any, sampled: Tensor) -> Tensor:
        """Take a latent step where one is due, and return the `sampled` tokens `[R]` with the forced ones in place."""
        states, self.sampled_states = self.sampled_states, self.embeds[:0]
        if not len(states):  # A run that only measures the sampler's memory.
            return sampled
        slots, positions = (
            input_batch.idx_mapping[: len(states)].long(),
            input_batch.positions[input_batch.logits_indices],
        )
        offsets, is_new = positions - self.start_positions[slots], positions + 1 >= self.first_new[slots]
        following, is_hidden = self.thinking.advance(slots, offsets, is_new, self.halt_head(states).sigmoid())
        self.latents[slots, torch.where(following == LATENT, offsets, self.most)] = self.projector(states).to(
            self.dtype
        )
        tokens = sampled.masked_fill(is_hidden & (positions + 1 >= self.prompt_ends[slots]), self.script.placeholder)
        return tokens.masked_fill(following == CHAIN, self.script.fall_back)


class ForcingSampler:
    """vLLM's sampler, with the last word on the tokens. No sampling option can then disturb the latents."""

    def __init__(self, sampler: Any, state: LatentModelState) -> None:
        self.sampler, self.state = sampler, state

    def __getattr__(self, name: str) -> Any:
        return getattr(self.sampler, name)

    def __call__(self, logits: Tensor, input_batch: Any) -> Any:
        output = self.sampler(logits, input_batch)
        output.sampled_token_ids = self.state.advance(input_batch, output.sampled_token_ids[:, 0])[:, None]
        return output
