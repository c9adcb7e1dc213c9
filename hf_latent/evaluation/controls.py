"""Do the latents matter? Answer with none, with fewer, with another question's, and with noise in their place."""

import json
import random
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..model import LatentForCausalLM
from .predicting import Prediction, predict, record_latents

Rows = Sequence[Mapping[str, Any]]


def _donors(rows: Rows, seed: int) -> list[Mapping[str, Any]]:
    """For each row, a random one with another prompt."""
    prompts, rng = [json.dumps(row["prompt"]) for row in rows], random.Random(seed)
    if len(set(prompts)) < 2:
        raise ValueError("the controls need at least two different questions")
    donors = []
    for prompt in prompts:
        while prompts[index := rng.randrange(len(rows))] == prompt:
            pass
        donors.append(rows[index])
    return donors


def _with_donors(model: LatentForCausalLM, rows: Rows, donors: Rows, options: dict[str, Any]) -> list[Prediction]:
    latents = record_latents(model, donors, options)
    return predict(model, rows, len(rows), **options, latent_hook=lambda step, _: latents[step])


def predict_controls(
    model: LatentForCausalLM, rows: Rows, batch_size: int = 16, *, seed: int = 0, **options: Any
) -> dict[str, list[Prediction]]:
    """The predictions under each control, with halting off. Compare them with those of `predict`."""
    steps = options.pop("num_latent_steps", model.config.num_latent_steps)
    if not steps:
        raise ValueError("the controls replace latents, but this model uses none")
    options |= {"reasoning": "latent", "halt_threshold": None, "num_latent_steps": steps}
    rows, generator = list(rows), torch.Generator().manual_seed(seed)
    donors = _donors(rows, seed)

    def noise(step: int, latent: Tensor) -> Tensor:
        drawn = torch.randn(latent.shape, generator=generator).to(latent)
        return latent.mean(-1, keepdim=True) + latent.std(-1, keepdim=True) * drawn

    def run(name: str, **change: Any) -> list[Prediction]:
        return predict(model, rows, batch_size, progress=name, **options | change)

    results = {"no_latents": run("no latents", num_latent_steps=0)}
    if steps > 1:
        results["fewer_latents"] = run("fewer latents", num_latent_steps=steps // 2)
    parts = [slice(start, start + batch_size) for start in range(0, len(rows), batch_size)]
    results["other_latents"] = [one for part in parts for one in _with_donors(model, rows[part], donors[part], options)]
    return results | {"noise": run("noise", latent_hook=noise)}
