"""The training objective: the active terms, the passes and modules that they need, and their weighted total."""

import random
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from ...data.encoding import Encoder
from ...model import LatentConfig, LatentForCausalLM
from ...model.backbone.structure import supports_exits
from ..arguments import LatentTrainingArguments
from ..fast_paths.compiled import compile_step
from ..fast_paths.options import FastPathOptions
from ..terms import TERMS, LossTerm
from ..terms.base import ModuleTerm
from .collator import Collator
from .passes import count_padding, run_passes
from .states import LatentStates, Update

# The key under which a planned batch holds its own counts as numbers: its padding's, and each term's.
COUNTS = "counts_on_host"
ExtraLosses = dict[str, tuple[nn.Module, float]]


class Objective:
    """The objective of an unrolled run, and of a model without latents. `TeacherForcedObjective` changes its passes."""

    built_in_terms = TERMS

    def __init__(self, config: LatentConfig, args: LatentTrainingArguments, extra_losses: ExtraLosses) -> None:
        self.config, self.args, self.weights = config, args, args.term_weights(config)
        self.terms: dict[str, LossTerm] = {name: self.built_in_terms[name]() for name in self.weights}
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
        self.fast_paths = FastPathOptions()
        self.compiled_step = (
            compile_step(args.torch_compile_backend, args.torch_compile_mode) if args.torch_compile else None
        )

    def prepare(self, model: LatentForCausalLM) -> None:
        """Freeze the modules that no term trains, and keep the rest in fp32, where small updates are not lost."""
        branches = [name for name, runs in (("answer", self.student), ("teacher", self.teacher)) if runs]
        for term in self.terms.values():
            term.branches = branches
            term.prepare(model)
        model.extra_losses = nn.ModuleDict(self._training_modules(model))
        for layer, gate in enumerate(model.exit_gates):
            gate.requires_grad_(layer in (self.config.exit_layers or ()) and "exit_gates" in self.trained)
        model.exit_maps.requires_grad_("exit_maps" in self.trained)
        if model.latent_exits is not None:
            model.latent_exits.requires_grad_("latent_exits" in self.trained)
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

    @property
    def shortcuts(self) -> FastPathOptions:
        """The earlier name of `fast_paths`."""
        return self.fast_paths

    def keeps_flash_attention(self) -> bool:
        """Branches share a pass under a mask, which FlashAttention does not take."""
        return False

    def _training_modules(self, model: LatentForCausalLM) -> dict[str, nn.Module]:
        """The modules that are trained and resumed, and never published."""
        return {name: term for name, term in self.terms.items() if term.state_dict()} | self.extras

    def collator(self, encoder: Encoder, eos_id: int) -> Collator:
        terms, drop_last_step = self.terms.values(), self.args.drop_last_step
        drop_last_step = any(term.drops_last_step for term in terms) if drop_last_step is None else drop_last_step
        return Collator(
            encoder,
            eos_id,
            self.config.num_latent_steps,
            writes_chains=self.teacher,
            # A model that answers only by writing its chain needs the whole of it.
            drop_last_step=self.student and self.config.num_latent_steps > 0 and drop_last_step,
            additions=[term.collate for term in terms],
        )

    def adamw_weights(self, model: LatentForCausalLM) -> set[Tensor]:
        """The weights that Muon leaves to AdamW, besides embeddings, LM heads and vectors."""
        return set()

    def fed_mask(self, batch: dict[str, Tensor], step: int) -> Tensor:
        """The tokens that are fed: the prompt once, the teacher's text, and the answer after the latents."""
        has_latents = self.config.num_latent_steps > 0
        fed = {"prompt": True, "teacher": self.teacher or not has_latents, "answer": self.student and has_latents}
        return torch.cat([batch[f"{name}_mask"] for name, is_fed in fed.items() if is_fed], dim=1)

    def _new_update(self, step: int, total_steps: int, micro_batches: int) -> Update:
        update, latents = Update(step, total_steps, micro_batches), self.config.num_latent_steps
        if "early" in self.passes and latents > 1:
            update.early = random.Random(f"{self.args.seed}/{step}").randrange(1, latents)
        return update

    def _terms_of(self, update: Update) -> dict[str, LossTerm]:
        return self.terms

    def _count_padding(self, batch: dict[str, Tensor], update: Update) -> Tensor:
        return count_padding(batch)

    def _run(self, model: LatentForCausalLM, batch: dict[str, Tensor], update: Update, padding: Any) -> LatentStates:
        """`padding` is `_count_padding`'s result, as numbers."""
        passes = {"student": self.student, "teacher": self.teacher}
        passes |= {name: name in self.passes for name in ("skip", "latent_exits")}
        compiled_step = self.compiled_step if torch.is_grad_enabled() else None
        return run_passes(model, batch, update, self.fast_paths, **passes, padding=padding, compiled_step=compiled_step)

    def plan_update(self, batches: list[dict[str, Any]], step: int = 0, total_steps: int = 1) -> Update:
        """Count the whole update. The counts are read back here, together, so that no pass has to sync for one."""
        update = self._new_update(step, max(total_steps, 1), len(batches))
        terms = self._terms_of(update)
        counts = [
            {name: count for name, term in terms.items() if (count := term.count(batch, update)) is not None}
            for batch in batches
        ]
        for name in terms:
            if parts := [own[name] for own in counts if name in own]:
                update.counts[name] = torch.stack(parts).sum(0).float()
        counts = [
            own | {COUNTS: self._count_padding(batch, update)} for own, batch in zip(counts, batches, strict=True)
        ]
        device = batches[0]["teacher_ids"].device
        numbers = iter(torch.cat([x.flatten().to(device, torch.long) for own in counts for x in own.values()]).tolist())
        for batch, own in zip(batches, counts, strict=True):
            batch[COUNTS] = {
                name: list(islice(numbers, x.numel())) if x.ndim else next(numbers) for name, x in own.items()
            }
        return update

    def __call__(
        self, model: LatentForCausalLM, batch: dict[str, Any], update: Update
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """This micro-batch's share of the update's loss, and of each logged term and statistic."""
        counts, batch = batch[COUNTS], {name: value for name, value in batch.items() if name != COUNTS}
        states = self._run(model, batch, update, counts[COUNTS])
        losses, statistics = {}, {}
        for name, term in self._terms_of(update).items():
            states.count, count = counts.get(name), update.counts.get(name)
            result, shape = term(states), () if count is None else count.shape
            if not (isinstance(result, tuple) and len(result) == 2 and getattr(result[0], "shape", None) == shape):
                raise ValueError(f"extra_losses[{name!r}] must return (a scalar tensor, a dict of statistics)")
            # A count of 0 comes with a sum of 0.
            divisor = update.micro_batches if count is None else count.where(count > 0, 1).to(result[0].device)
            loss = losses[name] = (result[0] / divisor).sum()
            for key, value in result[1].items():
                value = value.to(loss) if isinstance(value, Tensor) else loss.new_full((), value)
                statistics[f"{name}/{key}"] = value / update.micro_batches
        total = torch.stack([self.weights[name] * value.float() for name, value in losses.items()]).sum()
        logs = {f"loss/{name}": value for name, value in losses.items()} | statistics
        return total + states.graph_anchor, {name: value.detach() for name, value in logs.items()}
