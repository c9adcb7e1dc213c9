"""Measuring what a model's questions are like, by which it flags the others as unfamiliar."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch

from ...data.encoding import Encoder
from ...data.summary import spread
from ...model import LatentConfig, LatentForCausalLM
from ...model.latents.options import ReasoningOptions
from ...model.trust.familiar import Familiar, ReplyStates
from ..predicting import as_rows, generate_from

# With fewer, the ranges alone would flag over a tenth of the familiar questions.
FEWEST_ROWS = 20
REPLIES = 300


def thinks(config: LatentConfig) -> bool:
    return bool(config.num_latent_steps) and config.reasoning != "explicit"


def measure_replies(model: LatentForCausalLM, prompts: Sequence[list[int]], **options: Any) -> list[ReplyStates]:
    """One batch, thinking as the config says."""
    way = "mixed" if model.config.reasoning == "mixed" else "latent"
    output = generate_from(model, model.tokenizer, prompts, reasoning=way, max_new_tokens=1, do_sample=False, **options)
    steps = output.latent_counts if output.thought_ids is None else (output.thought_ids >= 0).sum((1, 2))
    rows = zip(steps.tolist(), output.latent_states.cpu().double(), output.latent_counts.tolist(), strict=True)
    own = [(steps, states[: max(count - 1, 0)]) for steps, states, count in rows]
    return [ReplyStates(steps, states.mean(0), states.square().mean(0)) for steps, states in own]


def with_replies(config: LatentConfig, familiar: Familiar, replies: Sequence[ReplyStates]) -> dict[str, Any]:
    """A value for `config.familiar`."""
    threshold = ReasoningOptions.resolve(config, {}).chunk_threshold if config.is_readable else None
    return asdict(familiar.with_replies(replies, threshold))


def describe_prompts(config: LatentConfig, prompts: Sequence[list[int]]) -> Familiar:
    if (count := len(set(map(tuple, prompts)))) < FEWEST_ROWS:
        raise ValueError(f"{count} different questions cannot show what is familiar; give {FEWEST_ROWS} or more")
    return Familiar.from_prompts(config, prompts)


@torch.no_grad()
def record_familiar(model: LatentForCausalLM, rows: Sequence[str | Mapping[str, Any]], batch_size: int = 16) -> None:
    """Set `model.config.familiar`, as a training run does, so that `Prediction.unfamiliar` flags other questions.

    Args:
        model: It must have its tokenizer.
        rows: Questions, or rows with a `prompt`, like those of its training. A few hundred are enough.
        batch_size: Rows per batch.
    """
    prompts = Encoder(model.tokenizer, model.config).prompt_ids(as_rows(rows))
    familiar, asked = describe_prompts(model.config, prompts), spread(prompts, REPLIES * thinks(model.config))
    batches = (asked[start : start + batch_size] for start in range(0, len(asked), batch_size))
    replies = [reply for batch in batches for reply in measure_replies(model, batch)]
    model.config.familiar = with_replies(model.config, familiar, replies)
