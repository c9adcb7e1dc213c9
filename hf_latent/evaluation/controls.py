"""The controls: answer again with no latents, with fewer, with another question's, and with noise in their place."""

import json
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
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
    answer, counts = partial(answer, **options | as_trained(config) | {"num_latent_steps": steps}), [steps] * len(rows)
    if config.trained_halt_threshold is not None or config.is_readable:
        counted = answer(rows, progress="counting latents", max_new_tokens=1)
        counts = [prediction.latents for prediction in counted]
    if config.is_readable:
        # Thoughts that have been tampered with may never come to the cue.
        answer = partial(answer, num_latent_steps=max(counts))
    controls: dict[str, Predict] = {
        "no_latents": partial(answer, num_latent_steps=0),
        **({"fewer_latents": partial(_with_half, answer, counts)} if steps > 1 else {}),
        "other_latents": partial(answer, donors=_donors(rows, counts, seed)),
        "noise": partial(answer, latent_hook=noise_hook(seed)),
    }
    return {name: control(rows, progress=name.replace("_", " ")) for name, control in controls.items() if name in names}


def _with_half(answer: Predict, counts: Sequence[int], rows: Rows, progress: str) -> list[Prediction]:
    """Each row with half of its own count of latents, rounded down."""
    halves, found = [count // 2 for count in counts], dict[int, Iterator[Prediction]]()
    for half in sorted(set(halves)):
        alike = [row for row, own in zip(rows, halves, strict=True) if own == half]
        found[half] = iter(answer(alike, progress=progress, num_latent_steps=half))
    return [next(found[half]) for half in halves]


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
