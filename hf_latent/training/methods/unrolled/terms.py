"""The terms that tie unrolled latents to the chain, halt them, and let them exit."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ....model import LatentConfig, LatentForCausalLM
from ....model.exits.gates import rms_norm
from ....model.tensor_ops import first_true, pick
from ...step.head_loss import cross_entropy, is_greedy, token_loss
from ...step.sequences import IGNORED, Collator, Rows, mask_of, pad
from ...step.states import LatentStates, Update
from ...step.terms import LossTerm, PmpsTerm, Result
from .passes import UnrolledStates, early_count, random_exits

# A token this light changes a step target by less than fp32 can show.
LIGHTEST_TARGET = 1e-9


def tokens_by_latent(rows: Rows, latents: int) -> list[list[int]]:
    """For each row's latents in turn, the tokens of its step. Neighbours share a latent if there are too few."""
    bags: list[list[int]] = [[] for _ in range(len(rows) * latents)]
    for number, steps in enumerate(row["step_ids"] for row in rows):
        for index, step in enumerate(steps):
            bags[number * latents + index * min(latents, len(steps)) // len(steps)] += step
    return bags


class Distill(LossTerm):
    """Self-distillation: where the answer begins, each layer's output should be the teacher's.

    It is their smooth L1 distance, over the standard deviation of the teacher's, which is detached.
    """

    drops_last_step = True

    def count(self, batch: dict[str, Tensor], update: Update) -> Tensor:
        return (batch["step_counts"] > 0).sum()

    def forward(self, states: LatentStates) -> Result:
        assert states.student_states is not None and states.teacher_states is not None
        rows = first_true(states.batch["step_counts"] > 0, states.count).to(states.student_states.device)
        student, teacher = states.student_states.index_select(0, rows), states.teacher_states.index_select(0, rows)
        teacher = teacher.detach().float()
        distances = F.smooth_l1_loss(student.float(), teacher, reduction="none").mean(-1)
        spread = teacher.std(-1) if len(teacher) else distances.new_ones(())
        return (distances / spread.clamp(min=1e-6)).mean(1).sum(), {}


class Pmps(PmpsTerm):
    def match(self, states: LatentStates, bias: float) -> Result:
        assert states.model.pmps is not None and states.chain_ids is not None
        target = states.model.embed(states.chain_ids) if self.args.pmps_target == "embeddings" else None
        return states.model.pmps(
            states.latent_states, states.chain_states, states.latent_mask, states.chain_mask, bias, target
        )


class StepTarget(LossTerm):
    """Through the LM head, latent i should predict the tokens of step i, and most of all its last ones.

    Surplus steps share a latent.
    """

    passes = ("student",)

    def collate(self, rows: Rows, collator: Collator) -> dict[str, Tensor]:
        """Each latent's bag of tokens `[B, N, K]`, with weights that sum to 1, or to 0 for an unused latent."""
        bags = tokens_by_latent(rows, collator.num_latent_steps)
        decay = self.args.step_decay ** torch.arange(max(1, *map(len, bags)), dtype=torch.float64)
        kept = int((decay > LIGHTEST_TARGET).sum())
        bags = [bag[::-1][:kept] for bag in bags]
        weights = mask_of(bags) * decay[:kept].float()
        weights /= weights.sum(1, keepdim=True).clamp(min=1)
        shape = (len(rows), collator.num_latent_steps, -1)
        return {"target_ids": pad(bags, 0).view(shape), "target_weights": weights.view(shape)}

    def count(self, batch: dict[str, Tensor], update: Update) -> Tensor:
        return (batch["target_weights"][..., 0] > 0).sum()

    def forward(self, states: LatentStates) -> Result:
        assert states.latent_outputs is not None
        ids, shares = states.batch["target_ids"], states.batch["target_weights"]
        positions = first_true(shares[..., 0] > 0, states.count)
        picked = (pick(values, positions) for values in (states.latent_outputs, ids, shares))
        return cross_entropy(states.model.runner, *picked), {}


class Halt(LossTerm[UnrolledStates]):
    """Two sums: the head should say "ready" from latent min(steps, N) on, and the model should answer after that many.

    A row whose latent answer is wrong is never ready, which is how the head learns that N latents are too few for it.
    """

    passes, trains = ("student", "early"), ("halt_head",)

    def prepare(self, model: LatentForCausalLM) -> None:
        self.latents = model.config.num_latent_steps

    def _early_labels(self, batch: dict[str, Tensor], update: Update) -> Tensor:
        """The answer's labels on the rows that this update's fewer latents are enough for."""
        steps, early = batch["step_counts"][:, None], early_count(self.latents, self.args.seed, update.step)
        return batch["answer_labels"].masked_fill((steps == 0) | (steps > early), IGNORED)

    def count(self, batch: dict[str, Tensor], update: Update) -> Tensor:
        answers = (self._early_labels(batch, update) != IGNORED).sum()
        return torch.stack([(batch["step_counts"] > 0).sum() * self.latents, answers])

    def forward(self, states: UnrolledStates) -> Result:
        assert states.latent_states is not None and states.model.halt_head is not None
        batch, runner, labels = states.batch, states.model.runner, states.batch["answer_labels"]
        logits, steps = states.model.halt_head(states.latent_states.detach()), batch["step_counts"][:, None]
        ready = torch.arange(1, self.latents + 1, device=steps.device) >= steps.clamp(max=self.latents)
        if self.args.halt_target == "correct":
            outputs = states.branches["answer"].hidden_states[-1][:, -labels.shape[1] :]
            ready &= is_greedy(runner, outputs, labels).all(1, keepdim=True)
        head = (F.binary_cross_entropy_with_logits(logits, ready.float(), reduction="none") * (steps > 0)).sum()
        answer = head.new_zeros(())
        if states.early_outputs is not None:
            answer = token_loss(
                runner, states.early_outputs, self._early_labels(batch, states.update), count=states.count[1]
            )
        return torch.stack([head, answer]), {}


class LatentExit(LossTerm[UnrolledStates]):
    """Half of the latents leave at a random exit, so that the other terms teach the maps.

    The other half teach the gates: how close is the latent that an exit would have made to the one made at full depth?
    """

    passes, trains, moves_backbone = ("student", "latent_exits"), ("latent_exits",), False

    @classmethod
    def applies_to(cls, config: LatentConfig) -> bool:
        return config.latent_exits

    def prepare(self, model: LatentForCausalLM) -> None:
        self.config, self.layers = model.config, model.config.exit_layers or []
        if model.config.num_latent_steps < 2:
            raise ValueError("latent_exits needs 2 or more latents, since the last never exits; leave it out")
        if self.args.torch_compile:
            raise ValueError("torch_compile's latent step has no exits; leave it out, or set latent_exit_weight to 0")

    def count(self, batch: dict[str, Tensor], update: Update) -> Tensor:
        return (random_exits(batch, self.config, update.step) < 0).sum() * len(self.layers)

    def forward(self, states: UnrolledStates) -> Result:
        assert states.latents is not None and states.latent_exits is not None
        model, exits = states.model, states.model.latent_exits
        assert exits is not None and model.thinker is not None
        shallow = {
            str(layer): torch.cat([outputs[layer] for outputs in states.latent_layers], dim=1).detach()
            for layer in self.layers
        }
        with torch.no_grad():
            mapped = torch.stack([exits.maps[name](x) for name, x in shallow.items()], dim=2)
            latents = model.thinker(model.runner.final_norm(mapped)).float()
            closeness = (1 + F.cosine_similarity(latents, states.latents[:, 1:, None].float(), dim=-1)) / 2
        logits = torch.cat([exits.gate(int(name)).gate_proj(rms_norm(x)) for name, x in shallow.items()], dim=2)
        losses = F.binary_cross_entropy_with_logits(logits, closeness.clamp(0, 1), reduction="none")
        return (losses * (states.latent_exits[..., None] < 0)).sum(), {}
