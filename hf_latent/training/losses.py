"""The built-in loss terms, each as a sum. `count_targets` gives what each sum is divided by."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..model import LatentForCausalLM
from ..model.gates import rms_norm
from .collator import IGNORED
from .head import chunked_loss, cross_entropy, with_gradients
from .passes import Branch, LatentStates, early_labels

_PRIME = 2_147_483_647


def count_targets(
    batch: dict[str, Tensor], config: Any, branches: list[str], sample_size: int, early: int | None
) -> dict[str, Tensor]:
    """From the batch alone, so that a whole update can be counted before its first pass."""
    counts = {name: (batch[f"{name}_labels"] != IGNORED).sum() for name in ("answer", "teacher")}
    sampled = [_generated(batch[f"{name}_labels"]).sum(1).clamp(max=sample_size).sum() for name in branches]
    exits = sum(sampled, torch.zeros_like(counts["answer"])) * len(config.exit_layers)
    counts |= dict.fromkeys(("gate", "decisiveness", "exit"), exits)
    if config.num_latent_steps:
        counts["distill"] = (batch["step_counts"] > 0).sum()
        counts["step_target"] = (batch["target_weights"][..., 0] > 0).sum()
        counts["halt"] = counts["distill"] * config.num_latent_steps
        counts["early"] = (early_labels(batch, early or 0) != IGNORED).sum()
    return counts


def token_loss(model: LatentForCausalLM, branch: Branch) -> Tensor:
    labelled = branch.labels != IGNORED
    ids = branch.labels[labelled][:, None]
    return cross_entropy(model, branch.layers[-1][labelled], ids, torch.ones_like(ids, dtype=torch.float32))


def distill_loss(states: LatentStates) -> Tensor:
    assert states.student_states is not None and states.teacher_states is not None
    student, teacher = states.student_states[states.distill_mask], states.teacher_states[states.distill_mask]
    teacher = teacher.detach().float()
    distances = F.smooth_l1_loss(student.float(), teacher, reduction="none").mean(-1)
    return (distances / (teacher.std(-1) if len(teacher) else distances.new_ones(())).clamp(min=1e-6)).mean(1).sum()


def step_target_loss(model: LatentForCausalLM, states: LatentStates) -> Tensor:
    assert states.latent_outputs is not None
    ids, shares = states.batch["target_ids"], states.batch["target_weights"]
    targeted = shares[..., 0] > 0
    return cross_entropy(model, states.latent_outputs[targeted], ids[targeted], shares[targeted])


def halt_loss(model: LatentForCausalLM, states: LatentStates) -> Tensor:
    assert model.halt_head is not None and states.latent_states is not None
    logits, steps = model.halt_head(states.latent_states.detach()), states.batch["step_counts"][:, None]
    latents = logits.shape[1]
    ready = torch.arange(1, latents + 1, device=steps.device) >= steps.clamp(max=latents)
    return (F.binary_cross_entropy_with_logits(logits, ready.float(), reduction="none") * (steps > 0)).sum()


def _generated(labels: Tensor) -> Tensor:
    """The positions that are fed a generated token. The first labelled one belongs to the full-depth prefill."""
    labelled = labels != IGNORED
    return labelled & (labelled.cumsum(1) > 1)


def _sample(labels: Tensor, size: int, step: int) -> Tensor:
    """Up to `size` generated positions per row, chosen from the row and the update alone, not from the batch."""
    generated = _generated(labels)
    seeds = (labels * generated).sum(1, keepdim=True) + step * 7919
    mixed = (seeds % _PRIME * 48_271 + generated.cumsum(1) * 506_952_113) % _PRIME
    ranks = (mixed * mixed % _PRIME).masked_fill(~generated, _PRIME).argsort(dim=1, stable=True).argsort(dim=1)
    return generated & (ranks < size)


def exit_losses(
    model: LatentForCausalLM, branches: list[Branch], terms: set[str], sample_size: int, step: int
) -> dict[str, Tensor]:
    """The gate, decisiveness and exit terms, which share a sample of tokens and one pass through the head."""
    layers = model.config.exit_layers
    samples = [_sample(branch.labels, sample_size, step) for branch in branches]
    *exits, final = (
        torch.cat([branch.layers[layer][sample] for branch, sample in zip(branches, samples, strict=True)])
        for layer in (*layers, -1)
    )
    gates = [model.exit_gates[layer] for layer in layers]
    logits = torch.cat([gate.gate_proj(rms_norm(x.detach())) for gate, x in zip(gates, exits, strict=True)], dim=1)
    losses = {
        "decisiveness": gates[0].auxiliary_loss(logits.sigmoid()) * logits.numel() if len(final) else logits.sum()
    }
    agrees = torch.zeros_like(logits)

    def divergence(log_probs: Tensor, part: slice) -> tuple[Tensor, Tensor]:
        target = model.readout(final[part]).log_softmax(-1, dtype=torch.float32)[:, None]
        agrees[part] = (log_probs.argmax(-1) == target.argmax(-1)).float()
        probs = target.exp()
        return (probs * (target - log_probs)).sum(), log_probs.exp_().sub_(probs)

    def mapped(inputs: list[Tensor]) -> Tensor:
        return torch.stack([model.exit_maps[str(layer)](x) for layer, x in zip(layers, inputs, strict=True)], dim=1)

    if terms & {"gate", "exit"}:
        # Detached, and with no gradient for the head, so that the gate term cannot move the backbone.
        detached = mapped([x.detach() for x in exits])
        value, grads = chunked_loss(model, detached, divergence, [])
        agreement = F.binary_cross_entropy_with_logits(logits, agrees, reduction="sum")
        losses["gate"] = with_gradients(value, [detached], grads) + agreement
        if "exit" in terms:
            losses["exit"] = with_gradients(value, [mapped(exits)], grads)
    return {term: loss for term, loss in losses.items() if term in terms}
