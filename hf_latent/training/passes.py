"""One batch through the model: the prompt once, then the student and the teacher, into a `LatentStates`."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..model import LatentForCausalLM
from ..model.thinking import Stream, join, think
from .cache import training_cache
from .collator import IGNORED, generated
from .layer_pass import LayerPass, SkippingPass


@dataclass
class Branch:
    """Each layer's raw outputs `[B, T, D]` at the positions that predict `labels` `[B, T]`, -100 where nothing is."""

    layers: list[Tensor]
    labels: Tensor
    skipped: Tensor | None = None  # [B, T, D], what the head reads when tokens skip layers


@dataclass
class LatentStates:
    """What every loss term reads. A field is None when the model has no latents, or no term needs its branch."""

    batch: dict[str, Tensor]
    progress: float  # the share of the updates that are done
    latent_states: Tensor | None = None  # [B, N, D], after the final norm
    latent_mask: Tensor | None = None  # [B, N]
    chain_states: Tensor | None = None  # [B, C, D], the teacher's, after the final norm
    chain_mask: Tensor | None = None  # [B, C]
    chain_ids: Tensor | None = None  # [B, C]
    chain_steps: Tensor | None = None  # [B, C], each token's step from 0, and -1 on padding
    student_states: Tensor | None = None  # [B, layers, D], where the answer's first real token is predicted
    teacher_states: Tensor | None = None  # [B, layers, D], likewise; not detached
    distill_mask: Tensor | None = None  # [B], the rows that have steps, and so a teacher
    latent_outputs: Tensor | None = None  # [B, N, D], the last layer's raw outputs, for `readout`
    branches: dict[str, Branch] = field(default_factory=dict)  # "answer", "teacher" and "early"
    chain_embeds: Tensor | None = None  # [B, C, D], the embeddings of `chain_ids`
    graph_anchor: Tensor | float = 0.0  # a zero that the trainer adds to the loss


def early_labels(batch: dict[str, Tensor], latents: int) -> Tensor:
    """The answer's labels on the rows that `latents` steps are enough for."""
    steps = batch["step_counts"][:, None]
    return batch["answer_labels"].masked_fill((steps == 0) | (steps > latents), IGNORED)


def run_passes(
    model: LatentForCausalLM,
    batch: dict[str, Tensor],
    progress: float = 0.0,
    *,
    student: bool = True,
    teacher: bool = True,
    early: int | None = None,
    skip: bool = False,
) -> LatentStates:
    """With `early`, the student also answers after that many latents. With `skip`, each branch also runs with exits."""
    states, config = LatentStates(batch, progress), model.config
    student = student and model.thinker is not None
    room = _opening_length(model) + config.num_latent_steps + len(config.cue_ids or ()) + 1
    room = room + batch["answer_labels"].shape[1] if student else 0
    stream, mask = Stream(model.backbone, training_cache(config, room)), batch["prompt_mask"]
    valid = None if mask.all() else mask
    # Nothing reads the prompt's last layer but through the cache. FSDP needs each block to run to its end, though.
    plan = _plan(model, valid, cache_only=None if model.is_sharded else len(model.exit_gates) - 1)
    hidden = stream.feed(model.embed(batch["prompt_ids"]), valid, plan)
    # It also gathers a block's weights for backward only when the block's output gets a gradient.
    states.graph_anchor = 0 * hidden[:, -1].float().sum() if model.is_sharded else 0.0
    if student:
        _student(model, stream.fork(), states, early, skip)
    if teacher or model.thinker is None:
        _teacher(model, stream, states, skip)
    return states


def _checkpoints(model: LatentForCausalLM) -> bool:
    return model.checkpoints_layers and model.training and torch.is_grad_enabled()


def _plan(model: LatentForCausalLM, valid: Tensor | None = None, cache_only: int | None = None) -> LayerPass:
    return LayerPass(_checkpoints(model), valid, cache_only)


def _skipped(model: LatentForCausalLM, stream: Stream, embeds: Tensor, valid: Tensor, may_exit: Tensor) -> Tensor:
    """Feed `embeds` with skipping. `may_exit` `[B, T]` and the result `[B, T, D]` cover its last T positions."""
    width = may_exit.shape[1]
    plan = SkippingPass(model, _checkpoints(model), valid, nn.functional.pad(may_exit, (embeds.shape[1] - width, 0)))
    stream.feed(embeds, valid, plan)
    return plan.mapped()[:, -width:]


