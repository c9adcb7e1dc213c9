"""Generating answers in batches, with what each one cost."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase
from transformers.utils.logging import get_logger, tqdm

from ..data.encoding import Encoder
from ..model import LatentConfig, LatentForCausalLM
from ..model.latents.layout import ReplyLayout, answer_start
from ..model.latents.options import LatentHook, ReasoningOptions
from ..model.readable.rollout import chunks_of
from ..model.readable.text import read_thoughts
from ..model.text.tokenizer import eos_ids
from ..model.trust.evidence import Assessment
from .continuous import CONTINUOUS_BATCHES, Written, uses_continuous_batching, write_continuously
from .scoring import Scorer

logger = get_logger("transformers.hf_latent")

# The limit for a model that names none.
NEW_TOKENS = 256


@dataclass
class Prediction:
    """One answer, and what it cost.

    Attributes:
        answer: What follows the last cue, or the whole of an ordinary reply.
        text: Everything that was written.
        token_ids, exit_depths: Its tokens with the EOS, and the layers that each ran.
        latents: How many latents it used.
        cut_off: Whether it reached `max_new_tokens` or the position limit before an EOS, or its latents ran out.
        seconds: Its share of the batch's time.
        used_chain, discarded_tokens: Under "auto", whether it wrote the chain, and how long an answer it gave up.
        confidence: From 0 to 1: the answer's probability, times that of the least likely token of its thoughts or
            written chain. Under "auto" it is that of the answer from the latents, which decided.
        latent_depths: The layers that each of its latents ran.
        thoughts: A string for each readable latent. Joined, they are the chain. One that holds only the cue is empty.
        thought_ids, thought_tokens: The tokens of each of those latents, and how many they are, with the cue's.
        unsure: Whether the confidence is below the threshold that `calibrate_errors` has stored; None without one.
        unfamiliar, unfamiliar_reason: Whether and how the question is unlike those of training.
    """

    answer: str
    text: str
    token_ids: list[int]
    exit_depths: list[int]
    latents: int
    cut_off: bool
    seconds: float
    used_chain: bool | None = None
    confidence: float = 0.0
    latent_depths: list[int] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    thought_tokens: int = 0
    unsure: bool | None = None
    unfamiliar: bool = False
    unfamiliar_reason: str = ""
    discarded_tokens: int = 0
    thought_ids: list[list[int]] = field(default_factory=list)


def predict(
    model: LatentForCausalLM,
    rows: Iterable[str | Mapping[str, Any]],
    batch_size: int = 16,
    *,
    progress: str | None = None,
    donors: Iterable[str | Mapping[str, Any]] | None = None,
    **options: Any,
) -> list[Prediction]:
    """Generate an answer for each row.

    Args:
        model: It must have its tokenizer.
        rows: Questions, or rows with a `prompt`.
        batch_size: Rows per batch.
        progress: The label of a progress bar.
        donors: For each row, another whose latents it gets in place of its own.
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
    encoder = Encoder(model.tokenizer, model.config)
    prompts, donor_prompts = (encoder.prompt_ids(as_rows(part or ())) for part in (list(rows), donors))
    is_continuous = not donor_prompts and uses_continuous_batching(model, min(len(prompts), batch_size), options)
    # The engine keeps its batch full, and reports no progress until it has done them all.
    size = batch_size * (CONTINUOUS_BATCHES if is_continuous else 1)
    predictions, parts = [], [slice(start, start + size) for start in range(0, len(prompts), size)]
    options |= {"continuous_batching": is_continuous, "batch_size": batch_size}
    for part in tqdm(parts, desc=progress, leave=False, disable=None) if progress else parts:
        predictions += predict_ids(model, model.tokenizer, prompts[part], donors=donor_prompts[part], **options)
    return predictions


