"""The passes of an unrolled update. The prompt is read once, and each branch continues its own fork of it."""

import random
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor, nn

from ....model import LatentConfig
from ....model.backbone.decoder import IncrementalDecoder
from ....model.backbone.layer_pass import EarlyExit, LayerPass
from ....model.latents.options import ReasoningOptions
from ....model.latents.rollout import LatentRollout
from ....model.tensor_ops import scrambled
from ...step.chains import at_positions, read_chains
from ...step.sequences import IGNORED, anchor_graph, for_rerun, new_pass
from ...step.states import Branch, LatentStates


@dataclass(kw_only=True)
class UnrolledStates(LatentStates):
    prompt: IncrementalDecoder  # after the prompt, for a pass to fork
    answer_anchor: Tensor = field(init=False)  # [B], where the answer begins in its branch
    early_outputs: Tensor | None = None  # the raw outputs that predict the answer after fewer latents
    latent_exits: Tensor | None = None  # [B, N - 1], the layer after which each latent exits in training, or -1
    latent_layers: list[list[Tensor]] = field(default_factory=list)  # those latents' raw outputs, by latent and layer

    @classmethod
    def after_prompt(cls, states: LatentStates, decoder: IncrementalDecoder) -> Self:
        mask, padding = states.batch["prompt_mask"], states.padding["prompt"]
        embeds = states.model.embed(states.batch["prompt_ids"])
        anchor_graph(states, decoder.feed(embeds, mask if padding else None, new_pass(states, mask, padding)))
        return cls(**vars(states), prompt=decoder)


class DrawnLatentExits(EarlyExit):
    """One latent step, in which each row exits after its layer in `layers` `[B]`, or never at -1. All layers run."""

    def __init__(self, maps: nn.ModuleDict, layers: Tensor) -> None:
        super().__init__(maps)
        self.layers = layers[:, None, None]

    def exiting(self, layer: int, states: Tensor) -> Tensor:
        return self.layers == layer


def random_exits(batch: dict[str, Tensor], config: LatentConfig, step: int) -> Tensor:
    """`[B, N - 1]`, the layer after which each latent but the last exits. Half of them get -1, for none."""
    ids, layers = batch["prompt_ids"], config.exit_layers or []
    seeds = (ids * batch["prompt_mask"].cumsum(1)).sum(1, keepdim=True)
    draws = scrambled(seeds, torch.arange(1, config.num_latent_steps, device=ids.device), step) % (2 * len(layers))
    return torch.tensor(layers + [-1] * len(layers)).to(ids.device, non_blocking=True)[draws]


def early_count(latents: int, seed: int, step: int) -> int:
    """After how many of its `latents` the student also answers in update `step`; 0 if there is only one."""
    return random.Random(f"{seed}/{step}").randrange(1, latents) if latents > 1 else 0


def run_teacher(states: UnrolledStates) -> None:
    embeds, valid = states.model.embed(states.batch["teacher_ids"]), states.batch["teacher_mask"]
    held = for_rerun(states)

    def run(exits: EarlyExit | None = None) -> tuple[Tensor, LayerPass]:
        layer_pass = new_pass(held, valid, held.padding["teacher"], exits)
        return held.prompt.fork().feed(embeds.clone(), valid, layer_pass), layer_pass

    final, layer_pass = run()
    labels = states.batch["teacher_labels"]
    states.branches["teacher"] = Branch(layer_pass.hidden_states, final, labels, lambda exits: run(exits)[1].output)
    read_chains(states)


def run_student(states: UnrolledStates, passes: set[str], seed: int) -> None:
    """Add the branch "answer" and the latents' fields. Every row takes every pass, on every rank."""
    model, batch, latents = states.model, states.batch, states.model.config.num_latent_steps
    rollout, early_forks = _rollout(states, latents, "latent"), list[IncrementalDecoder]()
    early = early_count(latents, seed, states.update.step) if "early" in passes else 0
    held = for_rerun(states)
    if "latent_exits" in passes:
        states.latent_exits = random_exits(batch, model.config, states.update.step)

    def latent_pass(index: int) -> LayerPass:
        if index and states.latent_exits is not None and model.latent_exits is not None and model.training:
            return new_pass(states, exits=DrawnLatentExits(model.latent_exits.maps, states.latent_exits[:, index - 1]))
        return new_pass(states)

    def fork_early(count: int) -> None:
        if count == early:
            early_forks.append(rollout.decoder.fork())

    def close(rollout: LatentRollout, exits: EarlyExit | None = None) -> tuple[Tensor, LayerPass]:
        layer_pass = new_pass(held, rollout.closing_mask(batch["answer_mask"]), held.padding["answer"], exits)
        return rollout.close(batch["answer_ids"], batch["answer_mask"], layer_pass), layer_pass

    rollout.think(_opening(states), None, latent_pass, fork_early)
    unclosed = rollout.fork()
    final, last = close(rollout)
    before_answer = final.shape[1] - batch["answer_labels"].shape[1]
    labels = nn.functional.pad(batch["answer_labels"], (before_answer, 0), value=IGNORED)
    states.branches["answer"] = Branch(
        last.hidden_states, final, labels, lambda exits: close(unclosed, exits)[1].output
    )
    for decoder in early_forks:
        valid = rollout.closing_mask(batch["answer_mask"])[:, rollout.num_pending :]
        decoder.feed(
            rollout.embed_closing(batch["answer_ids"]),
            valid,
            early_pass := new_pass(states, valid, states.padding["answer"]),
        )
        states.early_outputs = early_pass.output[:, -batch["answer_labels"].shape[1] :]
    states.latent_layers = [layer_pass.hidden_states[1:] for layer_pass in rollout.passes[1:] if layer_pass is not None]
    states.latents, states.latent_states = rollout.latents, rollout.states
    states.latent_outputs, states.answer_anchor = rollout.layer_outputs()[:, 1:], batch["answer_offset"] + before_answer
    states.latent_mask = final.new_ones(rollout.states.shape[:2], dtype=torch.bool)
    states.student_states = at_positions(last.hidden_states[1:], states.answer_anchor)


def run_after_latents(states: UnrolledStates, latents: int, labels: Tensor) -> Tensor:
    """For a term's own pass: the raw outputs `[B, T, D]` that predict `labels` `[B, T]` right after END."""
    rollout, mask = _rollout(states, latents, "mixed"), (labels[:, 1:] != IGNORED).long()
    rollout.think(_opening(states), new_pass=lambda _: new_pass(states))
    layer_pass = new_pass(states, rollout.closing_mask(mask), int((mask == 0).sum()))
    rollout.close(labels[:, :-1].clamp(min=0), mask, layer_pass)
    return layer_pass.output[:, -labels.shape[1] :]


def _opening(states: LatentStates) -> Tensor:
    """The prompt's last token, and a thinking model's opener."""
    return states.model.embed(states.batch["teacher_ids"][:, : 1 + len(states.model.config.reply_layout().opener)])


def _rollout(states: UnrolledStates, latents: int, reasoning: str) -> LatentRollout:
    config, unset = states.model.config, {"halt_threshold": None, "latent_exit_threshold": None}
    options = ReasoningOptions.resolve(config, {"reasoning": reasoning, "num_latent_steps": latents, **unset})
    return LatentRollout(states.model, states.prompt.fork(), options, config.reply_layout(reasoning, latents))
