"""Generating answers in batches, with what each one cost."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers.utils.logging import tqdm

from ..data.encoding import Encoder
from ..model import LatentForCausalLM
from ..model.latent_pass import Settings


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
    """

    answer: str
    text: str
    token_ids: list[int]
    exit_depths: list[int]
    latents: int
    cut_off: bool
    seconds: float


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
        **options: Those of `generate`.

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
    predictions = []
    starts = range(0, len(prompts), batch_size)
    for start in tqdm(starts, desc=progress, leave=False, disable=None) if progress else starts:
        predictions += predict_ids(model, model.tokenizer, prompts[start : start + batch_size], **options)
    return predictions


def record_latents(model: LatentForCausalLM, rows: Sequence[Any], options: dict[str, Any]) -> list[torch.Tensor]:
    """Each latent `[B, D]` as it is fed, with halting off."""
    latents: dict[int, torch.Tensor] = {}
    options = options | {"halt_threshold": None, "max_new_tokens": 1, "latent_hook": latents.__setitem__}
    predict(model, rows, len(rows), **options)
    return list(latents.values())


def predict_ids(
    model: LatentForCausalLM, tokenizer: Any, prompts: Sequence[list[int]], **options: Any
) -> list[Prediction]:
    """One batch of encoded prompts."""
    config, width = model.config, max(map(len, prompts))
    settings = Settings.pop_from(dict(options), config)
    is_latent = settings.reasoning == "latent"
    options["max_new_tokens"] = options.get("max_new_tokens") or model.generation_config.max_new_tokens or 256
    if config.position_limit is not None:
        opener = len(config.think_open_ids or ()) * (settings.reasoning != "explicit")
        room = config.position_limit + 1 - width - opener - settings.hidden_positions(config)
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
            return [one for prompt in prompts for one in predict_ids(model, tokenizer, [prompt], **options)]
        options["max_new_tokens"] = min(options["max_new_tokens"], room)
    ids = torch.tensor(
        [[tokenizer.pad_token_id] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device
    )
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    start = time.perf_counter()
    output = model.generate(input_ids=ids, attention_mask=mask, return_dict_in_generate=True, **options)
    rows = zip(
        output.sequences[:, width:].tolist(), output.exit_depths.tolist(), output.latent_counts.tolist(), strict=True
    )
    seconds = (time.perf_counter() - start) / len(prompts)

    eos = torch.tensor(model.generation_config.eos_token_id).view(-1).tolist()
    has_cue = bool(config.cue_ids) and (not is_latent or bool(config.think_close_ids))
    predictions = []
    for tokens, depths, latents in rows:
        end = next((index for index, token in enumerate(tokens) if token in eos), len(tokens))
        text = tokenizer.decode(tokens[:end])
        answer = _after_cue(tokenizer, tokens[:end], config) if has_cue else text
        predictions.append(
            Prediction(answer.strip(), text, tokens[: end + 1], depths[: end + 1], latents, end == len(tokens), seconds)
        )
    return predictions


def _after_cue(tokenizer: Any, tokens: list[int], config: Any) -> str:
    """What follows the last cue, or nothing if the model never wrote one."""
    cue = tokenizer.decode(config.cue_ids)
    _, found, answer = tokenizer.decode(tokens).rpartition(cue.strip() or cue)
    return answer if found else ""
