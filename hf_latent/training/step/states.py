"""What a method's pass gives the loss terms to read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ...model import LatentForCausalLM
from ...model.backbone.layer_pass import EarlyExit


@dataclass
class Update:
    """What the micro-batches of one update share. `counts` span them all, as a mean over the ranks."""

    step: int
    total_steps: int
    progress: float
    micro_batches: int
    terms: list[str]  # those that run
    branches: tuple[str, ...] = ()  # those of "answer" and "teacher" that run
    counts: dict[str, Tensor] = field(default_factory=dict)


@dataclass
class Branch:
    """One way to the answer. Its T positions predict `labels` `[B, T]`, which are -100 where nothing is."""

    hidden_states: list[Tensor]  # each [B, T, D]: the first layer's input, then each layer's raw output
    final: Tensor  # after the final norm
    labels: Tensor
    rerun: Callable[[EarlyExit], Tensor]  # the last layer's raw outputs, had these positions been able to exit


@dataclass
class LatentStates:
    """What every loss term reads. A field is None when the model has no latents, or the method runs no such branch.

    Attributes:
        batch: The collated tensors.
        progress: The share of the updates that are done.
        model: The `LatentForCausalLM`.
        latent_states, latent_mask: `[B, N, D]` and `[B, N]`, the student's states at the latents, after the final norm.
        chain_states, chain_mask: `[B, C, D]` and `[B, C]`, the teacher's at the chain's tokens, likewise.
        chain_ids, chain_steps: `[B, C]`, those tokens, and each one's step from 0; -1 on padding.
        student_states, teacher_states: `[B, layers, D]`, each layer's output where the answer begins. Not detached.
        distill_mask: `[B]`, the rows that have steps, and so a teacher.
        latent_outputs: `[B, N, D]`, the last layer's raw outputs at the latents, as `model.readout` takes them.
        latents: `[B, N, D]`, the latents as they were fed.
        count: The running term's own `count` of this micro-batch, as a number or a list, to index without a sync.
    """

    batch: dict[str, Tensor]
    progress: float
    model: LatentForCausalLM
    update: Update
    padding: dict[str, int]  # the zeros in each `<name>_mask` of the batch
    leaves_out_padding: bool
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
    latents: Tensor | None = None
    count: Any = None
    branches: dict[str, Branch] = field(default_factory=dict)
    graph_anchor: Tensor | float = 0.0  # a zero that the objective adds to the loss
    shared: dict[str, Tensor] = field(default_factory=dict)  # sums that one term has computed for others
