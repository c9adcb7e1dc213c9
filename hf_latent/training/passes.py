"""One batch through the model: the prompt once, then the student and the teacher, into a `LatentStates`."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..model.backbone_stream import Stream
from ..model.latent_pass import LatentPass, Settings
from .collator import IGNORED, generated
from .fast_pass.layer_pass import LayerPass, SkippingPass
from .fast_pass.shortcuts import Shortcuts


@dataclass
class Update:
    """What the micro-batches of one update share. `counts` span them all, as a mean over the ranks."""

    step: int = 0
    total_steps: int = 1
    micro_batches: int = 1
    early: int | None = None  # the number of latents after which the student also answers
    counts: dict[str, Tensor] = field(default_factory=dict)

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
    model: Any = None
    update: Update = field(default_factory=Update)
    shortcuts: Shortcuts = field(default_factory=Shortcuts)
    prompt: Any = None  # the stream after the prompt, for a pass to fork
    shared: dict[str, Any] = field(default_factory=dict)  # work that several terms need


def early_labels(batch: dict[str, Tensor], latents: int) -> Tensor:
    """The answer's labels on the rows that `latents` steps are enough for."""
    steps = batch["step_counts"][:, None]
    return batch["answer_labels"].masked_fill((steps == 0) | (steps > latents), IGNORED)


def at_positions(layers: list[Tensor], positions: Tensor) -> Tensor:
    """Each of `layers` `[B, T, D]` at each row's own position, as `[B, layers, D]`."""
    rows = torch.arange(len(positions), device=positions.device)
    return torch.stack([layer.to(positions.device)[rows, positions] for layer in layers], dim=1)


def run_passes(
    model: Any,
    batch: dict[str, Tensor],
    update: Update | None = None,
    shortcuts: Shortcuts | None = None,
    *,
    student: bool = True,
    teacher: bool = True,
    skip: bool = False,
) -> LatentStates:
    """With `skip`, each branch also runs with exits."""
    update, shortcuts, config = update or Update(), shortcuts or Shortcuts(), model.config
    states = LatentStates(batch, update.progress, model=model, update=update, shortcuts=shortcuts)
    student = student and model.thinker is not None
    reserved = _opening_length(model) + config.num_latent_steps + len(config.cue_ids or ()) + 1
    states.prompt = shortcuts.stream(model, reserved + batch["answer_labels"].shape[1] if student else 0)
    valid = None if batch["prompt_mask"].all() else batch["prompt_mask"]
    hidden = states.prompt.feed(model.embed(batch["prompt_ids"]), valid, shortcuts.plan(model, valid, is_prompt=True))
    # FSDP gathers a block's weights for backward only when the block's output gets a gradient.
    states.graph_anchor = 0 * hidden[:, -1].float().sum() if model.is_sharded else 0.0
    if student:
        _student(states, skip)
    if teacher or model.thinker is None:
        _teacher(states, skip)
    return states


def run_after_latents(states: LatentStates, latents: int, labels: Tensor) -> Tensor:
    """For a term's own pass: the raw outputs `[B, T, D]` that predict `labels` `[B, T]` right after `end`."""
    model, latent_pass = states.model, _start(states, latents)
    latent_pass.think(_opening(states), plan=lambda: states.shortcuts.plan(model))
    mask = (labels[:, 1:] != IGNORED).long()
    plan = states.shortcuts.plan(model, latent_pass.closing_mask(mask))
    latent_pass.close(model.embed(labels[:, :-1].clamp(min=0)), mask, plan)
    return plan.outputs[-1][:, -labels.shape[1] :]


def _opening_length(model: Any) -> int:
    return 1 + len(model.config.think_open_ids or ())


def _opening(states: LatentStates) -> Tensor:
    """The prompt's last token, and a thinking model's opener."""
    return states.model.embed(states.batch["teacher_ids"][:, : _opening_length(states.model)])


def _start(states: LatentStates, latents: int) -> LatentPass:
    settings = Settings.pop_from({"num_latent_steps": latents, "halt_threshold": None}, states.model.config)
    return LatentPass(states.model, states.prompt.fork(), settings)


