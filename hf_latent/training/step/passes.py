"""One batch through the model, into a `LatentStates`.

With N latents that takes N + 1 passes: the prompt, START and the teacher; N - 1 latents; and the last with the
answers. Where branches cannot share a pass, each continues its own fork.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ...model import LatentForCausalLM
from ...model.backbone.decoder import IncrementalDecoder
from ...model.backbone.layer_pass import LayerPass
from ...model.latents.options import ReasoningOptions
from ...model.latents.rollout import LatentRollout
from ..fast_paths.branching import AuxiliaryBranch, BranchingDecoder
from ..fast_paths.options import FastPathOptions
from .collator import IGNORED, generated
from .masked_exits import DrawnLatentExits, GatedTokenExits
from .randomness import random_exits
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
    model: LatentForCausalLM,
    batch: dict[str, Tensor],
    update: Update | None = None,
    fast_paths: FastPathOptions | None = None,
    *,
    student: bool = True,
    teacher: bool = True,
    skip: bool = False,
    latent_exits: bool = False,
    padding: list[int] | None = None,
    compiled_step: Any = None,
) -> LatentStates:
    """With `skip`, each branch also runs with exits. Given the counts of the `padding`, nothing is read back."""
    update, fast_paths, config = update or Update(), fast_paths or FastPathOptions(), model.config
    states = LatentStates(batch, update.progress, model=model, update=update, fast_paths=fast_paths)
    counts = states.shared["padding"] = dict(zip(PADDED, padding or count_padding(batch).tolist(), strict=True))
    if latent_exits:
        states.latent_exits = random_exits(batch, config.exit_layers or [], config.num_latent_steps - 1, update.step)
    head, mask = model.embed(batch["prompt_ids"]), batch["prompt_mask"]
    student, auxiliary = student and model.thinker is not None, None
    if teacher or model.thinker is None:
        auxiliary = AuxiliaryBranch(model.embed(batch["teacher_ids"]), batch["teacher_mask"], head.shape[1])
    layout = config.reply_layout()
    student_length = len(layout.slots()) + batch["answer_labels"].shape[1]
    longest = head.shape[1] + max(batch["teacher_ids"].shape[1], student_length)
    decoder = fast_paths.decoder(model, config.num_latent_steps, longest, compiled_step if student else None)
    if isinstance(decoder, BranchingDecoder):
        decoder.auxiliary = auxiliary
        opening = _opening(states) if student else head[:, :0]
        prompt_mask = nn.functional.pad(mask, (0, opening.shape[1]), value=1)
        valid = nn.functional.pad(prompt_mask, (0, len(layout.before_latents)), value=1) if student else mask
        if auxiliary is None:
            first = fast_paths.layer_pass(model, valid, counts["prompt"])
        else:
            first = fast_paths.layer_pass(
                model, torch.cat([valid, auxiliary.valid], dim=1), counts["prompt"] + counts["teacher"]
            )
        if student:
            _student(states, decoder, torch.cat([head, opening], dim=1), prompt_mask, first, skip)
        else:
            decoder.feed(head, mask, first)
        states.prompt = decoder.rewound(head.shape[1])
    else:
        decoder.feed(
            head, mask if counts["prompt"] else None, first := fast_paths.layer_pass(model, mask, counts["prompt"])
        )
        states.prompt = decoder
        if student:
            _student(states, decoder.fork(), _opening(states), None, fast_paths.layer_pass(model), skip)
        if auxiliary is not None:
            auxiliary.run_alone(decoder.fork(), fast_paths.layer_pass(model, auxiliary.valid, counts["teacher"]))
    # FSDP gathers a block's weights for backward only when the block's output gets a gradient.
    states.graph_anchor = 0 * first.output[:, -1].float().sum() if model.is_sharded else 0.0
    if auxiliary is not None:
        _teacher(states, auxiliary, skip)
    return states


def run_after_latents(states: LatentStates, latents: int, labels: Tensor) -> Tensor:
    """For a term's own pass: the raw outputs `[B, T, D]` that predict `labels` `[B, T]` right after END."""
    model, rollout = states.model, _rollout(states, states.prompt.fork(), latents, "mixed")
    rollout.think(_opening(states), new_pass=lambda _: states.fast_paths.layer_pass(model))
    mask = (labels[:, 1:] != IGNORED).long()
    layer_pass = states.fast_paths.layer_pass(model, rollout.closing_mask(mask))
    rollout.close(labels[:, :-1].clamp(min=0), mask, layer_pass)
    return layer_pass.output[:, -labels.shape[1] :]


def _opening_length(model: LatentForCausalLM) -> int:
    return 1 + len(model.config.reply_layout().opener)


def _opening(states: LatentStates) -> Tensor:
    """The prompt's last token, and a thinking model's opener."""
    return states.model.embed(states.batch["teacher_ids"][:, : _opening_length(states.model)])


def _rollout(states: LatentStates, decoder: IncrementalDecoder, latents: int, reasoning: str) -> LatentRollout:
    config = states.model.config
    arguments = {"num_latent_steps": latents, "halt_threshold": None, "latent_exit_threshold": None}
    options = ReasoningOptions.resolve(config, arguments)
    return LatentRollout(states.model, decoder, options, config.reply_layout(reasoning, latents))


