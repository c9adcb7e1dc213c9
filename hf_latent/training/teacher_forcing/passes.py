"""The one backbone pass of a teacher-forced update: over the given latents, or over the written chain."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from ...model import LatentForCausalLM
from ...model.backbone_stream import UncachedStream
from ..fast_pass.head import pick
from ..random_exits import PRIME, scrambled
from ..states import Branch, LatentStates
from .step_encoder import StepEncoder


@dataclass
class ForcedLatents:
    """What the terms read about the M latents of a batch. Each is `[M, D]`."""

    codes: Tensor  # the step encoder's, layer-normed
    predicted_codes: Tensor  # the projection's, from `states_before`, layer-normed
    states_before: Tensor  # after the final norm, at the position before each latent
    outputs_before: Tensor  # the last layer's raw outputs there
    states_at: Tensor  # after the final norm, at each latent


def run_sequence(states: LatentStates, name: str, embeds: Tensor, padding: int) -> Branch:
    """Run `embeds` `[B, T, D]`, with `padding` unused positions on the right, and add them as the branch `name`."""
    model, batch = states.model, states.batch
    plan = replace(states.shortcuts, attend_by_row=False).plan(model, batch[f"{name}_mask"], padding)
    final = UncachedStream(model.backbone).feed(embeds, plan=plan)
    # FSDP gathers a block's weights for backward only when the block's output gets a gradient.
    states.graph_anchor = 0 * final[:, -1].float().sum() if model.is_sharded else 0.0
    branch = states.branches[name] = Branch(plan.hidden_states, final, batch[f"{name}_labels"])
    return branch


def run_with_latents(states: LatentStates, encoder: StepEncoder, noise: float, padding: int) -> None:
    """Add the branch "answer", and its `ForcedLatents` as `states.shared["forced"]`."""
    model: LatentForCausalLM = states.model
    batch, thinker = states.batch, model.thinker
    assert thinker is not None
    with torch.no_grad():
        chunk_embeds = model.get_input_embeddings()(batch["chunk_ids"])
    codes = encoder(chunk_embeds, batch["chunk_mask"], batch["latent_indices"])
    noisy = codes + noise * gaussian_noise(batch, codes.shape[-1], states.update.step)
    latents = thinker.latents_from_codes(noisy)

    embeds, rows = model.embed(batch["answer_ids"]), len(batch["answer_ids"])
    vectors = torch.cat([thinker.start.expand(rows, -1), latents, thinker.end.expand(rows, -1)]).to(embeds)
    # Where tokens have per-layer embeddings, those of a latent are zero.
    vectors = F.pad(vectors, (0, embeds.shape[-1] - vectors.shape[-1]))
    at = batch["latent_positions"]
    positions = torch.cat([batch["start_positions"], at, batch["end_positions"]])
    embeds = embeds.flatten(0, 1).index_copy(0, positions, vectors).view_as(embeds)
    branch = run_sequence(states, "answer", embeds, padding)

    before = pick(branch.final, at - 1)
    outputs_before, states_at = pick(branch.hidden_states[-1], at - 1), pick(branch.final, at)
    states.shared["forced"] = ForcedLatents(codes, thinker.predict_codes(before), before, outputs_before, states_at)
    states.shared["latents"] = latents


def add_padded_latents(states: LatentStates) -> None:
    """Fill the `[B, N, D]` fields that users' terms read. They are zero after a row's last latent."""
    mask = states.latent_mask = states.batch["latent_mask"]
    slots = mask.flatten().cumsum(0).view_as(mask) - 1
    outputs = pick(states.branches["answer"].hidden_states[-1], states.batch["latent_positions"])
    flat = states.shared["latents"], states.shared["forced"].states_at, outputs
    states.latents, states.latent_states, states.latent_outputs = (x[slots] * mask[..., None] for x in flat)


def gaussian_noise(batch: dict[str, Tensor], width: int, step: int) -> Tensor:
    """`[M, width]`, from each latent's row and the update alone: the same in any batch, on any rank, after a resume."""
    coordinates = batch["latent_indices"][:, None] * width + torch.arange(width, device=batch["latent_indices"].device)
    uniform = scrambled(batch["latent_seeds"][:, None], coordinates, step) / PRIME
    return torch.special.ndtri(uniform.clamp(1e-6, 1 - 1e-6))
