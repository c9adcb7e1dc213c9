"""A worker's side: each request's latents, the vectors that its placeholders stand for, and which tokens are forced.

It all follows from a token's position and a few numbers for each request, on the device, so a step needs no sync.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from ...model.latents.step import LatentStep
from ..exported import ExportedLatents
from .script import ENDED, hub_of, script_of

# The position of START in a request that has no latents.
NEVER = 1 << 40


class LatentModelState(DefaultModelState):
    """The tensors have a row for each of vLLM's request slots.

    Attributes:
        start_positions: Where START is.
        prompt_ends, first_new: The first position after the prompt, and the first that has not been sampled yet.
        latents: `[slots, N + 1, D]`. The last of each row takes the writes that must have no effect.
        counts: How many latents the request takes: N, until it halts.
        confidences, fell_back: The halting head's highest value, and whether "auto" has turned to the chain.
    """

    supports_prompt_embeds = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.script = script_of(self.model_config)
        self.modules = ExportedLatents(self.model_config.model, hub_of(self.model_config)).to(self.device)
        self.step, self.most = LatentStep(self.modules, self.script.options), self.script.options.num_latent_steps
        layout, slots, size = self.script.config.reply_layout(), self.max_num_reqs, self.inputs_embeds_size
        self.opener_length, self.closing_length = len(layout.opener), len(layout.after_latents)
        with torch.device(self.device):
            # The slots of a reply with one latent.
            self.slots = torch.tensor(layout.slots(1))
            # At one address, as CUDA graphs need.
            self.embeds = torch.zeros(self.max_num_tokens, size, dtype=self.dtype)
            self.latents = torch.zeros(slots, self.most + 1, size, dtype=self.dtype)
            self.start_positions, self.counts = torch.full((slots,), NEVER), torch.zeros(slots, dtype=torch.long)
            self.prompt_ends, self.first_new = self.start_positions.clone(), self.start_positions.clone()
            self.confidences, self.fell_back = torch.zeros(slots), torch.zeros(slots, dtype=torch.bool)
        self.slot_of: dict[str, int] = {}
        # A preempted request comes back with all its placeholders in one chunk, so its latents must be kept.
        self.preempted: dict[str, list[Tensor]] = {}
        self.sampled_states = self.embeds[:0]

    def _kept(self) -> list[Tensor]:
        return [self.latents, self.counts, self.confidences, self.fell_back]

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
        # 0 at START, i at latent i, and negative in the opener.
        offsets, counts = input_batch.positions[:count] - self.start_positions[slots], self.counts[slots]
        is_hidden, is_latent = ids == self.script.placeholder, (offsets > 0) & (offsets <= counts)
        in_one_latent = offsets + self.opener_length - (offsets > counts) * (counts - 1)
        meant = torch.where(is_hidden, self.slots[in_one_latent.clamp(0, len(self.slots) - 1)], ids)
        embeds = self.model.embed_input_ids(meant.clamp(min=0))
        embeds = torch.where(meant[:, None] < 0, self.step.projector.slot_vectors(meant).to(embeds), embeds)
        latents = self.latents[slots, (offsets - 1).clamp(0, self.most)]
        self.embeds[:count] = torch.where((is_hidden & is_latent)[:, None], latents, embeds)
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
        offsets, counts, fell_back = positions - self.start_positions[slots], self.counts[slots], self.fell_back[slots]
        # A chunk that only feeds earlier tokens again must change nothing.
        thinks = (positions + 1 >= self.first_new[slots]) & ~fell_back & (offsets >= 0) & (offsets <= counts)
        confidence = self.step.confidence(states) * (at_latent := thinks & (offsets > 0))
        self.counts[slots] = counts = torch.where(at_latent & self.step.halts(confidence), offsets, counts)
        self.confidences[slots] = highest = torch.maximum(self.confidences[slots], confidence)
        self.latents[slots, torch.where(thinks & (offsets < counts), offsets, self.most)] = self.step(states).to(
            self.dtype
        )
        last_hidden = torch.where(fell_back, -1, counts + self.closing_length)
        is_forced = (positions + 1 >= self.prompt_ends[slots]) & (offsets < last_hidden)
        tokens = sampled.masked_fill(is_forced, self.script.placeholder)
        if self.script.options.reasoning != "auto":
            return tokens
        falls_back = thinks & (offsets == counts) & self.step.falls_back(highest)
        self.fell_back[slots] = fell_back | falls_back
        return tokens.masked_fill(falls_back, self.script.fall_back)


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
