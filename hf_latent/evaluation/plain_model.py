"""Answers from a causal LM that this library has not trained: a base model, or the user's own fine-tune.

A fine-tune ends its reply, and marks its answer in one of the usual ways. A base model does neither, so it is given
the cue, and its first sentence counts.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from transformers.utils.logging import tqdm

from ..data.encoding import Encoder
from ..data.reading.answers import find_final_answer
from ..data.reading.fields import split_thinking
from ..data.sentences import split_sentences
from ..model import LatentForCausalLM
from ..model.configuration_latent import DEFAULT_CUE
from .predicting import Prediction, predict_ids

ANSWER_TOKENS = 16
# "direct": the cue follows the question. "explicit": the model writes freely first. "reply": its reply is the answer.
Way = Literal["direct", "explicit", "reply"]


def predict_plain(
    model: LatentForCausalLM, rows: Sequence[Mapping[str, Any]], batch_size: int, way: Way, **options: Any
) -> list[Prediction]:
    """The model must have no latents or cue."""
    if batch_size < 1:
        raise ValueError(f"batch_size is {batch_size}, but must be 1 or more")
    prompts = Encoder(model.tokenizer, model.config).prompt_ids(rows)
    batches = [prompts[start : start + batch_size] for start in range(0, len(prompts), batch_size)]
    answer = {"direct": _at_once, "explicit": _after_chain, "reply": _as_replied}[way]
    progress = tqdm(batches, leave=False, disable=None if len(batches) > 1 else True)
    return [prediction for batch in progress for prediction in answer(model, batch, options)]


def _at_once(model: LatentForCausalLM, prompts: list[list[int]], options: dict[str, Any]) -> list[Prediction]:
    cue = Encoder(model.tokenizer, model.config).text_ids([f"\n{DEFAULT_CUE}"])[0]
    cued = [prompt + cue for prompt in prompts]
    predictions = predict_ids(model, model.tokenizer, cued, (), **options | {"max_new_tokens": ANSWER_TOKENS})
    firsts = [next(iter(split_sentences(prediction.answer.partition("\n")[0])), "") for prediction in predictions]
    return [
        replace(prediction, answer=first, cut_off=prediction.cut_off and first == prediction.answer)
        for prediction, first in zip(predictions, firsts, strict=True)
    ]


def _marked_answer(reply: Prediction) -> str | None:
    """What a finished reply marks as its answer, or else says after its think block."""
    try:
        thinking, text = split_thinking(reply.text)
        worked = None if reply.cut_off else find_final_answer(text)
    except ValueError:  # A tag or a box is never closed.
        return None
    return worked.answer if worked else text.strip() if thinking and not reply.cut_off else None


def _as_replied(model: LatentForCausalLM, prompts: list[list[int]], options: dict[str, Any]) -> list[Prediction]:
    replies = predict_ids(model, model.tokenizer, prompts, **options)
    return [replace(reply, answer=_marked_answer(reply) or reply.answer) for reply in replies]


def _after_chain(model: LatentForCausalLM, prompts: list[list[int]], options: dict[str, Any]) -> list[Prediction]:
    chains = predict_ids(model, model.tokenizer, prompts, **options)
    chains = [replace(chain, answer=_marked_answer(chain) or "") for chain in chains]
    unmarked = [index for index, chain in enumerate(chains) if not chain.answer]
    asked = answers_after(model, [prompts[i] for i in unmarked], [chains[i] for i in unmarked]) if unmarked else []
    return list((dict(enumerate(chains)) | dict(zip(unmarked, asked, strict=True))).values())


def answers_after(model: LatentForCausalLM, prompts: list[list[int]], chains: list[Prediction]) -> list[Prediction]:
    """`chains`, each with the answer that the model gives when the cue follows what it wrote."""
    encode, limit = Encoder(model.tokenizer, model.config).text_ids, model.config.position_limit
    written = encode([chain.text.partition(DEFAULT_CUE)[0].rstrip() for chain in chains])
    texts = [
        prompt + ids[: limit and max(0, limit - len(prompt) - 2 * ANSWER_TOKENS)]
        for prompt, ids in zip(prompts, written, strict=True)
    ]
    return [
        replace(chain, answer=prediction.answer, seconds=chain.seconds + prediction.seconds)
        for chain, prediction in zip(chains, _at_once(model, texts, {"do_sample": False}), strict=True)
    ]
