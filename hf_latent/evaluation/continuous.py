"""Answering many prompts by continuous batching, where that is faster than `generate` and gives the same."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers import ContinuousBatchingConfig

from ..model import LatentForCausalLM
from ..model.latents.options import REASONING_OPTIONS, ReasoningOptions
from ..model.trust.evidence import Assessment

# How many batches' worth of prompts the engine gets at once.
CONTINUOUS_BATCHES = 16
# Below these, the engine's work for each request outweighs the padding that it saves.
FEWEST_ROWS, NARROWEST_MODEL = 8, 512
# The options that the engine honours. It would drop others, such as a repetition penalty.
OPTIONS = {"max_new_tokens", "do_sample", "temperature", "top_k", "top_p", *REASONING_OPTIONS} - {"latent_hook"}
HARMLESS = {"bos_token_id", "eos_token_id", "pad_token_id", "transformers_version"}


class Written(NamedTuple):
    """One row's new tokens, which may go on past its EOS, and what they cost."""

    tokens: list[int]
    depths: list[int]
    latents: int
    latent_depths: list[int]
    ran_out: bool
    assessment: Assessment
    used_chain: bool | None = None
    discarded_tokens: int = 0
    chunks: list[list[int]] | None = None  # the tokens of each readable latent


def uses_continuous_batching(model: LatentForCausalLM, rows: int, options: dict[str, Any]) -> bool:
    """As `options` ask. Left open, only on a CPU, since nowhere else has it been timed."""
    asked = options.get("continuous_batching")
    others = (
        (options.keys() | model.generation_config.to_diff_dict().keys()) - OPTIONS - HARMLESS - {"continuous_batching"}
    )
    settings = ReasoningOptions.resolve(model.config, options)
    skips = settings.early_exit == "skip" or settings.latent_exit_threshold is not None
    if asked and (others or skips):
        raise ValueError(f"continuous batching cannot honour {', '.join(sorted(others)) or 'skipping'}; leave one out")
    if asked is not None:
        return asked
    gains = model.device.type == "cpu" and rows >= FEWEST_ROWS and model.config.hidden_size >= NARROWEST_MODEL
    if not gains or others or skips or model.config.is_readable:
        return False
    try:
        from ..model.batching.startup import batching_fault
    except ImportError:  # The internals of the engine have changed in this version of Transformers.
        return False
    return batching_fault(model) is None


def write_continuously(
    model: LatentForCausalLM, prompts: Sequence[list[int]], batch_size: int, options: dict[str, Any]
) -> list[Written]:
    from ..model.batching.startup import CPU_PAGE_SIZE

    engine = ContinuousBatchingConfig(max_requests_per_batch=batch_size)
    reasoning = ReasoningOptions.resolve(model.config, options)
    if model.device.type == "cpu":
        slots = len(model.config.reply_layout(reasoning.reasoning, reasoning.num_latent_steps).slots())
        pages = math.ceil((max(map(len, prompts)) + slots + options["max_new_tokens"]) / CPU_PAGE_SIZE) + 1
        # Half as much again, since the engine keeps a margin free.
        engine.page_size, engine.num_blocks = CPU_PAGE_SIZE, pages * batch_size * 3 // 2
    outputs = list(model.generate_batch(list(prompts), None, engine, **options).values())
    errors = [output.error for output in outputs if output.error is not None]
    if errors or len(outputs) != len(prompts):
        raise RuntimeError(f"continuous batching failed: {errors[0] if errors else 'its thread stopped'}")
    depth = model.runner.depth
    return [
        Written(
            output.generated_tokens,
            [depth] * len(output.generated_tokens),
            output.latent_count,
            [depth] * output.latent_count,
            output.ran_out,
            Assessment(*(getattr(output, name) for name in Assessment._fields)),
            output.used_chain if reasoning.reasoning == "auto" else None,
            output.discarded_tokens,
        )
        for output in outputs
    ]
