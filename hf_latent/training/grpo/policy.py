"""Sampling a batch of replies, and the log-probabilities of all that was chosen in them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...evaluation.predicting import Prediction, predict_ids
from ...model import LatentForCausalLM
from ...model.readable.rollout import pad_chunks
from ..step.sequences import mask_of, pad
from .config import LatentGRPOConfig

# The checkpoint's own settings must not bend the distribution that is scored.
UNBENT = {"do_sample": True, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "typical_p": 1.0, "repetition_penalty": 1.0}
UNBENT |= {"no_repeat_ngram_size": 0, "min_new_tokens": 0, "num_beams": 1, "continuous_batching": False}
# Cuts are sampled too. Fixed ones would drift as the decoder learns, with no gradient to say what that costs.
CUT_TEMPERATURE = 0.3


@dataclass
class Rollout:
    prompt: list[int]
    reply: Prediction
    advantage: float = 0.0
    growth: float = 0.0  # weighs its chunk loss. The advantage would run away, since longer chunks make more errors


def _settings(args: LatentGRPOConfig) -> dict[str, Any]:
    return {"reasoning": "latent", "temperature": args.temperature, "cut_temperature": CUT_TEMPERATURE}


@torch.no_grad()
def sample(model: LatentForCausalLM, prompts: list[list[int]], args: LatentGRPOConfig, seed: int) -> list[Prediction]:
    """They depend only on the weights, the prompts and the seed."""
    with torch.random.fork_rng([] if model.device.type == "cpu" else [model.device], device_type=model.device.type):
        torch.manual_seed(seed)
        settings = UNBENT | _settings(args)
        return predict_ids(model, model.tokenizer, prompts, (), max_new_tokens=args.max_completion_length, **settings)


def score(model: LatentForCausalLM, rollouts: Sequence[Rollout], args: LatentGRPOConfig) -> tuple[Tensor, Tensor]:
    """The log-probabilities `[B, any]` of the thoughts, cuts and answer, padded with 0, and the chunk losses `[B]`."""
    prompts, answers = [one.prompt for one in rollouts], [one.reply.token_ids for one in rollouts]
    thoughts = pad_chunks([one.reply.thought_ids for one in rollouts])
    inputs = pad(prompts, 0, "left"), pad(answers, 0), mask_of(prompts, "left"), mask_of(answers), thoughts
    found = model.score(*(tensor.to(model.device) for tensor in inputs), **_settings(args))
    parts = found["thought_logprobs"].flatten(1), found["cut_logprobs"].flatten(1), found["logprobs"]
    return torch.cat(parts, dim=1), found["chunk_losses"].sum((1, 2))


@contextmanager
def with_weights(model: LatentForCausalLM, weights: Mapping[str, Tensor]) -> Iterator[None]:
    own = {weight: weight.data for name, weight in model.named_parameters() if name in weights}
    try:
        for name, values in weights.items():
            model.get_parameter(name).data = values
        yield
    finally:
        for weight, values in own.items():
            weight.data = values
