"""The training objective: which passes and modules the active terms need, and their weighted total."""

import random
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..model import LatentForCausalLM
from .arguments import EXIT_TERMS, TERMS, LatentTrainingArguments
from .exit_losses import exit_losses
from .losses import count_targets, distill_loss, halt_loss, step_target_loss, token_loss
from .passes import LatentStates, run_passes

ExtraLosses = dict[str, tuple[nn.Module, float]]


@dataclass
class Update:
    """What the micro-batches of one update share. `counts` span them all, as a mean over the ranks."""

    step: int
    progress: float
    micro_batches: int
    early: int | None
    counts: dict[str, Tensor]


class Objective:
    def __init__(self, config: Any, args: LatentTrainingArguments, extra_losses: ExtraLosses) -> None:
        for name, entry in extra_losses.items():
            if name in TERMS or not (isinstance(entry, tuple | list) and isinstance(entry[0], nn.Module)):
                raise ValueError(
                    f"extra_losses[{name!r}] must be (an nn.Module, a weight), under a name not in {TERMS}"
                )
        self.config, self.args = config, args
        self.extras = {name: module for name, (module, weight) in extra_losses.items() if weight}
        self.weights = args.term_weights(config) | {name: extra_losses[name][1] for name in self.extras}
        terms = self.weights.keys()
        if not terms:
            raise ValueError("every loss term that applies to this model has weight 0, so there is nothing to train")
        self.teacher = bool(terms & {"teacher", "distill", "pmps"} or self.extras)
        self.trains_exit_maps = bool(terms & {"gate", "exit", "skip"})
        # Exits that are trained alone learn from the answer.
        self.student = bool(terms - {"teacher", *EXIT_TERMS} or not self.teacher)
        self.branches = [name for name, runs in (("answer", self.student), ("teacher", self.teacher)) if runs]

    def prepare(self, model: LatentForCausalLM) -> None:
        """Freeze the modules that no term trains, and keep the rest in fp32, where small updates are not lost."""
        terms = self.weights.keys()
        model.extra_losses = nn.ModuleDict(self.extras)
        for layer, gate in enumerate(model.exit_gates):
            gate.requires_grad_(layer in self.config.exit_layers and bool(terms & {"gate", "decisiveness", "skip"}))
        model.exit_maps.requires_grad_(self.trains_exit_maps)
        moves_backbone = bool(terms - {"gate", "decisiveness"})
        if model.thinker is not None and model.halt_head is not None and model.pmps is not None:
            model.thinker.requires_grad_(self.student and moves_backbone)
            model.halt_head.requires_grad_("halt" in terms)
            model.pmps.requires_grad_("pmps" in terms)
            if model.pmps.projector is not None:
                # BatchNorm cancels this bias. Its gradient is only rounding, which Adam would turn into drift.
                model.pmps.projector[0].bias.requires_grad_(False)
        unmoved = set() if moves_backbone else set(model.backbone.parameters())
        for weight in model.parameters():
            if weight.requires_grad and weight not in unmoved and weight.dtype in (torch.float16, torch.bfloat16):
                weight.data = weight.data.float()

    def plan_update(self, batches: list[dict[str, Tensor]], step: int = 0, total_steps: int = 1) -> Update:
        early, latents = None, self.config.num_latent_steps
        if "halt" in self.weights and latents > 1:
            early = random.Random(f"{self.args.seed}/{step}").randrange(1, latents)
        each = [
            count_targets(batch, self.config, self.branches, self.args.exit_sample_size, early) for batch in batches
        ]
        counts = {name: torch.stack([counts[name] for counts in each]).sum().float() for name in each[0]}
        return Update(step, step / max(total_steps, 1), len(batches), early, counts)

    def __call__(
        self, model: LatentForCausalLM, batch: dict[str, Tensor], update: Update
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """This micro-batch's share of the update's loss, and of each logged term and statistic."""
        passes = {"student": self.student, "teacher": self.teacher, "skip": "skip" in self.weights}
        states = run_passes(model, batch, update.progress, early=update.early, **passes)
        # A count of 0 comes with a sum of 0.
        terms = {
            name: total / update.counts[name].where(update.counts[name] > 0, 1)
            for name, total in self._sums(model, states, update).items()
        }
        if "early" in terms:
            terms["halt"] = terms["halt"] + terms.pop("early")
        logs: dict[str, Tensor] = {}
        for name, (loss, stats) in self._batch_coupled(model, states).items():
            terms[name] = loss / update.micro_batches
            logs |= {
                f"{name}/{key}": torch.as_tensor(value).to(loss) / update.micro_batches for key, value in stats.items()
            }
        loss = torch.stack([self.weights[name] * value.float() for name, value in terms.items()]).sum()
        logs = {f"loss/{name}": value for name, value in terms.items()} | logs
        return loss + states.graph_anchor, {name: value.detach() for name, value in logs.items()}

    def _sums(self, model: LatentForCausalLM, states: LatentStates, update: Update) -> dict[str, Tensor]:
        terms = self.weights.keys()
        sums = {
            name: token_loss(model, branch)
            for name, branch in states.branches.items()
            if name in terms or name == "early"
        }
        if "distill" in terms:
            sums["distill"] = distill_loss(states)
        if "step_target" in terms:
            sums["step_target"] = step_target_loss(model, states)
        if "halt" in terms:
            sums["halt"] = halt_loss(model, states)
        if exit_terms := terms & set(EXIT_TERMS):
            branches = [states.branches[name] for name in self.branches]
            sums |= exit_losses(model, branches, exit_terms, self.args.exit_sample_size, update.step)
        return sums

    def _batch_coupled(
        self, model: LatentForCausalLM, states: LatentStates
    ) -> dict[str, tuple[Tensor, dict[str, Any]]]:
        """The terms that are a mean over their micro-batch."""
        results = {}
        if "pmps" in self.weights and model.pmps is not None:
            model.pmps.across_ranks = self.args.world_size > 1
            bias = self.args.position_bias(states.progress)
            is_fixed = self.args.pmps_target == "embeddings"
            masks = states.latent_mask, states.chain_mask
            try:
                loss, stats = model.pmps(
                    states.latent_states, states.chain_states, *masks, bias, states.chain_embeds if is_fixed else None
                )
            finally:
                model.pmps.across_ranks = False
            results["pmps"] = loss, stats | {"position_bias": bias}
        for name, module in model.extra_losses.items():
            results[name] = result = module(states)
            if not (isinstance(result, tuple) and len(result) == 2 and getattr(result[0], "ndim", None) == 0):
                raise ValueError(f"extra_losses[{name!r}] must return (a scalar tensor, a dict of statistics)")
        return results
