"""Do the latents matter? Answer with none, with fewer, with another question's, and with noise in their place."""

import json
import random
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..model import LatentForCausalLM
from ..model.latents.options import LatentHook
from .predicting import Prediction, predict, record_latents

Rows = Sequence[Mapping[str, Any]]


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


def _with_donors(model: LatentForCausalLM, rows: Rows, donors: Rows, options: dict[str, Any]) -> list[Prediction]:
    latents = record_latents(model, donors, options)
    return predict(model, rows, len(rows), **options, latent_hook=lambda step, _: latents[step])


def noise_hook(seed: int) -> LatentHook:
    """Replaces each latent by Gaussian noise of its own mean and spread."""
    generator = torch.Generator().manual_seed(seed)

    def noise(step: int, latent: Tensor) -> Tensor:
        drawn = torch.randn(latent.shape, generator=generator).to(latent)
        return latent.mean(-1, keepdim=True) + latent.std(-1, keepdim=True) * drawn

    return noise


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
    steps = options.pop("num_latent_steps", model.config.num_latent_steps)
    if not steps:
        raise ValueError("the controls replace latents, but this model uses none")
    reasoning = "mixed" if model.config.reasoning == "mixed" else "latent"
    halt_threshold, rows = model.config.trained_halt_threshold, list(rows)
    options |= {"reasoning": reasoning, "halt_threshold": halt_threshold, "num_latent_steps": steps}

    def run(name: str, **change: Any) -> list[Prediction]:
        return predict(model, rows, batch_size, progress=name, **options | change)

    counts = [steps] * len(rows)
    if halt_threshold is not None:
        counts = [prediction.latents for prediction in run("counting latents", max_new_tokens=1)]
    donors = _donors(rows, counts, seed)
    results = {"no_latents": run("no latents", num_latent_steps=0)}
    if steps > 1:
        results["fewer_latents"] = run("fewer latents", num_latent_steps=steps // 2)
    parts = [slice(start, start + batch_size) for start in range(0, len(rows), batch_size)]
    results["other_latents"] = [
        prediction for part in parts for prediction in _with_donors(model, rows[part], donors[part], options)
    ]
    return results | {"noise": run("noise", latent_hook=noise_hook(seed))}


def latents_verdict(modes: Mapping[str, Any]) -> str:
    """Whether the latents matter, from the summaries of "latent" and of the controls that take them all away."""
    controls = [modes[name] for name in ("no_latents", "other_latents", "noise") if name in modes]
    best = max(controls, key=lambda control: control["accuracy"])
    own = modes.get("latent") or modes["mixed"]
    if own["interval"][0] <= best["interval"][1]:
        return "no evidence that the latents matter: a control's interval reaches that of the latents."
    drop = 100 * (own["accuracy"] - best["accuracy"])
    return f"the latents matter: removing or replacing them costs at least {drop:.1f} points."
