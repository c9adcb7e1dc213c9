"""The one backbone pass of a teacher-forced update: over the given latents, or over the written chain."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...model.backbone.decoder import UncachedDecoder
from ...model.latents.modules import embed_slots
from ...model.tensor_ops import pick
from ..step.randomness import PRIME, scrambled
from ..step.states import Branch, LatentStates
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
    layer_pass = replace(states.fast_paths, attend_by_row=False).layer_pass(model, batch[f"{name}_mask"], padding)
    final = UncachedDecoder(model.runner).feed(embeds, layer_pass=layer_pass)
    # FSDP gathers a block's weights for backward only when the block's output gets a gradient.
    states.graph_anchor = 0 * final[:, -1].float().sum() if model.is_sharded else 0.0
    branch = states.branches[name] = Branch(layer_pass.hidden_states, final, batch[f"{name}_labels"])
    return branch


def run_with_latents(states: LatentStates, encoder: StepEncoder, noise: float, padding: int) -> None:
    """Add the branch "answer", and its `ForcedLatents` as `states.shared["forced"]`."""
    model, batch, thinker = states.model, states.batch, states.model.thinker
    assert thinker is not None
    with torch.no_grad():
        chunk_embeds = model.get_input_embeddings()(batch["chunk_ids"])
    codes = encoder(chunk_embeds, batch["chunk_mask"], batch["latent_indices"])
    noisy = codes + noise * gaussian_noise(batch, codes.shape[-1], states.update.step)
    latents = thinker.latents_from_codes(noisy)
    branch = run_sequence(states, "answer", embed_slots(model, batch["answer_ids"], latents), padding)

    at = batch["latent_positions"]
    before = pick(branch.final, at - 1)
    outputs_before, states_at = pick(branch.hidden_states[-1], at - 1), pick(branch.final, at)
    states.shared["forced"] = ForcedLatents(codes, thinker.predict_codes(before), before, outputs_before, states_at)
    states.shared["latents"] = latents


def latents_by_row(mask: Tensor) -> Tensor:
    """`[B, N]`, each latent's index among the batch's M. Where `mask` is False, the last index repeats."""
    return mask.flatten().cumsum(0).view_as(mask) - 1


def add_padded_latents(states: LatentStates) -> None:
    """Fill the `[B, N, D]` fields that users' terms read. They are zero after a row's last latent."""
    mask = states.latent_mask = states.batch["latent_mask"]
    slots = latents_by_row(mask)
    outputs = pick(states.branches["answer"].hidden_states[-1], states.batch["latent_positions"])
    flat = states.shared["latents"], states.shared["forced"].states_at, outputs
    states.latents, states.latent_states, states.latent_outputs = (x[slots] * mask[..., None] for x in flat)


def gaussian_noise(batch: dict[str, Tensor], width: int, step: int) -> Tensor:
    """`[M, width]`, from each latent's row and the update alone: the same in any batch, on any rank, after a resume."""
    coordinates = batch["latent_indices"][:, None] * width + torch.arange(width, device=batch["latent_indices"].device)
    uniform = scrambled(batch["latent_seeds"][:, None], coordinates, step) / PRIME
    return torch.special.ndtri(uniform.clamp(1e-6, 1 - 1e-6))
