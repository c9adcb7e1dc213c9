"""One batch through the model, into a `LatentStates`.

With N latents that takes N + 1 passes: the prompt, `start` and the teacher; N - 1 latents; and the last with the
answers. Where branches cannot share a pass, each continues its own fork.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..model.backbone_stream import Stream, join
from ..model.latent_pass import LatentPass, Settings
from .collator import IGNORED, generated
from .fast_pass.branching import BranchingStream, Side
from .fast_pass.layer_pass import ExitingLatentPass, LayerPass, SkippingPass
from .fast_pass.shortcuts import Shortcuts
from .random_exits import random_exits
from .states import Branch, LatentStates, Update

PADDED = ("prompt", "teacher", "answer")


def count_padding(batch: dict[str, Tensor]) -> Tensor:
    """The padding in each of `PADDED`."""
    return torch.stack([(batch.get(f"{name}_mask", batch["prompt_mask"][:0]) == 0).sum() for name in PADDED])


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
    latent_exits: bool = False,
    padding: list[int] | None = None,
    compiled_step: Any = None,
) -> LatentStates:
    """With `skip`, each branch also runs with exits. Given the counts of the `padding`, nothing is read back."""
    update, shortcuts, config = update or Update(), shortcuts or Shortcuts(), model.config
    states = LatentStates(batch, update.progress, model=model, update=update, shortcuts=shortcuts)
    counts = states.shared["padding"] = dict(zip(PADDED, padding or count_padding(batch).tolist(), strict=True))
    if latent_exits:
        states.latent_exits = random_exits(batch, config.exit_layers, config.num_latent_steps - 1, update.step)
    head, mask = model.embed(batch["prompt_ids"]), batch["prompt_mask"]
    student, side = student and model.thinker is not None, None
    if teacher or model.thinker is None:
        side = Side(model.embed(batch["teacher_ids"]), batch["teacher_mask"], head.shape[1])
    thought = _opening_length(model) + config.num_latent_steps + len(config.cue_ids or ()) + 1
    longest = head.shape[1] + max(batch["teacher_ids"].shape[1], thought + batch["answer_labels"].shape[1])
    stream = shortcuts.stream(model, config.num_latent_steps, longest, compiled_step if student else None)
    if isinstance(stream, BranchingStream):
        stream.side = side
        opening = _opening(states) if student else head[:, :0]
        valid = [nn.functional.pad(mask, (0, opening.shape[1] + student), value=1), *([side.valid] if side else [])]
        first = shortcuts.plan(model, torch.cat(valid, dim=1), counts["prompt"] + counts["teacher"] * bool(side))
        if student:
            _student(states, stream, torch.cat([head, opening], dim=1), valid[0][:, :-1], first, skip)
        else:
            stream.feed(head, mask, first)
        states.prompt = stream.rewound(head.shape[1])
    else:
        stream.feed(head, mask if counts["prompt"] else None, first := shortcuts.plan(model, mask, counts["prompt"]))
        states.prompt = stream
        if student:
            _student(states, stream.fork(), _opening(states), None, shortcuts.plan(model), skip)
        if side is not None:
            side.run_alone(stream.fork(), shortcuts.plan(model, side.valid, counts["teacher"]))
    # FSDP gathers a block's weights for backward only when the block's output gets a gradient.
    states.graph_anchor = 0 * first.outputs[-1][:, -1].float().sum() if model.is_sharded else 0.0
    if side is not None:
        _teacher(states, side, skip)
    return states


def run_after_latents(states: LatentStates, latents: int, labels: Tensor) -> Tensor:
    """For a term's own pass: the raw outputs `[B, T, D]` that predict `labels` `[B, T]` right after `end`."""
    model, latent_pass = states.model, _start(states, states.prompt.fork(), latents)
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


def _start(states: LatentStates, stream: Stream, latents: int) -> LatentPass:
    settings = {"num_latent_steps": latents, "halt_threshold": None, "latent_exit_threshold": None}
    return LatentPass(states.model, stream, Settings.pop_from(settings, states.model.config))


def _skipping(states: LatentStates, valid: Tensor, may_exit: Tensor) -> SkippingPass:
    """`may_exit` `[B, T]` covers the last T positions of `valid`."""
    like = states.shortcuts.plan(states.model, valid)
    may_exit = nn.functional.pad(may_exit, (valid.shape[1] - may_exit.shape[1], 0))
    return SkippingPass(states.model, like.checkpoints, like.padding, may_exit)


