"""The entry points of continuous batching. A backbone that the engine would run wrongly is refused by name."""

import copy
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel
from transformers.generation import ContinuousMixin
from transformers.generation.continuous_batching.initialization import FALLBACK_DEFAULTS

from .backbone import has_only_attention
from .batching_engine import LatentBatchingManager, scheduler_with_latents
from .batching_request import check_prompts, request_settings
from .latent_pass import SETTINGS

# Small pages share more of a system prompt, and small batches let the requests that are thinking go on.
CPU_PAGE_SIZE, CPU_BATCH_TOKENS = 16, 512
# The engine would otherwise fill 60% of the machine's memory with zeros.
CPU_CACHE_TOKENS = 32_768


class BatchingMixin(ContinuousMixin):
    @torch.no_grad()
    def init_continuous_batching(
        self: Any,
        generation_config: GenerationConfig | None = None,
        continuous_batching_config: ContinuousBatchingConfig | None = None,
        workload_hints: Any = None,
    ) -> LatentBatchingManager:
        """Transformers' continuous batching, with latents, at full depth.

        Args:
            generation_config: It may also hold the settings of `generate` for reasoning and latents.
            continuous_batching_config, workload_hints: As in Transformers.

        Returns:
            The stock manager. Its `add_request` takes those settings too, and its results add `latent_count`,
            `used_chain` and `confidence`.
        """
        if getattr(self, "_cached_continuous_batching_manager", None) is not None:
            return super().init_continuous_batching()
        options = copy.deepcopy(generation_config or self.generation_config)
        options.eos_token_id = -1 if options.eos_token_id is None else options.eos_token_id
        if (options.num_beams or 1) > 1:
            raise ValueError("continuous batching has no beam search; leave num_beams out, or use generate")
        config = continuous_batching_config or options.continuous_batching_config or ContinuousBatchingConfig()
        config = _fitted(self, config)
        if fault := batching_fault(self, config):
            raise ValueError(
                f"continuous batching cannot run {self.backbone.config.model_type}: {fault}. Use generate, or serve "
                "without --continuous-batching"
            )
        return LatentBatchingManager(self, options, config, workload_hints)

    def generate_batch(
        self: Any, inputs: list[list[int]], generation_config: GenerationConfig | None = None, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        """Answer many prompts by continuous batching.

        Args:
            inputs: The prompts' ids, without padding.
            generation_config: As in Transformers.
            **kwargs: Those of the stock call, and the settings of `generate` for reasoning and latents.

        Returns:
            Each request's output, by its id, in the order of the prompts.
        """
        options = copy.deepcopy(generation_config or self.generation_config)
        settings = {name: kwargs.pop(name) for name in SETTINGS if name in kwargs}
        vars(options).update(settings)
        # The stock call would only log an error in a prompt, and return nothing.
        check_prompts(self.config, inputs, request_settings(self.config, options, {}))
        if (kept := getattr(self, "_cached_continuous_batching_manager", None)) is not None:
            kept.settings_source = options
        return super().generate_batch(inputs, options, *args, **kwargs)


def _fitted(model: PreTrainedModel, given: ContinuousBatchingConfig) -> ContinuousBatchingConfig:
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


def batching_fault(model: PreTrainedModel, config: ContinuousBatchingConfig | None = None) -> str | None:
    """Why the engine cannot run this model, if it cannot. A trial request is compared with `score`."""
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
        was_training = model.training
        with torch.random.fork_rng(devices=[model.device] * (model.device.type == "cuda")):
            model.batching_trials[kind] = _try_requests(model, trial)
        model.train(was_training)
    return model.batching_trials[kind]


@torch.no_grad()
def _try_requests(model: PreTrainedModel, config: ContinuousBatchingConfig) -> str | None:
    latent = {"reasoning": "latent", "num_latent_steps": min(2, model.config.num_latent_steps)}
    latent |= {"halt_threshold": None, "latent_exit_threshold": None}
    options = GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=2)
    vars(options).update(latent)
    # Ordinary tokens, which no chat template takes for the start of a turn.
    prompts = [[model.config.vocab_size // 2 + index for index in range(length)] for length in (3, 2)]
    try:
        manager = LatentBatchingManager(model, options, config, None)
        outputs = manager.run_to_end(prompts)
    except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return f"a trial request failed with {error!r}"
    exact = model.backbone.dtype == torch.float32 and not getattr(model.backbone, "is_quantized", False)
    for output in outputs:
        ids = (torch.tensor([one], device=model.device) for one in (output.prompt_ids, output.generated_tokens))
        prompt, answer = ids
        expected = model.score(prompt, answer, torch.ones_like(prompt), **latent).logprobs[0].cpu()
        if not torch.allclose(torch.tensor(output.logprobs), expected, atol=5e-3 if exact else 1.0):
            return "a trial request did not get the logits of a plain pass"
    return None
