"""Answering many prompts by continuous batching, where that is faster than `generate` and gives the same."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers import ContinuousBatchingConfig

from ..model import LatentForCausalLM
from ..model.batching import CPU_PAGE_SIZE, batching_fault
from ..model.latent_pass import SETTINGS, Settings

# How many batches' worth of prompts the engine gets at once.
CONTINUOUS_BATCHES = 16
# Below these, the engine's work for each request outweighs the padding that it saves.
FEWEST_ROWS, NARROWEST_MODEL = 8, 512
# The options that the engine honours. It would drop others, such as a repetition penalty.
OPTIONS = {"max_new_tokens", "do_sample", "temperature", "top_k", "top_p", *SETTINGS} - {"latent_hook"}
HARMLESS = {"bos_token_id", "eos_token_id", "pad_token_id", "transformers_version"}


class Written(NamedTuple):
    """One row's new tokens, which may go on past its EOS, and what they cost."""

    tokens: list[int]
    depths: list[int]
    latents: int
    latent_depths: list[int]
    used_chain: bool | None = None
    confidence: float | None = None


def uses_continuous_batching(model: LatentForCausalLM, rows: int, options: dict[str, Any]) -> bool:
    """As `options` ask. Left open, only on a CPU, since nowhere else has it been timed."""
    asked = options.get("continuous_batching")
    others = (
        (options.keys() | model.generation_config.to_diff_dict().keys()) - OPTIONS - HARMLESS - {"continuous_batching"}
    )
    settings = Settings.pop_from(dict(options), model.config)
    skips = settings.early_exit == "skip" or settings.latent_exit_threshold is not None
    if asked and (others or skips):
        raise ValueError(f"continuous batching cannot honour {', '.join(sorted(others)) or 'skipping'}; leave one out")
    if asked is not None:
        return asked
    gains = model.device.type == "cpu" and rows >= FEWEST_ROWS and model.config.hidden_size >= NARROWEST_MODEL
    return gains and not others and not skips and batching_fault(model) is None


def write_continuously(
    model: LatentForCausalLM, prompts: Sequence[list[int]], batch_size: int, options: dict[str, Any]
) -> list[Written]:
    generation, settings = model._options(None, options), {name: options[name] for name in SETTINGS if name in options}
    engine = ContinuousBatchingConfig(max_requests_per_batch=batch_size)
    if model.device.type == "cpu":
        hidden = Settings.pop_from(dict(options), model.config).hidden_positions(model.config)
        pages = math.ceil((max(map(len, prompts)) + hidden + generation.max_new_tokens) / CPU_PAGE_SIZE) + 1
        # Half as much again, since the engine keeps a margin free.
        engine.page_size, engine.num_blocks = CPU_PAGE_SIZE, pages * batch_size * 3 // 2
    outputs = list(model.generate_batch(list(prompts), generation, engine, **settings).values())
    errors = [one.error for one in outputs if one.error is not None]
    if errors or len(outputs) != len(prompts):
        raise RuntimeError(f"continuous batching failed: {errors[0] if errors else 'its thread stopped'}")
    depth = len(model.exit_gates)
    return [
        Written(
            one.generated_tokens,
            [depth] * len(one.generated_tokens),
            one.latent_count,
            [depth] * one.latent_count,
            None if one.confidence is None else one.used_chain,
            one.confidence,
        )
        for one in outputs
    ]
