"""The training objective: the active terms, the passes and modules that they need, and their weighted total."""

import random
from typing import Any

import torch
from torch import Tensor, nn

from ..model import LatentForCausalLM
from ..model.backbone import supports_exits
from .arguments import LatentTrainingArguments
from .fast_pass.shortcuts import Shortcuts
from .passes import Update, run_passes
from .terms import TERMS, LossTerm
from .terms.base import ModuleTerm

ExtraLosses = dict[str, tuple[nn.Module, float]]


class Objective:
    def __init__(self, config: Any, args: LatentTrainingArguments, extra_losses: ExtraLosses) -> None:
        self.config, self.args, self.weights = config, args, args.term_weights(config)
        self.terms: dict[str, LossTerm] = {name: TERMS[name]() for name in self.weights}
        self.extras: dict[str, nn.Module] = {}
        for name, entry in extra_losses.items():
            if name in self.terms or not (isinstance(entry, tuple | list) and isinstance(entry[0], nn.Module)):
                raise ValueError(
                    f"extra_losses[{name!r}] must be (an nn.Module, a weight), under a name that no active term has"
                )
            module, weight = entry
            if weight:
                self.extras[name], self.weights[name] = module, weight
                self.terms[name] = module if isinstance(module, LossTerm) else ModuleTerm(module)
        if not self.terms:
            raise ValueError("every loss term that applies to this model has weight 0, so there is nothing to train")
        for term in self.terms.values():
            term.args = args
        self.passes = {name for term in self.terms.values() for name in term.passes}
        self.trained = {name for term in self.terms.values() for name in term.trains}
        self.taught = {term.teaches for term in self.terms.values()}
        if "skip" in self.passes and not supports_exits(config):
            raise ValueError(f"{config.text_config.model_type} cannot skip layers; set skip_weight to 0")
        self.teacher = "teacher" in self.passes
        # Exits that are trained alone learn from the answer.
        self.student = "student" in self.passes or (not self.teacher and "exits" in self.passes)
        self.thinks = config.num_latent_steps > 0 and (self.student or "prompt" in self.passes)
        self.shortcuts = Shortcuts()

    def prepare(self, model: LatentForCausalLM) -> None:
        """Freeze the modules that no term trains, and keep the rest in fp32, where small updates are not lost."""
        branches = [name for name, runs in (("answer", self.student), ("teacher", self.teacher)) if runs]
        for term in self.terms.values():
            term.branches = branches
            term.prepare(model)
        with_weights = {name: term for name, term in self.terms.items() if term.state_dict()}
        model.extra_losses = nn.ModuleDict(with_weights | self.extras)
        for layer, gate in enumerate(model.exit_gates):
            gate.requires_grad_(layer in self.config.exit_layers and "exit_gates" in self.trained)
        model.exit_maps.requires_grad_("exit_maps" in self.trained)
        moves_backbone = any(term.moves_backbone for term in self.terms.values())
        if model.thinker is not None and model.halt_head is not None and model.pmps is not None:
            model.thinker.requires_grad_(self.thinks and moves_backbone)
            model.halt_head.requires_grad_("halt_head" in self.trained)
            model.pmps.requires_grad_("pmps" in self.trained)
            if model.pmps.projector is not None:
                # BatchNorm cancels this bias. Its gradient is only rounding, which Adam would turn into drift.
                model.pmps.projector[0].bias.requires_grad_(False)
        unmoved = set() if moves_backbone else set(model.backbone.parameters())
        for weight in model.parameters():
            if weight.requires_grad and weight not in unmoved and weight.dtype in (torch.float16, torch.bfloat16):
                weight.data = weight.data.float()

    def plan_update(self, batches: list[dict[str, Tensor]], step: int = 0, total_steps: int = 1) -> Update:
        update, latents = Update(step, max(total_steps, 1), len(batches)), self.config.num_latent_steps
        if "early" in self.passes and latents > 1:
            update.early = random.Random(f"{self.args.seed}/{step}").randrange(1, latents)
        for name, term in self.terms.items():
            if counts := [count for batch in batches if (count := term.count(batch, update)) is not None]:
                update.counts[name] = torch.stack(counts).sum(0).float()
        return update

    def __call__(
        self, model: LatentForCausalLM, batch: dict[str, Tensor], update: Update
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """This micro-batch's share of the update's loss, and of each logged term and statistic."""
        passes = {"student": self.student, "teacher": self.teacher, "skip": "skip" in self.passes}
        states = run_passes(model, batch, update, self.shortcuts, **passes)
        losses, statistics = {}, {}
        for name, term in self.terms.items():
            result, count = term(states), update.counts.get(name, torch.tensor(update.micro_batches))
            if not (
                isinstance(result, tuple) and len(result) == 2 and getattr(result[0], "shape", None) == count.shape
            ):
                raise ValueError(f"extra_losses[{name!r}] must return (a scalar tensor, a dict of statistics)")
            # A count of 0 comes with a sum of 0.
            loss = losses[name] = (result[0] / count.where(count > 0, 1).to(result[0].device)).sum()
            for key, value in result[1].items():
                statistics[f"{name}/{key}"] = torch.as_tensor(value).to(loss) / update.micro_batches
        total = torch.stack([self.weights[name] * value.float() for name, value in losses.items()]).sum()
        logs = {f"loss/{name}": value for name, value in losses.items()} | statistics
        return total + states.graph_anchor, {name: value.detach() for name, value in logs.items()}
