"""Fitting a new step encoder to a model whose latents are trained already, before the first update.

A published checkpoint has no step encoder, so one is fitted to give the latents that the model already makes. A random
one would ask for other latents, and the model would forget what it knew before it learnt them.
"""

from typing import Any

import torch
from torch import Tensor

from ....data.summary import sample_evenly
from ....model import LatentForCausalLM
from ...step.scaling import measuring
from ...step.sequences import Collator, Rows, mask_of, pad
from .passes import StepEncoder

ROWS, BATCH_ROWS = 256, 16
UPDATES, LATENTS_PER_UPDATE, LEARNING_RATE = 400, 128, 3e-3


def fit_step_encoder(
    model: LatentForCausalLM, encoder: StepEncoder, encoded: Any, collator: Collator, count: int
) -> None:
    """On each row's first `count` latents, which are those that the model has been trained to make."""
    rows = sample_evenly(encoded, ROWS)
    batch = collator(rows)
    is_known = batch["latent_indices"] < count
    ids, mask, indices = (
        batch[name][is_known].to(model.device) for name in ("chunk_ids", "chunk_mask", "latent_indices")
    )
    known = batch["latent_mask"][:, :count]
    targets = _own_codes(model, rows, known.shape[1], collator.eos_id)[known.to(model.device)]
    # A buffer in training, since nothing should then move a code's share that says which latent it is.
    weights = [*encoder.parameters(), encoder.index_codes.requires_grad_()]
    optimizer, order = torch.optim.Adam(weights, LEARNING_RATE), torch.Generator().manual_seed(0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, UPDATES)
    with torch.enable_grad():
        for _ in range(UPDATES):
            chosen = torch.randperm(len(ids), generator=order)[:LATENTS_PER_UPDATE].to(model.device)
            embeds = model.get_input_embeddings()(ids[chosen]).detach()
            (encoder(embeds, mask[chosen], indices[chosen]) - targets[chosen]).square().mean().backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    encoder.index_codes.requires_grad_(False)


@torch.no_grad()
def _own_codes(model: LatentForCausalLM, rows: Rows, count: int, eos_id: int) -> Tensor:
    """`[rows, count, D]`, the codes of the latents that the model makes by itself."""
    assert model.thinker is not None
    options = {"reasoning": "latent", "num_latent_steps": count, "halt_threshold": None, "latent_exit_threshold": None}
    options |= {"max_new_tokens": 1, "early_exit": "off", "return_dict_in_generate": True}
    latents = []
    with measuring(model):
        for start in range(0, len(rows), BATCH_ROWS):
            prompts = [row["prompt_ids"] for row in rows[start : start + BATCH_ROWS]]
            ids, mask = pad(prompts, eos_id, "left").to(model.device), mask_of(prompts, "left").to(model.device)
            latents.append(model.generate(ids, attention_mask=mask, **options).latents.float())
    return model.thinker.codes_of(torch.cat(latents))
