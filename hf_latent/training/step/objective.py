"""The training objective: a method's pass, the terms that read it, and their weighted total."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from accelerate.utils import reduce
from torch import Tensor, nn

from ...data.encoding import Encoder
from ...model import LatentConfig, LatentForCausalLM
from ..arguments import LatentTrainingArguments
from .fast_paths import can_leave_out_padding
from .method import Method, Part, RunRequest
from .sequences import Collator
from .states import LatentStates, Update
from .terms import LossTerm, ModuleTerm

# The key under which a planned batch holds its own counts as numbers: each term's, and each mask's padding.
COUNTS = "counts_on_host"
PADDED = ("prompt", "answer", "teacher")


class Objective:
    """That of one run. It has the terms of its method, of the `others` beside it, and of the user."""

    def __init__(
        self,
        method: type[Method],
        others: Sequence[type[Part]],
        config: LatentConfig,
        args: LatentTrainingArguments,
        request: RunRequest,
    ) -> None:
        self.config, self.args, self.parts, self.extras = config, args, (method, *others), list(request.extra_terms)
        weighted = {name: entry for part in self.parts for name, entry in part.terms_for(config, args).items()}
        if taken := sorted(weighted.keys() & request.extra_terms.keys()):
            raise ValueError(f"extra_losses[{taken[0]!r}] has the name of an active term; give it another")
        if not (weighted := weighted | dict(request.extra_terms)):
            raise ValueError("every loss term that applies to this model has weight 0, so there is nothing to train")
        self.terms: dict[str, LossTerm] = {name: term for name, (term, _) in weighted.items()}
        self.weights = {name: weight for name, (_, weight) in weighted.items()}
        for term in self.terms.values():
            term.args = args
        self.trained = {name for term in self.terms.values() for name in term.trains}
        self.taught = {term.teaches for term in self.terms.values()}
        self.method, self.leaves_out_padding = method(config, args, request, self.terms), False

    def prepare(self, model: LatentForCausalLM) -> None:
        """Freeze the modules that no term trains, and keep the rest in fp32, where small updates are not lost."""
        modules = self.method.prepare(model)
        for name, term in self.terms.items():
            term.prepare(model)
            if term.state_dict() or name in self.extras:
                modules[name] = term.module if isinstance(term, ModuleTerm) else term
        model.extra_losses = nn.ModuleDict(modules)
        for layer, gate in enumerate(model.exit_gates):
            gate.requires_grad_(layer in (self.config.exit_layers or ()) and "exit_gates" in self.trained)
        for name in ("exit_maps", "latent_exits", "halt_head", "codec", "pmps"):
            if (module := getattr(model, name)) is not None:
                module.requires_grad_(name in self.trained)
        moves_backbone = any(term.moves_backbone for term in self.terms.values())
        if model.thinker is not None:
            model.thinker.requires_grad_(self.method.thinks and moves_backbone)
        if model.pmps is not None and model.pmps.projector is not None:
            # BatchNorm cancels this bias. Its gradient is only rounding, which Adam would turn into drift.
            model.pmps.projector[0].bias.requires_grad_(False)
        unmoved = set() if moves_backbone else set(model.backbone.parameters())
        for weight in model.parameters():
            if weight.requires_grad and weight not in unmoved and weight.dtype in (torch.float16, torch.bfloat16):
                weight.data = weight.data.float()

    def collator(self, encoder: Encoder, eos_id: int) -> Collator:
        makers = [self.method.collate, *(term.collate for term in self.terms.values())]
        return Collator(encoder, eos_id, self.config.num_latent_steps, makers)

    def start(self, model: LatentForCausalLM, rows: Any, collator: Collator) -> None:
        """The set-up that runs the backbone."""
        self.leaves_out_padding = can_leave_out_padding(model)
        self.method.start(model, rows, collator)

    def new_update(self, step: int, total_steps: int = 1, micro_batches: int = 1) -> Update:
        update = Update(step, total_steps, step / total_steps, micro_batches, list(self.terms))
        self.method.plan_update(update)
        return update

    def fed_mask(self, batch: dict[str, Tensor], step: int) -> Tensor:
        """The tokens that update `step` feeds. A prompt that the branches share counts once."""
        names = (f"{name}_mask" for name in ("prompt", *self.new_update(step).branches))
        return torch.cat([batch[name] for name in names if name in batch], dim=1)

    def plan_update(self, batches: list[dict[str, Any]], step: int = 0, total_steps: int = 1) -> Update:
        """Count the whole update. The counts are read back here, together, so that no pass has to sync for one."""
        update, device = self.new_update(step, max(total_steps, 1), len(batches)), self.args.device
        counts = [
            {name: count for name in update.terms if (count := self.terms[name].count(batch, update)) is not None}
            for batch in batches
        ]
        if totals := {name: torch.stack([own[name] for own in counts]).sum(0).to(device) for name in counts[0]}:
            # The mean, because DDP and FSDP average the ranks' gradients.
            means = reduce(torch.cat([x.flatten().float() for x in totals.values()]), "mean")
            for (name, x), mean in zip(totals.items(), means.split([x.numel() for x in totals.values()]), strict=True):
                update.counts[name] = mean.view(x.shape)
        for batch, own in zip(batches, counts, strict=True):
            own |= {key: (batch[key] == 0).sum() for name in PADDED if (key := f"{name}_mask") in batch}
        numbers = iter(torch.cat([x.flatten().to(device, torch.long) for own in counts for x in own.values()]).tolist())
        for batch, own in zip(batches, counts, strict=True):
            batch[COUNTS] = {
                name: list(islice(numbers, x.numel())) if x.ndim else next(numbers) for name, x in own.items()
            }
        return update

    def run(self, model: LatentForCausalLM, batch: dict[str, Any], update: Update) -> LatentStates:
        """The method's pass over a batch that `plan_update` has counted."""
        tensors = {name: value for name, value in batch.items() if name != COUNTS}
        padding = {name: batch[COUNTS].get(f"{name}_mask", 0) for name in PADDED}
        return self.method.run(LatentStates(tensors, update.progress, model, update, padding, self.leaves_out_padding))

    def run_alone(self, model: LatentForCausalLM, batch: dict[str, Tensor]) -> LatentStates:
        """The pass of a first update, on one rank's batch, which nothing has counted."""
        padding = {name: int((batch[key] == 0).sum()) if (key := f"{name}_mask") in batch else 0 for name in PADDED}
        return self.method.run(LatentStates(batch, 0.0, model, self.new_update(0), padding, self.leaves_out_padding))

    def __call__(
        self, model: LatentForCausalLM, batch: dict[str, Any], update: Update
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """This micro-batch's share of the update's loss, and of each logged term and statistic."""
        states, losses, statistics = self.run(model, batch, update), {}, {}
        for name in update.terms:
            states.count, count = batch[COUNTS].get(name), update.counts.get(name)
            result, shape = self.terms[name](states), () if count is None else count.shape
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
