"""Transformers' continuous batching, with latents: its manager, its schedulers and its cache, steered at four points.

A chunk ends before a latent that is not known yet; slots are fed their vectors; after each pass, the requests that
reached such a boundary get their next latent; and under "auto", an answer of low confidence starts again as a chain.
"""

import copy
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, ContinuousBatchingManager, GenerationConfig, PreTrainedModel
from transformers.generation.continuous_batching.continuous_api import OutputRouter
from transformers.generation.continuous_batching.scheduler import SCHEDULER_MAPPING, Scheduler
from transformers.generation.continuous_batching.utils import stream_context

from ..backbone.structure import embed, embedding_arguments
from ..generation.plan import BATCHING_OPTIONS
from ..latents.layout import LATENT
from ..latents.options import REASONING_OPTIONS
from ..modules import LatentModules
from .attention import PER_REQUEST
from .request import LatentBatchOutput, LatentRequest, RequestLatentState, plan_request, plan_requests
from .steps import advance_parallel, advance_sequential

SERVER_MODULE = "transformers.cli.serving.utils"
PER_REQUEST_OPTIONS = ("max_new_tokens", "max_length", "eos_token_id", "continuous_batching_config")


class LatentBoundaryScheduler(Scheduler):
    def _schedule_request(self, state: Any, request_tokens: list[int], token_budget: int, *args: Any) -> None:
        children = state.num_children
        if (boundary := state.latent_state.next_latent_position) is not None:
            # Samples of one prompt share their latents, so they fork only after them.
            token_budget, state.num_children = min(token_budget, boundary - state.position_offset), 0
        super()._schedule_request(state, request_tokens, token_budget, *args)
        state.num_children = children


def scheduler_with_latents(name: str) -> str:
    """Register the stock scheduler `name`, made to end chunks at latents, and return its new name."""
    if name not in SCHEDULER_MAPPING:
        raise ValueError(f"scheduler_type is {name!r}, but must be one of {', '.join(SCHEDULER_MAPPING)}")
    SCHEDULER_MAPPING[f"hf_latent_{name}"] = type(
        "LatentScheduler", (LatentBoundaryScheduler, SCHEDULER_MAPPING[name]), {}
    )
    return f"hf_latent_{name}"


class SlotBackbone:
    """The backbone as the engine calls it. Vectors go in and states come out through buffers, as CUDA graphs need."""

    def __init__(self, backbone: PreTrainedModel, max_batch_tokens: int) -> None:
        self.backbone, self.chosen_logprobs = backbone, torch.zeros(max_batch_tokens, device=backbone.device)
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
        logits = output.logits[0] if "logits_to_keep" in kwargs else output.logits[0, kwargs["logits_indices"]]
        self.logprobs = logits.log_softmax(-1, dtype=torch.float32)
        return output

    def sample(self, stock: Callable[[Tensor, Tensor], None], scores: Tensor, output_ids: Tensor) -> None:
        """The engine's own log-probabilities are those after its temperature and filters."""
        stock(scores, output_ids)
        count = len(self.logprobs)
        self.chosen_logprobs[:count] = self.logprobs.gather(1, output_ids[0, :count, None].long())[:, 0]


def _deliver(router: OutputRouter, scheduler: Scheduler, outputs: list[LatentBatchOutput]) -> None:
    for output in outputs:
        if output.fallback is not None:
            scheduler.add_waiting_request(output.fallback)
    OutputRouter.deliver_batch(router, [output for output in outputs if output.fallback is None])


def _engine_state(model: LatentModules, generation: GenerationConfig) -> tuple[object, ...]:
    """All that is built into a manager's logits processors and CUDA graphs."""
    sampling = {name: getattr(generation, name) for name in BATCHING_OPTIONS - {*PER_REQUEST_OPTIONS}}
    adapters_off = [getattr(module, "disable_adapters", None) is True for module in model.backbone.modules()]
    return copy.deepcopy(sampling), [weight.data_ptr() for weight in model.parameters()], adapters_off