def _skipping(states: LatentStates, valid: Tensor, may_exit: Tensor) -> LayerPass:
    """`may_exit` `[B, T]` covers the last T positions of `valid`."""
    may_exit = nn.functional.pad(may_exit, (valid.shape[1] - may_exit.shape[1], 0))
    return replace(states.fast_paths.layer_pass(states.model, valid), exits=GatedTokenExits(states.model, may_exit))


def _teacher(states: LatentStates, auxiliary: AuxiliaryBranch, skip: bool) -> None:
    model, batch, embeds, valid, hidden = states.model, states.batch, auxiliary.embeds, auxiliary.valid, auxiliary.final
    labels = {name: batch[f"{name}_labels"] for name in ("teacher", "answer")[: 2 if model.thinker is None else 1]}
    skipped = None
    if skip:
        skipping = _skipping(states, valid, torch.stack([generated(ids) for ids in labels.values()]).any(0))
        states.prompt.fork().feed(embeds, valid, skipping)
        skipped = skipping.output
    states.branches |= {name: Branch(auxiliary.hidden_states, hidden, ids, skipped) for name, ids in labels.items()}
    chain = slice(_opening_length(model), _opening_length(model) + batch["chain_steps"].shape[1])
    states.chain_states, states.chain_embeds = hidden[:, chain], embeds[:, chain]
    states.chain_ids, states.chain_steps = batch["teacher_ids"][:, chain], batch["chain_steps"]
    states.chain_mask, states.distill_mask = batch["chain_steps"] >= 0, batch["step_counts"] > 0
    states.teacher_states = at_positions(auxiliary.hidden_states[1:], batch["teacher_anchor"])


def _student(
    states: LatentStates, decoder: IncrementalDecoder, prompt: Tensor, mask: Tensor | None, first: LayerPass, skip: bool
) -> None:
    """`prompt` is what `decoder` has still to read before START, in the pass `first`."""
    model, batch, early = states.model, states.batch, states.update.early
    rollout = _rollout(states, decoder, model.config.num_latent_steps, "latent")
    # Where the early answer leaves the latents: a length of the decoder, or else a fork of it.
    forks: list[int | IncrementalDecoder] = []

    def new_pass(index: int) -> LayerPass:
        layer_pass = states.fast_paths.layer_pass(model) if index else first
        if index and states.latent_exits is not None and model.training:
            layer_pass.exits = DrawnLatentExits(model, states.latent_exits[:, index - 1])
        return layer_pass

    def fork_early(count: int) -> None:
        if count == early:
            forks.append(decoder.length if isinstance(decoder, BranchingDecoder) else decoder.fork())

    rollout.think(prompt, mask, new_pass, fork_early)
    states.latent_layers = [layer_pass.hidden_states[1:] for layer_pass in rollout.passes[1:] if layer_pass is not None]
    answer = _answers(states, rollout, forks[0] if forks else None, skip)
    states.latents, states.latent_states = rollout.latents, rollout.states
    states.latent_outputs = rollout.layer_outputs()[:, 1:]
    states.latent_mask = answer.final.new_ones(states.latent_states.shape[:2], dtype=torch.bool)
    # Stacked first, since the answer is short and each layer's own indexing has a backward pass.
    positions = batch["answer_offset"] + answer.final.shape[1] - answer.labels.shape[1]
    layers = torch.stack([layer.to(positions.device) for layer in answer.hidden_states[1:]], dim=2)
    states.student_states = layers.take_along_dim(positions[:, None, None, None], dim=1)[:, 0]


def _answers(
    states: LatentStates, rollout: LatentRollout, early_fork: int | IncrementalDecoder | None, skip: bool
) -> Branch:
    """Add the branches "answer" and "early", and return the first. Every row goes through both, on every rank."""
    model, batch, padding = states.model, states.batch, states.shared["padding"]["answer"]
    ids, mask, labels = batch["answer_ids"], batch["answer_mask"], batch["answer_labels"]
    valid, second = rollout.closing_mask(mask), rollout.fork() if skip else None
    auxiliary = None
    if early_fork is not None:
        auxiliary = AuxiliaryBranch(rollout.embed_closing(ids), valid[:, rollout.num_pending :], 0)
    if auxiliary is not None and isinstance(early_fork, int) and isinstance(rollout.decoder, BranchingDecoder):
        rollout.decoder.auxiliary, auxiliary.fork_at = auxiliary, early_fork
        layer_pass = states.fast_paths.layer_pass(model, torch.cat([valid, auxiliary.valid], dim=1), 2 * padding)
    else:
        layer_pass = states.fast_paths.layer_pass(model, valid, padding)
    final = rollout.close(ids, mask, layer_pass)
    answer = states.branches["answer"] = Branch(layer_pass.hidden_states, final, labels)
    if second is not None:
        second.close(ids, mask, skipping := _skipping(states, valid, generated(labels)))
        answer.skipped = skipping.output[:, -labels.shape[1] :]
    if auxiliary is None:
        return answer
    if isinstance(early_fork, IncrementalDecoder):
        auxiliary.run_alone(early_fork, states.fast_paths.layer_pass(model, auxiliary.valid, padding))
    states.branches["early"] = Branch(
        auxiliary.hidden_states, auxiliary.final, early_labels(batch, states.update.early or 0)
    )
    return answer
