"""The loss terms that train exits, each as a sum over one shared sample of the generated tokens."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from ....model import LatentConfig, LatentForCausalLM
from ....model.backbone.layer_pass import EarlyExit
from ....model.exits.gates import rms_norm
from ....model.tensor_ops import LEAST_LOGPROB, PRIME, first_true, pick, scrambled
from ...step.head_loss import chunked_loss, with_gradients
from ...step.sequences import IGNORED
from ...step.states import Branch, LatentStates, Update
from ...step.terms import LossTerm, Result


class GatedTokenExits(EarlyExit):
    """What `early_exit="skip"` computes, for all positions at once. Only those in `may_exit` `[B, T]` can exit."""

    def __init__(self, model: LatentForCausalLM, may_exit: Tensor) -> None:
        super().__init__(model.exit_maps)
        self.gate, self.threshold, self.may_exit = model.exit_gate, model.config.exit_threshold, may_exit

    def exiting(self, layer: int, states: Tensor) -> Tensor:
        return (self.gate(layer).fires(states, self.threshold) & self.may_exit.to(states.device))[..., None]


def generated(labels: Tensor) -> Tensor:
    """The positions that are fed a generated token. The first labelled one belongs to the full-depth prefill."""
    labelled = labels != IGNORED
    return labelled & (labelled.cumsum(1) > 1)


def skipped_outputs(model: LatentForCausalLM, branches: list[Branch]) -> list[Tensor]:
    """What the head reads `[B, T, D]` in each branch when tokens skip layers. Those that share a pass do so again."""
    outputs = {}
    for rerun in dict.fromkeys(branch.rerun for branch in branches):
        may_exit = torch.stack([generated(branch.labels) for branch in branches if branch.rerun is rerun]).any(0)
        outputs[rerun] = rerun(GatedTokenExits(model, may_exit))
    return [outputs[branch.rerun] for branch in branches]


def _sample_positions(labels: Tensor, size: int, step: int) -> tuple[Tensor, Tensor]:
    """`size` positions per row, and which of them are generated. They depend on the row and the update alone."""
    positions = generated(labels)
    keys = scrambled((labels * positions).sum(1, keepdim=True), positions.cumsum(1), step)
    chosen = keys.masked_fill(~positions, PRIME).argsort(dim=1, stable=True)[:, :size]
    return chosen, positions.gather(1, chosen)


def _divergences(model: LatentForCausalLM, states: Tensor, final: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The KL `[n, E]` of `states` `[n, E, D]` from `final` `[n, D]`, its gradient, and whose top token agrees.

    Over an exit vocabulary, it is the KL within it, times the probability that full depth gives to it.
    """
    head = model.exit_head()
    values, agrees = states.new_zeros((2, *states.shape[:2]), dtype=torch.float32)

    def loss(log_probs: Tensor, part: slice) -> tuple[Tensor, Tensor]:
        full_depth = model.readout(final[part]).log_softmax(-1, dtype=torch.float32)[:, None]
        agrees[part] = (head.best(log_probs) == full_depth.argmax(-1)).float()
        target = head.select(full_depth).clamp(min=LEAST_LOGPROB)
        probs, inside = target.exp(), target.logsumexp(-1, keepdim=True)
        values[part] = (probs * (target - inside - log_probs)).sum(-1)
        return values[part].sum(), log_probs.add_(inside).clamp_(min=LEAST_LOGPROB).exp_().sub_(probs)

    # No gradient for the head, so that the gate term cannot move the backbone.
    _, (gradient,) = chunked_loss(model.runner, states, loss, [], head)
    return values, gradient, agrees


