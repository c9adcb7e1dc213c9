"""Fitting the modules that a run adds to the model as it is, before the first update.

A published checkpoint has no step encoder, so one is fitted to give the latents that the model already makes. A random
one would ask for other latents, and the model would forget what it knew before it learnt them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...data.summary import sample_rows
from ...model import LatentForCausalLM
from ...model.backbone.attention import attention_that_runs_here
from ..step.collator import mask_of, pad
from .collator import TeacherForcedCollator
from .objective import STEP_ENCODER, TeacherForcedObjective
from .scaling import fit_exit_scalers, fit_state_scalers

ROWS, BATCH_ROWS = 256, 16
UPDATES, LATENTS_PER_UPDATE, LEARNING_RATE = 400, 128, 3e-3


class TrainedLatents(NamedTuple):
    """A model's latents before a run changes its config."""

    how: str | None
    most: int
    lacks_step_encoder: bool

    @classmethod
    def of(cls, model: LatentForCausalLM) -> "TrainedLatents":
        how = model.config.latent_training
        return cls(
            how, model.config.num_latent_steps, how == "teacher_forced" and STEP_ENCODER not in model.extra_losses
        )


def fit_new_modules(
    model: LatentForCausalLM,
    objective: TeacherForcedObjective,
    collator: TeacherForcedCollator,
    encoded: Any,
    before: TrainedLatents,
) -> None:
    if before.how is None:
        fit_state_scalers(model, encoded)
    elif before.lacks_step_encoder and not objective.args.resume_from_checkpoint:
        fit_step_encoder(model, objective, collator, encoded, before.most)
    fit_exit_scalers(model, encoded)


def fit_step_encoder(
    model: LatentForCausalLM,
    objective: TeacherForcedObjective,
    collator: TeacherForcedCollator,
    encoded: Any,
    count: int,
) -> None:
    """On each row's first `count` latents, which are those that the model has been trained to make."""
    rows = sample_rows(encoded, ROWS)[:ROWS]
    batch, encoder = collator(rows), objective.step_encoder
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
def _own_codes(model: LatentForCausalLM, rows: list[dict[str, Any]], count: int, eos_id: int) -> Tensor:
    """`[rows, count, D]`, the codes of the latents that the model makes by itself."""
    assert model.thinker is not None
    was_training, latents = model.training, []
    options = {"reasoning": "latent", "num_latent_steps": count, "halt_threshold": None, "latent_exit_threshold": None}
    model.eval()
    try:
        with attention_that_runs_here(model.backbone):
            for start in range(0, len(rows), BATCH_ROWS):
                prompts = [row["prompt_ids"] for row in rows[start : start + BATCH_ROWS]]
                ids, mask = (
                    pad(prompts, eos_id, left=True).to(model.device),
                    mask_of(prompts, left=True).to(model.device),
                )
                output = model.generate(
                    ids,
                    attention_mask=mask,
                    max_new_tokens=1,
                    early_exit="off",
                    return_dict_in_generate=True,
                    **options,
                )
                latents.append(output.latents.float())
    finally:
        model.train(was_training)
    return model.thinker.codes_of(torch.cat(latents))
