"""Answers from a causal LM that this library has not trained, for a figure to compare a trained one with.

Such a model neither writes the cue nor stops after its answer. So it is given the cue, and its first sentence counts.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from transformers.utils.logging import tqdm

from ..data.encoding import Encoder
from ..data.sentences import split_sentences
from ..model import LatentForCausalLM
from ..model.configuration_latent import DEFAULT_CUE
from .predicting import Prediction, predict_ids

ANSWER_TOKENS = 16


def predict_plain(
    model: LatentForCausalLM, rows: Sequence[Mapping[str, Any]], batch_size: int, writes_chain: bool, **options: Any
) -> list[Prediction]:
    """With `writes_chain`, the model first writes freely, up to `max_new_tokens`. It must have no latents or cue."""
    if batch_size < 1:
        raise ValueError(f"batch_size is {batch_size}, but must be 1 or more")
    prompts = Encoder(model.tokenizer, model.config).prompt_ids(rows)
    batches = [prompts[start : start + batch_size] for start in range(0, len(prompts), batch_size)]
    answer = _after_chain if writes_chain else _at_once
    return [
        prediction for batch in tqdm(batches, leave=False, disable=None) for prediction in answer(model, batch, options)
    ]


def _at_once(model: LatentForCausalLM, prompts: list[list[int]], options: dict[str, Any]) -> list[Prediction]:
    cue = Encoder(model.tokenizer, model.config).text_ids([f"\n{DEFAULT_CUE}"])[0]
    cued = [prompt + cue for prompt in prompts]
    predictions = predict_ids(model, model.tokenizer, cued, **options | {"max_new_tokens": ANSWER_TOKENS})
    firsts = [next(iter(split_sentences(prediction.answer.partition("\n")[0])), "") for prediction in predictions]
    return [
        replace(prediction, answer=first, cut_off=prediction.cut_off and first == prediction.answer)
        for prediction, first in zip(predictions, firsts, strict=True)
    ]


def _after_chain(model: LatentForCausalLM, prompts: list[list[int]], options: dict[str, Any]) -> list[Prediction]:
    return answers_after(model, prompts, predict_ids(model, model.tokenizer, prompts, **options))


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
