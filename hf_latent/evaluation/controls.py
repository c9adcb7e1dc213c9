"""The controls: answer again with no latents, with fewer, with another question's, and with noise in their place."""

import json
import random
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..model import LatentConfig, LatentForCausalLM
from ..model.latents.options import LatentHook
from .predicting import Prediction, predict

Rows = Sequence[Mapping[str, Any]]
# Takes rows, and as keywords `progress`, `donors` and the options of `generate`, as `predict` does.
Predict = Callable[..., list[Prediction]]
ALL_CONTROLS = ("no_latents", "fewer_latents", "other_latents", "noise")


def _donors(rows: Rows, counts: Sequence[int], seed: int) -> list[Mapping[str, Any]]:
    """For each row, a random one with another prompt and, where there is one, the same count of latents.

    With another count, an answer could be wrong only because the latents end at the wrong time.
    """
    prompts, rng = [json.dumps(row["prompt"]) for row in rows], random.Random(seed)
    if len(set(prompts)) < 2:
        raise ValueError("the controls need at least two different questions")
    alike = {count: [index for index, other in enumerate(counts) if other == count] for count in set(counts)}
    alike = {count: pool for count, pool in alike.items() if len({prompts[index] for index in pool}) > 1}
    donors = []
    for prompt, count in zip(prompts, counts, strict=True):
        while prompts[index := rng.choice(alike.get(count, range(len(rows))))] == prompt:
            pass
        donors.append(rows[index])
    return donors


def noise_hook(seed: int) -> LatentHook:
    """Replaces each latent by Gaussian noise of its own mean and spread."""
    generator = torch.Generator().manual_seed(seed)

    def noise(step: int, latent: Tensor) -> Tensor:
        drawn = torch.randn(latent.shape, generator=generator).to(latent)
        return latent.mean(-1, keepdim=True) + latent.std(-1, keepdim=True) * drawn

    return noise


def as_trained(config: LatentConfig) -> dict[str, Any]:
    """The options under which a model answers from its latents, and halts only as it was trained to."""
    reasoning = "mixed" if config.reasoning == "mixed" else "latent"
    return {"reasoning": reasoning, "halt_threshold": config.trained_halt_threshold}


def run_controls(
    answer: Predict,
    config: LatentConfig,
    rows: Rows,
    names: Collection[str] = ALL_CONTROLS,
    seed: int = 0,
    **options: Any,
) -> dict[str, list[Prediction]]:
    """The predictions under the controls `names`, from any way to `answer`: an engine, or a trainer's ranks."""
    steps = options.pop("num_latent_steps", config.num_latent_steps)
    if not steps:
        raise ValueError("the controls replace latents, but this model uses none")
    options |= as_trained(config) | {"num_latent_steps": steps}
    counts = [steps] * len(rows)
    if config.trained_halt_threshold is not None:
        counted = answer(rows, progress="counting latents", **options | {"max_new_tokens": 1})
        counts = [prediction.latents for prediction in counted]
    changes: dict[str, dict[str, Any]] = {
        "no_latents": {"num_latent_steps": 0},
        **({"fewer_latents": {"num_latent_steps": steps // 2}} if steps > 1 else {}),
        "other_latents": {"donors": _donors(rows, counts, seed)},
        "noise": {"latent_hook": noise_hook(seed)},
    }
    return {
        name: answer(rows, progress=name.replace("_", " "), **options | change)
        for name, change in changes.items()
        if name in names
    }


def predict_controls(
    model: LatentForCausalLM, rows: Rows, batch_size: int = 16, *, seed: int = 0, **options: Any
) -> dict[str, list[Prediction]]:
    """Answer under each control, halting only as the model was trained to. Compare the results with those of `predict`.

    Args:
        model, rows, batch_size, **options: As for `predict`. The rows need two different questions.
        seed: For the noise, and for whose latents a row gets.

    Returns:
        The predictions under "no_latents", "fewer_latents", "other_latents" and "noise".
    """
    return run_controls(partial(predict, model, batch_size=batch_size), model.config, list(rows), seed=seed, **options)
