"""Opening a continuous batching manager. A backbone that the engine would run wrongly is refused by name."""

import copy
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, DynamicCache, GenerationConfig
from transformers.generation.continuous_batching.initialization import FALLBACK_DEFAULTS

from ..backbone.probe import tolerance
from ..backbone.structure import has_only_attention
from ..generation.mixin import merged_generation_config
from ..score import ScoreMixin
from .engine import LatentBatchingManager, scheduler_with_latents
from .request import plan_request

# Small pages share more of a system prompt, and small batches let the requests that are thinking go on.
CPU_PAGE_SIZE, CPU_BATCH_TOKENS = 16, 512
# The engine would otherwise fill 60% of the machine's memory with zeros.
CPU_CACHE_TOKENS = 32_768
# The trial narrows a sliding window to this many tokens, so that a short prompt reaches past it.
TRIAL_WINDOW = 4


def open_manager(
    model: ScoreMixin, generation: GenerationConfig | None, given: ContinuousBatchingConfig | None, hints: Any
) -> LatentBatchingManager:
    """The manager that the model has kept, if it still fits, or else a new one.

    `generation` has its defaults filled in. Without it, a kept manager's options stand, or else the model's.
    """
    kept = vars(model).get("_cached_continuous_batching_manager")
    if generation is None:
        generation = merged_generation_config(model, None, {}) if kept is None else kept.generation_config
    plan_request(model.config, generation, {}, None)
    generation.eos_token_id = -1 if generation.eos_token_id is None else generation.eos_token_id
    given = given or generation.continuous_batching_config
    if kept is not None and kept.can_serve(generation) and given in (None, kept.requested_config):
        return kept.reopened(generation)
    config = _fitted(model, given := given or (kept.requested_config if kept else ContinuousBatchingConfig()))
    model.destroy_cached_continuous_batching_manager()
    if fault := batching_fault(model, config):
        raise ValueError(
            f"continuous batching cannot run {model.backbone.config.model_type}: {fault}. Use generate, or serve "
            "without --continuous-batching"
        )
    manager = LatentBatchingManager(model, generation, config, hints)
    manager.requested_config = copy.deepcopy(given)
    return manager


def _fitted(model: ScoreMixin, given: ContinuousBatchingConfig) -> ContinuousBatchingConfig:
    if given.use_async_batching:
        raise ValueError("use_async_batching prepares a batch before the latents that it needs exist; leave it out")
    config, on_cpu = copy.deepcopy(given), model.device.type == "cpu"
    config.use_async_batching, config.scheduler_type = False, scheduler_with_latents(config.scheduler_type)
    config.max_batch_tokens = config.max_batch_tokens or (
        CPU_BATCH_TOKENS if on_cpu else FALLBACK_DEFAULTS["max_batch_tokens"]
    )
    if on_cpu and config.num_blocks is config.num_sectors is config.max_memory_percent is None:
        config.page_size = CPU_PAGE_SIZE if config.page_size == ContinuousBatchingConfig.page_size else config.page_size
        config.num_blocks = CPU_CACHE_TOKENS // config.page_size
    return config


def batching_fault(model: ScoreMixin, config: ContinuousBatchingConfig | None = None) -> str | None:
    """Why the engine cannot run this model, if it cannot. Trial requests are compared with `score`."""
    text = model.config.get_text_config()
    if model.is_sharded or len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        return "its layers are not all on one device"
    if not has_only_attention(model.config) or "chunked_attention" in (getattr(text, "layer_types", None) or ()):
        return "some of its layers have no plain or sliding attention"
    if getattr(text, "attn_logit_softcapping", None) and "flash" not in text._attn_implementation:
        return "only FlashAttention caps attention scores there"
    if not model.backbone._supports_attention_backend:
        return "its attention does not take a packed batch"
    trial = _fitted(model, ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=64, return_logprobs=True))
    if config is not None:
        trial.use_cuda_graph, trial.auto_switch_to_flash = config.use_cuda_graph, config.auto_switch_to_flash
    kind = (text._attn_implementation, model.device, model.dtype, trial.use_cuda_graph, trial.auto_switch_to_flash)
    if kind not in model.batching_trials:
        was_training, slides = model.training, any(DynamicCache(config=model.config).is_sliding)
        tried, longest_prompt = (_with_narrow_window(model), 3 * TRIAL_WINDOW) if slides else (model, 3)
        with torch.random.fork_rng(devices=[model.device] if model.device.type == "cuda" else []):
            model.batching_trials[kind] = _try_requests(tried, trial, longest_prompt)
        model.train(was_training)
    return model.batching_trials[kind]


def _with_narrow_window(model: ScoreMixin) -> ScoreMixin:
    """A copy that shares the weights, since other threads may be using the model."""
    shared = [*model.parameters(), *model.buffers(), model.tokenizer]
    shared.append(vars(model).get("_cached_continuous_batching_manager"))
    narrow = copy.deepcopy(model, {id(value): value for value in shared})
    for holder in (narrow.config.get_text_config(), *narrow.backbone.modules()):
        if isinstance(window := getattr(holder, "sliding_window", None), int) and window > TRIAL_WINDOW:
            holder.sliding_window = TRIAL_WINDOW
    return narrow


@torch.no_grad()
def _try_requests(model: ScoreMixin, config: ContinuousBatchingConfig, longest_prompt: int) -> str | None:
    latent = {"reasoning": "latent", "num_latent_steps": min(2, model.config.num_latent_steps)}
    latent |= {"halt_threshold": None, "latent_exit_threshold": None}
    generation = GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=2)
    vars(generation).update(latent)
    # Ordinary tokens, which no chat template takes for the start of a turn.
    prompts = [[model.config.vocab_size // 2 + index for index in range(length)] for length in (longest_prompt, 2)]
    try:
        outputs = LatentBatchingManager(model, generation, config, None).run_to_end(prompts)
    except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return f"a trial request failed with {error!r}"
    for output in outputs:
        prompt, answer = (
            torch.tensor([ids], device=model.device) for ids in (output.prompt_ids, output.generated_tokens)
        )
        expected = model.score(prompt, answer, torch.ones_like(prompt), **latent)["logprobs"][0].cpu()
        if not torch.allclose(torch.tensor(output.logprobs), expected, atol=tolerance(model.backbone, 5e-3, 1.0)):
            return "a trial request did not get the logits of an unbatched pass"
    return None
