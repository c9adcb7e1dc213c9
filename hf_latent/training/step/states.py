"""What the passes give the loss terms to read."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ...model import LatentForCausalLM
from ..fast_paths.options import FastPathOptions


@dataclass
class Update:
    """What the micro-batches of one update share. `counts` span them all, as a mean over the ranks."""

    step: int = 0
    total_steps: int = 1
    micro_batches: int = 1
    early: int | None = None  # the number of latents after which the student also answers
    counts: dict[str, Tensor] = field(default_factory=dict)
    only_branch: str | None = None  # a teacher-forced update runs either "answer" or "teacher"

    @property
    def progress(self) -> float:
        return self.step / self.total_steps


@dataclass
class Branch:
    """One way to the answer. Its last T positions predict `labels` `[B, T]`, which are -100 where nothing is."""

    hidden_states: list[Tensor]  # the first layer's input, then each layer's raw output
    final: Tensor  # after the final norm
    labels: Tensor
    skipped: Tensor | None = None  # [B, T, D], what the head reads when tokens skip layers

    @property
    def layers(self) -> list[Tensor]:
        """Each layer's raw outputs `[B, T, D]`."""
        return [states[:, -self.labels.shape[1] :] for states in self.hidden_states[1:]]


@dataclass
class LatentStates:
    """What every loss term reads. A field is None when the model has no latents, or no term needs its branch.

    Attributes:
        batch: The collated tensors.
        progress: The share of the updates that are done.
        latent_states, latent_mask: `[B, N, D]` and `[B, N]`, the student's states at the latents, after the final norm.
        chain_states, chain_mask: `[B, C, D]` and `[B, C]`, the teacher's at the chain's tokens, likewise.
        chain_ids, chain_steps: `[B, C]`, those tokens, and each one's step from 0; -1 on padding.
        student_states, teacher_states: `[B, layers, D]`, each layer's output where the answer begins. Not detached.
        distill_mask: `[B]`, the rows that have steps, and so a teacher.
        latent_outputs: `[B, N, D]`, the last layer's raw outputs at the latents, as `model.readout` takes them.
        latents: `[B, N, D]`, the latents as they were fed.
        model: The `LatentForCausalLM`.
        count: The running term's own `count` of this micro-batch, as a number or a list, to index without a sync.
    """

    batch: dict[str, Tensor]
    progress: float
    latent_states: Tensor | None = None
    latent_mask: Tensor | None = None
    chain_states: Tensor | None = None
    chain_mask: Tensor | None = None
    chain_ids: Tensor | None = None
    chain_steps: Tensor | None = None
    student_states: Tensor | None = None
    teacher_states: Tensor | None = None
    distill_mask: Tensor | None = None
    latent_outputs: Tensor | None = None
    branches: dict[str, Branch] = field(default_factory=dict)  # "answer", "teacher" and "early"
    graph_anchor: Tensor | float = 0.0  # a zero that the trainer adds to the loss
    latents: Tensor | None = None
    chain_embeds: Tensor | None = None  # [B, C, D], the embeddings of `chain_ids`
    model: LatentForCausalLM = None  # type: ignore[assignment]
    update: Update = field(default_factory=Update)
    fast_paths: FastPathOptions = field(default_factory=FastPathOptions)
    prompt: Any = None  # the decoder after the prompt, for a pass to fork
    shared: dict[str, Any] = field(default_factory=dict)  # work that several terms need
    count: Any = None
    latent_exits: Tensor | None = None  # [B, N - 1], the layer after which each latent exits in training, or -1
    latent_layers: list[list[Tensor]] = field(default_factory=list)  # those latents' raw outputs, by latent and layer