class LatentBatchingManager(ContinuousBatchingManager):
    """The stock manager. `add_request` also takes the settings of `generate` for reasoning and latents."""

    requested_config: ContinuousBatchingConfig | None = None

    def __init__(
        self, model: LatentModules, generation: GenerationConfig, config: ContinuousBatchingConfig, hints: Any
    ) -> None:
        self.latent_model = model.eval()
        self.built_for = _engine_state(model, generation)
        super().__init__(SlotBackbone(model.backbone, config.max_batch_tokens), generation, config, hints)

    def _build_cache_and_batch_processor(self, *args: Any) -> Any:
        processor = super()._build_cache_and_batch_processor(*args)
        processor.model_runner._sample = partial(self.model.sample, processor.model_runner._sample)
        self.output_router.deliver_batch = partial(_deliver, self.output_router, weakref.proxy(processor.scheduler))
        return processor

    def can_serve(self, generation: GenerationConfig) -> bool:
        return _engine_state(self.latent_model, generation) == self.built_for

    def reopened(self, generation: GenerationConfig) -> Self:
        """For another session. Weights may have changed in place since the last, so shared prefixes are forgotten."""
        self.generation_config = generation
        if self.batch_processor is not None and not self.is_running():
            self.batch_processor.cache.reset()
        self.switch_to_cb_friendly_attn(self.model, self.continuous_batching_config.auto_switch_to_flash)
        return self

    def switch_to_cb_friendly_attn(self, model: object, auto_switch_to_flash: bool = True) -> None:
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
        generation, options, for_processors = self._request_options(max_new_tokens, kwargs)
        plan = plan_request(self.latent_model.config, generation, options, input_ids)
        slots, position_limit = [*input_ids, *plan.layout.slots()], self.latent_model.config.position_limit
        limits = [plan.max_new_tokens, position_limit and position_limit + 1 - len(slots)]
        is_thinking = plan.layout.has_latents and bool(plan.layout.num_latents)
        limit = min(filter(None, limits), default=None)
        if request_id is None:
            with self._request_lock:
                request_id, self._request_counter = f"req_{self._request_counter}", self._request_counter + 1
        request = LatentRequest(
            request_id,
            slots,
            streaming=streaming and plan.options.reasoning != "auto",
            record_timestamps=record_timestamps,
            max_new_tokens=limit,
            eos_token_id=self.generation_config.eos_token_id if eos_token_id is None else eos_token_id,
            num_children=self.num_return_sequences - 1,
            logit_processor_kwargs=for_processors,
            latent_state=RequestLatentState(
                self.latent_model.config, plan, len(input_ids), is_thinking, limit, streaming, self._served_closer()
            ),
        )
        self.input_queue.put(request, timeout=10)
        self._wake_up_loop.set()
        return request_id

    def _served_closer(self) -> list[int] | None:
        """None unless this engine runs inside `transformers serve`, which has no other way to tell a model so."""
        is_served = SERVER_MODULE in sys.modules and self.continuous_batching_config.per_request_processors
        return list(self.latent_model.config.think_close_ids or ()) if is_served else None

    def add_requests(
        self,
        inputs: list[list[int]],
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        **kwargs: Any,
    ) -> list[str]:
        """As the stock one. If any prompt cannot be answered, none is added."""
        generation, options, _ = self._request_options(max_new_tokens, kwargs)
        plan_requests(self.latent_model.config, generation, options, inputs)
        return super().add_requests(inputs, max_new_tokens, streaming, record_timestamps, **kwargs)

    def _request_options(
        self, max_new_tokens: int | None, kwargs: dict[str, Any]
    ) -> tuple[GenerationConfig, dict[str, Any], dict[str, Any]]:
        """A request's stock options, its options for reasoning, and those for the engine's logits processors."""
        generation = copy.copy(self.generation_config)
        if max_new_tokens is not None:
            generation.max_new_tokens = max_new_tokens
        for_processors = {name: value for name, value in kwargs.items() if name not in REASONING_OPTIONS}
        self.logit_processor.check_kwargs(for_processors)
        return generation, {name: kwargs[name] for name in kwargs.keys() - for_processors.keys()}, for_processors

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
        """Fill the buffer at the batch's START, LATENT and END slots."""
        indices, slots, latents, offset = [], [], [], 0
        for entry in scheduled:
            request, state = entry.state, entry.state.latent_state
            begin, end = request.position_offset - entry.query_length, request.position_offset
            for position in range(max(begin, state.start_position), min(end, len(request.initial_tokens))):
                if (slot := request.initial_tokens[position]) < 0:
                    indices.append(offset + position - begin)
                    slots.append(slot)
                    if slot == LATENT:
                        latents.append(state.latents[position - state.first_latent])
            offset += entry.query_length
            if entry.complete_blocks and state.plan.layout.has_latents and not state.used_chain:
                # Only the prompt's blocks are shared: a later request needs its own state at START.
                page = self.continuous_batching_config.page_size
                shared = max(0, min(end, state.start_position) // page - begin // page)
                entry.complete_blocks = dict.fromkeys(entry.complete_blocks, shared) if shared else {}
        if indices and (projector := self.latent_model.thinker) is not None:
            slot_ids = torch.tensor(slots, device=self.model.vectors.device)
            vectors = projector.slot_vectors(slot_ids, torch.stack(latents) if latents else None)
            self.model.vectors[indices, : vectors.shape[-1]] = vectors.to(self.model.vectors)

    def _advance(self, scheduled: list[Any]) -> None:
        sliding = self.batch_processor.cache.cache_allocators.get("sliding_attention")
        window, states = sliding and sliding.sliding_window, self.model.states
        at_boundary, indices, end = [], [], 0
        for entry in scheduled:
            request, state, end = entry.state, entry.state.latent_state, end + entry.query_length
            is_at_boundary = request.position_offset == state.next_latent_position
            if state.is_thinking and state.plan.options.latent_iterations is not None:
                count = min(entry.query_length, request.position_offset - state.start_position)
                for back in range(1, count + 1):
                    state.states[request.position_offset - back] = states[end - back].clone()
                if is_at_boundary:
                    advance_parallel(self.latent_model, request, window)
            elif is_at_boundary:
                at_boundary.append(request)
                indices.append(end - 1)
        if at_boundary:
            advance_sequential(self.latent_model, at_boundary, states[indices])
        chose = [entry.state.latent_state.evidence for entry in scheduled if entry.has_new_token]
        for evidence, logprob in zip(chose, self.model.chosen_logprobs[: len(chose)].tolist(), strict=True):
            evidence.logprobs.append(logprob)
