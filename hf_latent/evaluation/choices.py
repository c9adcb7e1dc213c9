"""Multiple choice by likelihood: the answer is the choice that the model is likeliest to write after its latents."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from ..data.encoding import Encoder
from ..model import LatentForCausalLM
from ..model.latents.options import ReasoningOptions
from ..model.text.tokenizer import eos_ids
from ..model.trust.evidence import Evidence, assess
from .predicting import Prediction, donor_hook

Pair = tuple[list[int], list[int]]


@torch.no_grad()
def score_pairs(
    model: LatentForCausalLM, pairs: Sequence[Pair], batch_size: int, donors: Sequence[list[int]] = (), **settings: Any
) -> list[Any]:
    """For each prompt and completion: the log-probability, whether it is the greedy one, and the latents used.

    With `donors`, each pair gets the latents of that prompt.
    """
    results: list[Any] = []
    for start in range(0, len(pairs), batch_size):
        padded = []
        for rows, side in zip(zip(*pairs[start : start + batch_size], strict=True), ("left", "right"), strict=True):
            tensors = [torch.tensor(row, device=model.device) for row in rows]
            padded += [
                pad_sequence(x, batch_first=True, padding_side=side)
                for x in (tensors, [*map(torch.ones_like, tensors)])
            ]
        hook: dict[str, Any] = (
            {"latent_hook": donor_hook(model, donors[start : start + batch_size], settings)} if donors else {}
        )
        output: Any = model.score(padded[0], padded[2], padded[1], padded[3], **settings | hook)
        columns = output.logprobs.sum(1), output.is_greedy.all(1), output.latent_counts
        results += zip(*(column.tolist() for column in columns), strict=True)
    return results


def predict_choices(
    model: LatentForCausalLM,
    rows: Sequence[Mapping[str, Any]],
    choices: Sequence[Sequence[str]],
    batch_size: int = 16,
    *,
    donors: Sequence[Mapping[str, Any]] = (),
    **settings: Any,
) -> list[Prediction]:
    """Answer each row with the likeliest of its choices, followed by the EOS. Nothing is generated.

    Args:
        model: A model that answers without writing steps.
        rows: Each has a `prompt`.
        choices: Each row's candidate answers, written as the model was trained to write them.
        batch_size: Candidates per batch.
        donors: For each row, another whose latents it gets in place of its own.
        **settings: Those of `model.score`.

    Returns:
        A `Prediction` for each row, whose `answer` is the chosen text.
    """
    if (settings.get("reasoning") or model.config.reasoning) not in ("latent", "auto"):
        raise ValueError("choices are scored right after the cue, which needs reasoning='latent'")
    if batch_size < 1 or not all(choices):
        raise ValueError("batch_size must be 1 or more, and every row needs at least one choice")
    start, encoder = time.perf_counter(), Encoder(model.tokenizer, model.config)
    eos = eos_ids(model.generation_config)[0]
    pairs = [
        (prompt, [*answer, eos])
        for row, prompt, texts in zip(rows, encoder.prompt_ids(rows), choices, strict=True)
        for answer in encoder.answer_ids([encoder.prompt_text(row)] * len(texts), texts)
    ]
    donor_prompts = [ids for ids, texts in zip(encoder.prompt_ids(donors), choices, strict=False) for _ in texts]
    scored = iter(zip(score_pairs(model, pairs, batch_size, donor_prompts, **settings), pairs, strict=True))
    seconds, predictions = (time.perf_counter() - start) / len(rows), []
    options = ReasoningOptions.resolve(model.config, settings | {"reasoning": "latent"})
    for texts in choices:
        text, ((logprob, _, latents), (prompt, ids)) = max(
            zip(texts, scored, strict=False), key=lambda choice: choice[1][0][0]
        )
        found = assess(model.config, options, prompt, Evidence(ids, [logprob]))._asdict()
        predictions.append(
            Prediction(text, text, ids, [model.runner.depth] * len(ids), latents, False, seconds, **found)
        )
    return predictions