def _teacher(states: LatentStates, side: Side, skip: bool) -> None:
    model, batch, embeds, valid, hidden = states.model, states.batch, side.embeds, side.valid, side.final
    labels = {name: batch[f"{name}_labels"] for name in ("teacher", "answer")[: 2 if model.thinker is None else 1]}
    skipped = None
    if skip:
        skipping = _skipping(states, valid, torch.stack([generated(ids) for ids in labels.values()]).any(0))
        states.prompt.fork().feed(embeds, valid, skipping)
        skipped = skipping.mapped()
    states.branches |= {name: Branch(side.hidden_states, hidden, ids, skipped) for name, ids in labels.items()}
    chain = slice(_opening_length(model), _opening_length(model) + batch["chain_steps"].shape[1])
    states.chain_states, states.chain_embeds = hidden[:, chain], embeds[:, chain]
    states.chain_ids, states.chain_steps = batch["teacher_ids"][:, chain], batch["chain_steps"]
    states.chain_mask, states.distill_mask = batch["chain_steps"] >= 0, batch["step_counts"] > 0
    states.teacher_states = at_positions(side.hidden_states[1:], batch["teacher_anchor"])


def _student(
    states: LatentStates, stream: Stream, prompt: Tensor, mask: Tensor | None, first: LayerPass, skip: bool
) -> None:
    """`prompt` is what `stream` has still to read before `start`, under the plan `first`."""
    model, batch, early = states.model, states.batch, states.update.early
    latent_pass = _start(states, stream, model.config.num_latent_steps)
    plans: list[LayerPass] = []
    # Where the early answer leaves the latents: a length of the stream, or else a fork of it.
    forks: list[Any] = []

    def next_plan() -> LayerPass:
        plan = states.shortcuts.plan(model) if plans else first
        if plans and states.latent_exits is not None and model.training:
            plan = ExitingLatentPass(model, plan.checkpoints, states.latent_exits[:, len(plans) - 1])
        plans.append(plan)
        return plan

    def fork_early(count: int) -> None:
        if count == early:
            forks.append(stream.length if isinstance(stream, BranchingStream) else stream.fork())

    latent_pass.think(prompt, mask, next_plan, fork_early)
    states.latent_layers = [plan.outputs for plan in plans[1 : 1 + latent_pass.states.shape[1]]]
    fed = [outputs[-1] for outputs in states.latent_layers]
    answer = _answers(states, latent_pass, forks[0] if forks else None, skip)
    states.latents, states.latent_states = latent_pass.latents, latent_pass.states
    states.latent_outputs = torch.cat([*fed, answer.hidden_states[-1][:, : latent_pass.pending.shape[1]]], dim=1)
    states.latent_mask = answer.final.new_ones(states.latent_states.shape[:2], dtype=torch.bool)
    # Stacked first, since the answer is short and each layer's own indexing has a backward pass.
    places = batch["answer_offset"] + answer.final.shape[1] - answer.labels.shape[1]
    layers = torch.stack([layer.to(places.device) for layer in answer.hidden_states[1:]], dim=2)
    states.student_states = layers.take_along_dim(places[:, None, None, None], dim=1)[:, 0]


def _answers(states: LatentStates, latent_pass: LatentPass, early_fork: int | Stream | None, skip: bool) -> Branch:
    """Add the branches "answer" and "early", and return the first. Every row goes through both, on every rank."""
    model, batch, padding = states.model, states.batch, states.shared["padding"]["answer"]
    ids, labels = batch["answer_ids"], batch["answer_labels"]
    cue = (
        torch.tensor(model.config.cue_ids or [], dtype=ids.dtype).to(ids.device, non_blocking=True).expand(len(ids), -1)
    )
    tail, mask = (
        model.embed(torch.cat([cue, ids], dim=1)),
        torch.cat([torch.ones_like(cue), batch["answer_mask"]], dim=1),
    )
    valid, second = latent_pass.closing_mask(mask), latent_pass.fork() if skip else None
    side = Side(join(tail, model.thinker.end, tail), nn.functional.pad(mask, (1, 0), value=1), 0)
    plan = states.shortcuts.plan(model, valid, padding)
    if isinstance(early_fork, int):
        vars(latent_pass.stream)["side"], side.fork_at = side, early_fork
        plan = states.shortcuts.plan(model, torch.cat([valid, side.valid], dim=1), 2 * padding)
    final = latent_pass.close(tail, mask, plan)
    answer = states.branches["answer"] = Branch(plan.hidden_states, final, labels)
    if second is not None:
        second.close(tail, mask, skipping := _skipping(states, valid, generated(labels)))
        answer.skipped = skipping.mapped()[:, -labels.shape[1] :]
    if isinstance(early_fork, Stream):
        side.run_alone(early_fork, states.shortcuts.plan(model, side.valid, padding))
    if early_fork is not None:
        states.branches["early"] = Branch(side.hidden_states, side.final, early_labels(batch, states.update.early or 0))
    return answer