def _exit_losses(
    model: LatentForCausalLM, branches: list[Branch], terms: set[str], sample_size: int, step: int, tokens: int
) -> dict[str, Tensor]:
    layers = model.config.exit_layers
    samples = [_sample_positions(branch.labels, sample_size, step) for branch in branches]
    kept = first_true(torch.cat([is_generated for _, is_generated in samples], dim=1), tokens)

    def sampled(states: list[Tensor]) -> Tensor:
        chosen = (x.take_along_dim(at[..., None], dim=1) for x, (at, _) in zip(states, samples, strict=True))
        return pick(torch.cat(list(chosen), dim=1), kept)

    def mapped(inputs: list[Tensor]) -> Tensor:
        return torch.stack([model.exit_maps[str(layer)](x) for layer, x in zip(layers, inputs, strict=True)], dim=1)

    outputs = [branch.hidden_states[1:] for branch in branches]
    *exits, final = (sampled([states[layer] for states in outputs]) for layer in (*layers, -1))
    gates = [model.exit_gates[layer] for layer in layers]

    def gate_logits(inputs: list[Tensor]) -> Tensor:
        return torch.cat([gate.gate_proj(rms_norm(x)) for gate, x in zip(gates, inputs, strict=True)], dim=1)

    detached = [x.detach() for x in exits]
    logits = gate_logits(detached)
    losses = {
        "decisiveness": gates[0].auxiliary_loss(logits.sigmoid()) * logits.numel() if len(final) else logits.sum()
    }
    if terms == {"decisiveness"}:
        return losses
    states, width = mapped(detached), len(layers)
    skipped = [sampled(skipped_outputs(model, branches))[:, None]] if "skip" in terms else []
    # Side by side, so that the full-depth target goes through the head once.
    values, gradient, agrees = _divergences(model, torch.cat([states, *skipped], dim=1), final)
    agreement = partial(F.binary_cross_entropy_with_logits, target=agrees[:, :width], reduction="sum")

    def divergence(inputs: Tensor, columns: slice) -> Tensor:
        return with_gradients(values[:, columns].sum(), [inputs], [gradient[:, columns]])

    losses["gate"] = divergence(states, slice(width)) + agreement(logits)
    if "exit" in terms:
        losses["exit"] = divergence(mapped(exits), slice(width))
    if skipped:
        # Not detached: a linear gate can tell a safe token only if the backbone marks it.
        losses["skip"] = divergence(skipped[0], slice(width, None)) + agreement(gate_logits(exits)) / width
    return {term: loss for term, loss in losses.items() if term in terms}


class _ExitTerm(LossTerm):
    """The first of these terms to run computes all that are on, since they share their passes through the head."""

    passes: tuple[str, ...] = ("exits",)
    name = ""

    @classmethod
    def applies_to(cls, config: LatentConfig) -> bool:
        return bool(config.exit_layers) and config.exit_map == "linear"

    def prepare(self, model: LatentForCausalLM) -> None:
        self.sums_per_token = len(model.config.exit_layers)

    def count(self, batch: dict[str, Tensor], update: Update) -> Tensor:
        counts = [generated(batch[f"{name}_labels"]).sum(1) for name in update.branches]
        return torch.cat(counts).clamp(max=self.args.exit_sample_size).sum() * self.sums_per_token

    def forward(self, states: LatentStates) -> Result:
        if self.name not in states.shared:
            names = {term.name for term in _ExitTerm.__subclasses__() if getattr(self.args, f"{term.name}_weight")}
            branches = [states.branches[name] for name in states.update.branches]
            size, tokens = self.args.exit_sample_size, states.count // self.sums_per_token
            states.shared |= _exit_losses(states.model, branches, names, size, states.update.step, tokens)
        return states.shared[self.name], {}


class Gate(_ExitTerm):
    name, trains, moves_backbone = "gate", ("exit_gates", "exit_maps"), False


class Decisiveness(_ExitTerm):
    name, trains, moves_backbone = "decisiveness", ("exit_gates",), False


class Exit(_ExitTerm):
    name, trains = "exit", ("exit_maps",)


class Skip(_ExitTerm):
    name, trains, passes = "skip", ("exit_gates", "exit_maps"), ("exits", "skip")

    def prepare(self, model: LatentForCausalLM) -> None:
        self.sums_per_token = 1
