"""Transformers' continuous batching, with latents: its manager, its schedulers and its cache, steered at three points.

A chunk ends before a latent that is not known yet; slots are fed their vectors; and after each pass, the requests that
reached their cut get their next latent.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import ContinuousBatchingManager, GenerationConfig, PreTrainedModel
from transformers.generation.continuous_batching.scheduler import SCHEDULER_MAPPING, Scheduler
from transformers.generation.continuous_batching.utils import stream_context

from .backbone import embed, embedding_arguments
from .batching_attention import PER_REQUEST
from .batching_request import LATENT, START, LatentRequest, check_prompts, lay_out, request_settings
from .batching_steps import advance_parallel, advance_sequential


class CutAtLatents(Scheduler):
    def _schedule_request(self, state: Any, request_tokens: list[int], token_budget: int, *args: Any) -> None:
        children = state.num_children
        if (cut := state.thinking.cut) is not None:
            # Samples of one prompt share their latents, so they fork only after them.
            token_budget, state.num_children = min(token_budget, cut - state.position_offset), 0
        super()._schedule_request(state, request_tokens, token_budget, *args)
        state.num_children = children


def scheduler_with_latents(name: str) -> str:
    """Register the stock scheduler `name`, made to cut at latents, and return its new name."""
    if name not in SCHEDULER_MAPPING:
        raise ValueError(f"scheduler_type is {name!r}, but must be one of {', '.join(SCHEDULER_MAPPING)}")
    SCHEDULER_MAPPING[f"hf_latent_{name}"] = type("LatentScheduler", (CutAtLatents, SCHEDULER_MAPPING[name]), {})
    return f"hf_latent_{name}"


class SlotBackbone:
    """The backbone as the engine calls it. Vectors go in and states come out through buffers, as CUDA graphs need."""

    def __init__(self, backbone: PreTrainedModel, max_batch_tokens: int) -> None:
        self.backbone = backbone
        with torch.no_grad():
            like = embed(backbone, torch.zeros(1, dtype=torch.long, device=backbone.device))
        self.vectors = like.new_zeros(max_batch_tokens, like.shape[-1])
        self.states = like.new_zeros(
            max_batch_tokens, backbone.get_input_embeddings().weight.shape[-1], dtype=torch.float32
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backbone, name)

    def eval(self) -> "SlotBackbone":
        self.backbone.eval()
        return self

    def __call__(self, input_ids: Tensor, **kwargs: Any) -> Any:
        if "read_index" not in kwargs:
            return self.backbone(input_ids=input_ids, **kwargs)
        length = input_ids.shape[1]
        embeds = torch.where(
            input_ids[..., None] < 0, self.vectors[:length], embed(self.backbone, input_ids.clamp(min=0))
        )
        output = self.backbone(**embedding_arguments(self.backbone, embeds), **kwargs, output_hidden_states=[-1])
        self.states[:length] = output.hidden_states[-1][0]
        return output


class LatentBatchingManager(ContinuousBatchingManager):
    """The stock manager. `add_request` also takes the settings of `generate` for reasoning and latents."""

    def __init__(self, model: PreTrainedModel, generation_config: GenerationConfig, config: Any, hints: Any) -> None:
        self.latent_model, self.settings_source = model.eval(), generation_config
        request_settings(model.config, generation_config, {})
        super().__init__(SlotBackbone(model.backbone, config.max_batch_tokens), generation_config, config, hints)

    def switch_to_cb_friendly_attn(self, model: Any, auto_switch_to_flash: bool = True) -> None:
        backbone = self.latent_model.backbone
        # A family that runs FlashAttention hands its attention function all that a packed batch needs.
        if (
            backbone.device.type == "cpu"
            and backbone.config._attn_implementation == "sdpa"
            and backbone._supports_flash_attn
        ):
            backbone.set_attn_implementation(PER_REQUEST)
            self._original_attn_impl = "sdpa"
        elif backbone.config._attn_implementation != PER_REQUEST:
            super().switch_to_cb_friendly_attn(backbone, auto_switch_to_flash)

    def stop(
        self, block: bool = True, timeout: float | None = None, keep_for_next_session: bool = False, **kwargs: Any
    ) -> None:
        super().stop(block, timeout, keep_for_next_session, **kwargs)
        if keep_for_next_session:
            self.latent_model._cached_continuous_batching_manager = self

    def add_request(
        self,
        input_ids: list[int],
        request_id: str | None = None,
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        eos_token_id: int | list[int] | None = None,
        **kwargs: Any,
    ) -> str | None:
        """As the stock one. A prompt that cannot be answered raises a `ValueError`, which a server turns into a 400."""
        if not self.is_tp_driver or self.background_thread_status.can_accept_new_requests() is not None:
            return super().add_request(input_ids)
        config = self.latent_model.config
        slots, thinking = lay_out(config, list(input_ids), request_settings(config, self.settings_source, kwargs))
        limit = config.position_limit
        limits = [max_new_tokens or self.generation_config.max_new_tokens, limit and limit + 1 - len(slots)]
        if request_id is None:
            with self._request_lock:
                request_id, self._request_counter = f"req_{self._request_counter}", self._request_counter + 1
        request = LatentRequest(
            request_id,
            slots,
            streaming=streaming,
            record_timestamps=record_timestamps,
            max_new_tokens=min(filter(None, limits), default=None),
            eos_token_id=self.generation_config.eos_token_id if eos_token_id is None else eos_token_id,
            num_children=self.num_return_sequences - 1,
            logit_processor_kwargs=kwargs,
            thinking=thinking,
        )
        self.input_queue.put(request, timeout=10)
        self._wake_up_loop.set()
        return request_id

    def add_requests(self, inputs: list[list[int]], *args: Any, **kwargs: Any) -> list[str]:
        """As the stock one. If any prompt cannot be answered, none is added."""
        config = self.latent_model.config
        check_prompts(config, inputs, request_settings(config, self.settings_source, dict(kwargs)))
        return super().add_requests(inputs, *args, **kwargs)

    def run_to_end(self, prompts: list[list[int]]) -> list[Any]:
        """Answer a few prompts in this thread, with no logging or clean-up of the whole process, and close."""
        try:
            self.warmup()
            self.add_requests(prompts)
            while self.batch_processor.prepare_next_batch():
                self._generation_step()
                self.batch_processor.update_batch()
            return [self.output_router.output_queue.get_nowait() for _ in prompts]
        finally:
            if self._original_attn_impl is not None:
                self.model.set_attn_implementation(self._original_attn_impl)
            self.destroy()

    @torch.no_grad()
    def _generation_step(self) -> None:
        batch = self.batch_processor.inputs_and_outputs
        with stream_context(batch.compute_stream):
            self._write_vectors(batch.requests_in_batch)
            super()._generation_step()
            self._advance(batch.requests_in_batch)

    def _write_vectors(self, scheduled: list[Any]) -> None:
        thinker, places, vectors, offset = self.latent_model.thinker, [], [], 0
        for one in scheduled:
            request, thinking = one.state, one.state.thinking
            begin, first = request.position_offset - one.query_length, thinking.first
            for position in range(max(begin, first - 1), min(request.position_offset, len(request.initial_tokens))):
                if (slot := request.initial_tokens[position]) < 0:
                    places.append(offset + position - begin)
                    vectors.append(
                        thinking.latents[position - first]
                        if slot == LATENT
                        else thinker.start
                        if slot == START
                        else thinker.end
                    )
            offset += one.query_length
            if thinking.hidden_positions and one.complete_blocks:
                # Only the prompt's blocks are shared: a later request needs its own state at `start`.
                page = self.continuous_batching_config.page_size
                shared = max(0, min(request.position_offset, first - 1) // page - begin // page)
                one.complete_blocks = dict.fromkeys(one.complete_blocks, shared) if shared else {}
        if places:
            self.model.vectors[places, : len(thinker.start)] = torch.stack(vectors).to(self.model.vectors)

    def _advance(self, scheduled: list[Any]) -> None:
        sliding = self.batch_processor.cache.cache_allocators.get("sliding_attention")
        window, states = sliding and sliding.sliding_window, self.model.states
        at_cut, places, end = [], [], 0
        for one in scheduled:
            request, thinking, end = one.state, one.state.thinking, end + one.query_length
            if thinking.is_open and thinking.settings.latent_iterations is not None:
                count = min(one.query_length, request.position_offset - thinking.first + 1)
                for back in range(1, count + 1):
                    thinking.states[request.position_offset - back] = states[end - back].clone()
                if request.position_offset == thinking.cut:
                    advance_parallel(self.latent_model, request, window)
            elif request.position_offset == thinking.cut:
                at_cut.append(request)
                places.append(end - 1)
        if at_cut:
            advance_sequential(self.latent_model, at_cut, states[places], window)