def _opening_length(model: LatentForCausalLM) -> int:
    return 1 + len(model.config.think_open_ids or ())


def _at(layers: list[Tensor], positions: Tensor) -> Tensor:
    rows = torch.arange(len(positions), device=positions.device)
    return torch.stack([layer.to(positions.device)[rows, positions] for layer in layers], dim=1)


def _teacher(model: LatentForCausalLM, stream: Stream, states: LatentStates, skip: bool) -> None:
    batch, before = states.batch, stream.fork()
    embeds, valid = model.embed(batch["teacher_ids"]), batch["teacher_mask"]
    plan = _plan(model, valid)
    hidden = stream.feed(embeds, valid, plan)
    labels = {name: batch[f"{name}_labels"] for name in ("teacher", "answer")[: 2 if model.thinker is None else 1]}
    may_exit = torch.stack([generated(ids) for ids in labels.values()]).any(0)
    skipped = _skipped(model, before, embeds, valid, may_exit) if skip else None
    states.branches |= {name: Branch(plan.outputs, ids, skipped) for name, ids in labels.items()}
    chain = slice(_opening_length(model), _opening_length(model) + batch["chain_steps"].shape[1])
    states.chain_states, states.chain_ids = hidden[:, chain], batch["teacher_ids"][:, chain]
    states.chain_embeds = embeds[:, chain]
    states.chain_steps, states.chain_mask = batch["chain_steps"], batch["chain_steps"] >= 0
    states.teacher_states, states.distill_mask = _at(plan.outputs, batch["teacher_anchor"]), batch["step_counts"] > 0


def _student(model: LatentForCausalLM, stream: Stream, states: LatentStates, early: int | None, skip: bool) -> None:
    assert model.thinker is not None
    batch, config = states.batch, model.config
    plans: list[LayerPass] = []
    forks: list[Stream] = []

    def next_plan() -> LayerPass:
        plans.append(_plan(model))
        return plans[-1]

    def fork_early(count: int, state: Tensor) -> bool:
        if count == early:
            forks.append(stream.fork())
        return False

    opening = model.embed(batch["teacher_ids"][:, : _opening_length(model)])
    thought = think(
        model.thinker,
        stream,
        opening,
        config.num_latent_steps,
        config.latent_iterations,
        should_stop=fork_early,
        plan=next_plan,
    )
    cue, answer = model.embed(batch["teacher_ids"].new_tensor([config.cue_ids or []])), model.embed(batch["answer_ids"])
    tail = join(opening, model.thinker.end, cue, answer)

    def answer_after(stream: Stream, pending: Tensor, labels: Tensor, skip: bool) -> tuple[Tensor, Tensor, Branch]:
        embeds = torch.cat([pending, tail], dim=1)
        valid = nn.functional.pad(batch["answer_mask"], (embeds.shape[1] - answer.shape[1], 0), value=1)
        plan, latents, before = _plan(model, valid), slice(pending.shape[1]), stream.fork()
        hidden = stream.feed(embeds, valid, plan)
        skipped = _skipped(model, before, embeds, valid, generated(labels)) if skip else None
        branch = Branch([layer[:, -labels.shape[1] :] for layer in plan.outputs], labels, skipped)
        return hidden[:, latents], plan.outputs[-1][:, latents], branch

    hidden, outputs, states.branches["answer"] = answer_after(stream, thought.pending, batch["answer_labels"], skip)
    fed = [plan.outputs[-1] for plan in plans[1 : 1 + thought.states.shape[1]]]
    states.latent_states = torch.cat([thought.states, hidden], dim=1)
    states.latent_outputs = torch.cat([*fed, outputs], dim=1)
    states.latent_mask = hidden.new_ones(states.latent_states.shape[:2], dtype=torch.bool)
    states.student_states = _at(states.branches["answer"].layers, batch["answer_offset"])
    if early is not None:
        # Every row goes through, so that every rank makes the same passes.
        states.branches["early"] = answer_after(forks[0], opening[:, :0], early_labels(batch, early), False)[2]
