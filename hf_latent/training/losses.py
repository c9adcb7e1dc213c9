"""The loss terms on answers and latents, each as a sum. `count_targets` gives what each sum is divided by."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..model import LatentForCausalLM
from .collator import IGNORED, generated
from .head import cross_entropy
from .passes import Branch, LatentStates, early_labels


def count_targets(
    batch: dict[str, Tensor], config: Any, branches: list[str], sample_size: int, early: int | None
) -> dict[str, Tensor]:
    """From the batch alone, so that a whole update can be counted before its first pass."""
    counts = {name: (batch[f"{name}_labels"] != IGNORED).sum() for name in ("answer", "teacher")}
    sampled = [generated(batch[f"{name}_labels"]).sum(1).clamp(max=sample_size).sum() for name in branches]
    counts["skip"] = sum(sampled, torch.zeros_like(counts["answer"]))
    counts |= dict.fromkeys(("gate", "decisiveness", "exit"), counts["skip"] * len(config.exit_layers))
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