def as_rows(rows: Iterable[str | Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    return [{"prompt": row} if isinstance(row, str) else row for row in rows]


def donor_hook(model: LatentForCausalLM, donors: Sequence[list[int]], options: Mapping[str, Any]) -> LatentHook:
    """Replaces each row's latents by those that its donor's prompt gives, with halting off."""
    latents: dict[int, torch.Tensor] = {}
    recording = {"halt_threshold": None, "max_new_tokens": 1, "latent_hook": latents.__setitem__}
    _write(model, model.tokenizer, donors, {**options, **recording})
    return lambda step, _: latents.get(step)


def predict_ids(
    model: LatentForCausalLM,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[list[int]],
    donors: Sequence[list[int]] = (),
    **options: Any,
) -> list[Prediction]:
    """One batch of encoded prompts, or with continuous batching any number, `batch_size` at a time."""
    batch_size = options.pop("batch_size", len(prompts))
    is_continuous = not donors and uses_continuous_batching(model, batch_size, options)
    options.pop("continuous_batching", None)
    options["max_new_tokens"] = options.get("max_new_tokens") or model.generation_config.max_new_tokens or NEW_TOKENS
    if donors:
        options["latent_hook"] = donor_hook(model, donors, options)
    start = time.perf_counter()
    written = (
        write_continuously(model, prompts, batch_size, options)
        if is_continuous
        else _write(model, tokenizer, prompts, options)
    )
    seconds, eos = (time.perf_counter() - start) / len(prompts), eos_ids(model.generation_config)
    reasoning = options.get("reasoning") or model.config.reasoning
    return [read_prediction(row, tokenizer, model.config, eos, reasoning, seconds) for row in written]


def read_prediction(
    written: Written,
    tokenizer: PreTrainedTokenizerBase,
    config: LatentConfig,
    eos: list[int],
    reasoning: str,
    seconds: float,
) -> Prediction:
    """What any engine wrote under `reasoning`, as text and an answer."""
    tokens, depths, latents, latent_depths, ran_out, assessment, used_chain, discarded, chunks = written
    end = next((index for index, token in enumerate(tokens) if token in eos), len(tokens))
    text = answer = tokenizer.decode(tokens[:end])
    is_cut_off = end == len(tokens)
    if config.cue_ids and (used_chain or reasoning not in ("latent", "auto") or config.think_close_ids):
        cue = tokenizer.decode(config.cue_ids)
        if (start := answer_start(text, cue.strip() or cue, bool(config.think_close_ids))) is not None:
            answer = text[start:]
        elif is_cut_off or not config.plain_replies:
            answer = ""
    costs = tokens[: end + 1], depths[: end + 1], latents, is_cut_off or ran_out, seconds
    found = Prediction(
        answer.strip(), text, *costs, used_chain, latent_depths=latent_depths[:latents], **assessment._asdict()
    )
    found.discarded_tokens = discarded
    if chunks:
        found.thought_ids, found.thought_tokens = chunks, sum(map(len, chunks))
        found.thoughts = read_thoughts(tokenizer, chunks, config.cue_ids or [], eos)
    return found


def room_after(config: LatentConfig, layout: ReplyLayout, prompt_length: int) -> int:
    """How many tokens a model with a position limit can write. No room is an error."""
    limit = config.position_limit
    assert limit is not None
    if (room := limit + 1 - prompt_length - len(layout.slots())) < 1:
        raise ValueError(f"a prompt of {prompt_length} tokens leaves no room under the position limit of {limit}")
    return room


def _write(
    model: LatentForCausalLM, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[list[int]], options: dict[str, Any]
) -> list[Written]:
    config, width = model.config, max(map(len, prompts))
    reasoning = ReasoningOptions.resolve(config, options)
    layout = config.reply_layout(reasoning.reasoning, reasoning.num_latent_steps)
    limits = [options["max_new_tokens"]] * len(prompts)
    if config.position_limit is not None:
        rooms = [room_after(config, layout, len(prompt)) for prompt in prompts]
        limits = list(map(min, limits, rooms))
        if len(set(limits)) > 1 and _rescales_positions(config):
            if not model.is_sharded and "latent_hook" not in options:
                logger.warning_once("near the position limit this model answers row by row, which is slower")
                return [written for prompt in prompts for written in _write(model, tokenizer, [prompt], options)]
            limits = [min(limits)] * len(prompts)
        options = options | {"max_new_tokens": max(limits)}
    output = generate_from(model, tokenizer, prompts, **options)
    columns = [output.sequences[:, width:], output.exit_depths, output.latent_counts, output.latent_depths]
    unsure = [None] * len(prompts) if output.unsure is None else output.unsure.tolist()
    parts = [
        *(column.tolist() for column in (*columns, output.ran_out)),
        map(Assessment, output.confidence.tolist(), unsure, output.unfamiliar.tolist(), output.unfamiliar_reasons),
    ]
    parts += [] if output.used_chain is None else [output.used_chain.tolist(), output.discarded_tokens.tolist()]
    rows = [Written(*row) for row in zip(*parts, strict=True)]
    if output.thought_ids is not None:
        rows = [row._replace(chunks=chunks) for row, chunks in zip(rows, chunks_of(output.thought_ids), strict=True)]
        if config.position_limit is not None:
            added = (0 if row.used_chain else row.latents - (0 if row.ran_out else len(layout.cue)) for row in rows)
            limits = [min(options["max_new_tokens"], room - more) for room, more in zip(rooms, added, strict=True)]
    # A row that reached its own limit is padded, or has gone on past the position limit, beside its neighbours.
    ends = [
        len(layout.opener) + (0 if row.used_chain else len(layout.closer)) + limit
        for row, limit in zip(rows, limits, strict=True)
    ]
    return [row._replace(tokens=row.tokens[:end], depths=row.depths[:end]) for row, end in zip(rows, ends, strict=True)]


def generate_from(
    model: LatentForCausalLM, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[list[int]], **options: Any
) -> Any:
    """The dict output of `generate`, for prompts without padding."""
    unpadded = [torch.tensor(prompt) for prompt in prompts]
    ids = pad_sequence(unpadded, True, tokenizer.pad_token_id, "left").to(model.device)
    mask = pad_sequence([*map(torch.ones_like, unpadded)], True, 0, "left").to(model.device)
    return model.generate(input_ids=ids, attention_mask=mask, return_dict_in_generate=True, **options)


def _rescales_positions(config: LatentConfig) -> bool:
    """Whether one row that passes the position limit would change the rotary frequencies of the whole batch."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope.get("rope_type") in ("dynamic", "longrope")


def score_all(scorer: Scorer, predictions: Sequence[Prediction], rows: Sequence[Mapping[str, Any]]) -> list[float]:
    return [float(scorer(found.answer, row["completion"])) for found, row in zip(predictions, rows, strict=True)]
