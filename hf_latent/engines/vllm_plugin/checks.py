"""The settings of a server and of a request under which the latents would be wrong. Each is refused by name."""

import functools
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.model_executor.models.config import VerifyAndUpdateConfig, register_model_config
from vllm.sampling_params import BeamSearchParams

from . import ARCHITECTURES

SCHEDULER = f"{__package__}.scheduler.LatentScheduler"
# These count or report the positions after the prompt, or force tokens of their own there.
REFUSED_PARAMS: tuple[str, ...] = ("min_tokens", "prompt_logprobs", "prompt_logprob_token_ids", "thinking_token_budget")
REFUSED_PARAMS += ("trace_decode_token_ids", "repetition_detection")
# These would apply to a hidden chain too.
REFUSED_WITH_AUTO = ("logprobs", "logprob_token_ids", "structured_outputs", "allowed_token_ids")


class LatentServerConfig(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_config(vllm_config: Any) -> None:
        parallel, model, scheduler = vllm_config.parallel_config, vllm_config.model_config, vllm_config.scheduler_config
        refused = {
            "speculative decoding": vllm_config.speculative_config,
            "pipeline parallelism": parallel.pipeline_parallel_size > 1,
            "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
            "batch-sharded sampling": parallel.enable_batch_sharded_sampling,
            "a KV connector": vllm_config.kv_transfer_config,
            "watermarking": vllm_config.watermark_config,
            "--enable-prompt-embeds": model.enable_prompt_embeds,
            "--reasoning-parser": vllm_config.structured_outputs_config.reasoning_parser,
            "--scheduler-cls": scheduler.scheduler_cls not in (None, SCHEDULER),
            f"--runner {model.runner_type}": model.runner_type != "generate",
        }
        if names := [name for name, is_set in refused.items() if is_set]:
            raise ValueError(f"a model with latents cannot be served with {', '.join(names)}; leave that out")
        scheduler.scheduler_cls, parallel.enable_batch_sharded_sampling = SCHEDULER, False
        _check_requests()
        from .front import carry_findings

        carry_findings()


def install_checks() -> None:
    for architecture in ARCHITECTURES.values():
        register_model_config(architecture, LatentServerConfig)


@functools.cache
def _check_requests() -> None:
    """vLLM has no hook that sees a prompt before the client has its status, so two of its methods are wrapped."""
    from vllm.v1.engine.input_processor import InputProcessor

    from .script import script_of

    process_inputs, resolve_watermarking = InputProcessor.process_inputs, InputProcessor.resolve_watermarking

    def has_latents(processor: Any) -> bool:
        return processor.model_config.architecture in ARCHITECTURES.values()

    def checked_inputs(processor: Any, *args: Any, **kwargs: Any) -> Any:
        request = process_inputs(processor, *args, **kwargs)
        if has_latents(processor):
            _check_request(processor.model_config, request)
            params, room = request.sampling_params, processor.model_config.max_model_len - len(request.prompt_token_ids)
            # This is what a request without a limit has been given.
            if params.max_tokens == room:
                params.max_tokens = min(
                    room, script_of(processor.model_config).generation_config.max_new_tokens or room
                )
            # An engine in this process would miss every EOS but the tokenizer's, such as the end of a chat's turn.
            request.sampling_params._stop_token_ids_set = frozenset(request.sampling_params.stop_token_ids)
        return request

    def refusing_beams(processor: Any, params: Any) -> bool:
        # A beam search sends each of its steps as a new prompt. This is its one call with its own parameters.
        if isinstance(params, BeamSearchParams) and has_latents(processor):
            raise VLLMValidationError("beam search would think again after every token; leave it out")
        return resolve_watermarking(processor, params)

    InputProcessor.process_inputs, InputProcessor.resolve_watermarking = checked_inputs, refusing_beams


def _check_request(model_config: Any, request: Any) -> None:
    from .script import script_of

    script, prompt, params = script_of(model_config), request.prompt_token_ids, request.sampling_params
    if max(prompt) >= script.placeholder:
        raise VLLMValidationError(
            f"token ids from {script.placeholder} on stand for latents, and cannot be in a prompt"
        )
    names = (*REFUSED_PARAMS, *(REFUSED_WITH_AUTO if script.options.reasoning == "auto" else ()))
    refused = [
        name for name in names if getattr(params, name) is not None and (name != "min_tokens" or params.min_tokens)
    ]
    if refused or request.resumable:
        raise VLLMValidationError(f"{', '.join(refused) or 'streamed input'} cannot be used with latents; leave it out")
    try:
        needed = len(prompt) + len(script.layout_after(prompt).slots())
        script.options_for(params)
    except ValueError as error:
        raise VLLMValidationError(str(error)) from error
    if needed >= model_config.max_model_len:
        raise VLLMValidationError(
            f"the prompt, latents and cue need {needed} positions, and leave none of {model_config.max_model_len} for "
            "the answer; shorten the prompt"
        )
