"""Generating answers in batches, with what each one cost."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase
from transformers.utils.logging import tqdm

from ..data.encoding import Encoder
from ..model import LatentConfig, LatentForCausalLM
from ..model.latents.options import ReasoningOptions
from ..model.text.tokenizer import eos_ids
from .continuous import CONTINUOUS_BATCHES, Written, uses_continuous_batching, write_continuously


@dataclass
class Prediction:
    """One answer, and what it cost.

    Attributes:
        answer: What follows the last cue.
        text: Everything that was written.
        token_ids, exit_depths: Its tokens with the EOS, and the layers that each ran.
        latents: How many latents it used.
        cut_off: Whether it reached `max_new_tokens` or the position limit before an EOS.
        seconds: Its share of the batch's time.
        used_chain, confidence: With `reasoning="auto"`, whether it wrote the chain, and the halting head's value.
        latent_depths: The layers that each of its latents ran.
    """

    answer: str
    text: str
    token_ids: list[int]
    exit_depths: list[int]
    latents: int
    cut_off: bool
    seconds: float
    used_chain: bool | None = None
    confidence: float | None = None
    latent_depths: list[int] = field(default_factory=list)


def predict(
    model: LatentForCausalLM,
    rows: Iterable[str | Mapping[str, Any]],
    batch_size: int = 16,
    *,
    progress: str | None = None,
    **options: Any,
) -> list[Prediction]:
    """Generate an answer for each row.

    Args:
        model: It must have its tokenizer.
        rows: Questions, or rows with a `prompt`.
        batch_size: Rows per batch.
        progress: The label of a progress bar.
        **options: Those of `generate`, and `continuous_batching`, which by default is used where it is faster.

    Returns:
        A `Prediction` for each row, in their order.
    """
    if model.tokenizer is None:
        raise ValueError("this model has no tokenizer; call model.set_tokenizer(tokenizer)")
    if batch_size < 1:
        raise ValueError(f"batch_size is {batch_size}, but must be 1 or more")
    if (options.get("num_return_sequences") or 1) > 1:
        raise ValueError("predict gives one answer per row; repeat the rows in place of num_return_sequences")
    prompts = Encoder(model.tokenizer, model.config).prompt_ids(
        [{"prompt": row} if isinstance(row, str) else row for row in rows]
    )
    is_continuous = uses_continuous_batching(model, min(len(prompts), batch_size), options)
    # The engine keeps its batch full, and reports no progress until it has done them all.
    size = batch_size * (CONTINUOUS_BATCHES if is_continuous else 1)
    predictions, starts = [], range(0, len(prompts), size)
    options |= {"continuous_batching": is_continuous, "batch_size": batch_size}
    for start in tqdm(starts, desc=progress, leave=False, disable=None) if progress else starts:
        predictions += predict_ids(model, model.tokenizer, prompts[start : start + size], **options)
    return predictions


def record_latents(model: LatentForCausalLM, rows: Sequence[Any], options: dict[str, Any]) -> list[torch.Tensor]:
    """Each latent `[B, D]` as it is fed, with halting off."""
    latents: dict[int, torch.Tensor] = {}
    options = options | {"halt_threshold": None, "max_new_tokens": 1, "latent_hook": latents.__setitem__}
    predict(model, rows, len(rows), **options)
    return list(latents.values())


def predict_ids(
    model: LatentForCausalLM, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[list[int]], **options: Any
) -> list[Prediction]:
    """One batch of encoded prompts, or with continuous batching any number, `batch_size` at a time."""
    batch_size = options.pop("batch_size", len(prompts))
    is_continuous = uses_continuous_batching(model, batch_size, options)
    options.pop("continuous_batching", None)
    options["max_new_tokens"] = options.get("max_new_tokens") or model.generation_config.max_new_tokens or 256
    start = time.perf_counter()
    written = (
        write_continuously(model, prompts, batch_size, options)
        if is_continuous
        else _write(model, tokenizer, prompts, options)
    )
    seconds, config = (time.perf_counter() - start) / len(prompts), model.config
    eos = eos_ids(model.generation_config)
    skips_chain = (options.get("reasoning") or config.reasoning) in ("latent", "auto")
    predictions = []
    for tokens, depths, latents, latent_depths, used_chain, confidence in written:
        end = next((index for index, token in enumerate(tokens) if token in eos), len(tokens))
        text = tokenizer.decode(tokens[:end])
        has_cue = config.cue_ids and (used_chain or not skips_chain or config.think_close_ids)
        answer = (_after_cue(tokenizer, tokens[:end], config) if has_cue else text).strip()
        costs = tokens[: end + 1], depths[: end + 1], latents, end == len(tokens), seconds
        predictions.append(Prediction(answer, text, *costs, used_chain, confidence, latent_depths[:latents]))
    return predictions


def _write(
    model: LatentForCausalLM, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[list[int]], options: dict[str, Any]
) -> list[Written]:
    config, width = model.config, max(map(len, prompts))
    reasoning = ReasoningOptions.resolve(config, options)
    layout = config.reply_layout(reasoning.reasoning, reasoning.num_latent_steps)
    if config.position_limit is not None:
        room = config.position_limit + 1 - width - len(layout.slots())
        if room < 1:
            raise ValueError(
                f"a prompt of {width} tokens leaves no room under the position limit of {config.position_limit}"
            )
        if (
            room < options["max_new_tokens"]
            and len(set(map(len, prompts))) > 1
            and not model.is_sharded
            and "latent_hook" not in options
        ):
            # A long prompt must not cut short the answers of its neighbours.
            return [written for prompt in prompts for written in _write(model, tokenizer, [prompt], options)]
        options = options | {"max_new_tokens": min(options["max_new_tokens"], room)}
    unpadded = [torch.tensor(prompt) for prompt in prompts]
    ids = pad_sequence(unpadded, True, tokenizer.pad_token_id, "left").to(model.device)
    mask = pad_sequence([*map(torch.ones_like, unpadded)], True, 0, "left").to(model.device)
    output = model.generate(input_ids=ids, attention_mask=mask, return_dict_in_generate=True, **options)
    columns = [output.sequences[:, width:], output.exit_depths, output.latent_counts, output.latent_depths]
    columns += [output.used_chain, output.confidence] if output.used_chain is not None else []
    rows = [Written(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]
    # Beside rows that were given a thinking model's closer, a chain is padded past its limit.
    limit = len(layout.opener) + options["max_new_tokens"]
    return [
        row._replace(tokens=row.tokens[:limit], depths=row.depths[:limit]) if row.used_chain else row for row in rows
    ]


def _after_cue(tokenizer: PreTrainedTokenizerBase, tokens: list[int], config: LatentConfig) -> str:
    """What follows the last cue, or nothing if the model never wrote one."""
    cue = tokenizer.decode(config.cue_ids)
    _, found, answer = tokenizer.decode(tokens).rpartition(cue.strip() or cue)
    return answer if found else ""