def _skipping(states: LatentStates, valid: Tensor, may_exit: Tensor) -> SkippingPass:
    """`may_exit` `[B, T]` covers the last T positions of `valid`."""
    like = states.shortcuts.plan(states.model, valid)
    may_exit = nn.functional.pad(may_exit, (valid.shape[1] - may_exit.shape[1], 0))
    return SkippingPass(states.model, like.checkpoints, like.valid, may_exit)


def _teacher(states: LatentStates, skip: bool) -> None:
    model, batch = states.model, states.batch
    embeds, valid = model.embed(batch["teacher_ids"]), batch["teacher_mask"]
    stream: Stream = states.prompt.fork()
    hidden = stream.feed(embeds, valid, plan := states.shortcuts.plan(model, valid))
    labels = {name: batch[f"{name}_labels"] for name in ("teacher", "answer")[: 2 if model.thinker is None else 1]}
    skipped = None
    if skip:
        skipping = _skipping(states, valid, torch.stack([generated(ids) for ids in labels.values()]).any(0))
        states.prompt.fork().feed(embeds, valid, skipping)
        skipped = skipping.mapped()
    states.branches |= {name: Branch(plan.hidden_states, hidden, ids, skipped) for name, ids in labels.items()}
    chain = slice(_opening_length(model), _opening_length(model) + batch["chain_steps"].shape[1])
    states.chain_states, states.chain_embeds = hidden[:, chain], embeds[:, chain]
    states.chain_ids, states.chain_steps = batch["teacher_ids"][:, chain], batch["chain_steps"]
    states.chain_mask, states.distill_mask = batch["chain_steps"] >= 0, batch["step_counts"] > 0
    states.teacher_states = at_positions(plan.outputs, batch["teacher_anchor"])


def _student(states: LatentStates, skip: bool) -> None:
    model, batch, early = states.model, states.batch, states.update.early
    latent_pass = _start(states, model.config.num_latent_steps)
    plans: list[LayerPass] = []
    halted: list[LatentPass] = []

    def next_plan() -> LayerPass:
        plans.append(states.shortcuts.plan(model))
        return plans[-1]

    def fork_early(count: int) -> None:
        if count == early:
            halted.append(latent_pass.fork())

    latent_pass.think(_opening(states), plan=next_plan, after_latent=fork_early)
    fed = [plan.outputs[-1] for plan in plans[1 : 1 + latent_pass.states.shape[1]]]
    answer = states.branches["answer"] = _answer(states, latent_pass, batch["answer_labels"], skip)
    states.latents, states.latent_states = latent_pass.latents, latent_pass.states
    states.latent_outputs = torch.cat([*fed, answer.hidden_states[-1][:, : latent_pass.pending.shape[1]]], dim=1)
    states.latent_mask = answer.final.new_ones(states.latent_states.shape[:2], dtype=torch.bool)
    states.student_states = at_positions(answer.layers, batch["answer_offset"])
    if early is not None:
        # Every row goes through, so that every rank makes the same passes.
        states.branches["early"] = _answer(states, halted[0], early_labels(batch, early), skip=False)


def _answer(states: LatentStates, latent_pass: LatentPass, labels: Tensor, skip: bool) -> Branch:
    model, ids = states.model, states.batch["answer_ids"]
    cue = ids.new_tensor(model.config.cue_ids or []).expand(len(ids), -1)
    tail = model.embed(torch.cat([cue, ids], dim=1))
    mask = torch.cat([torch.ones_like(cue), states.batch["answer_mask"]], dim=1)
    valid, second = latent_pass.closing_mask(mask), latent_pass.fork() if skip else None
    final = latent_pass.close(tail, mask, plan := states.shortcuts.plan(model, valid))
    branch = Branch(plan.hidden_states, final, labels)
    if second is not None:
        second.close(tail, mask, skipping := _skipping(states, valid, generated(labels)))
        branch.skipped = skipping.mapped()[:, -labels.shape[1] :]
    return branch
