"""Losses on the LM head, a chunk of tokens at a time, so that the full logits never exist.

Each chunk's gradient is taken at once, and only that is kept. Nothing is computed twice.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...model.backbone.runner import BackboneRunner
from ...model.backbone.structure import decoder_layers
from ...model.tensor_ops import LEAST_LOGPROB, first_true, pick
from .sequences import IGNORED
from .states import LatentStates

CHUNK_LOGITS = {"cpu": 2**24, "other": 2**27}
# Log-probabilities `[n, ..., V]` of the tokens in a slice, to their summed loss and its gradient by the logits.
ChunkLoss = Callable[[Tensor, slice], tuple[Tensor, Tensor]]


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, grads: list[Tensor | None], *inputs: Tensor) -> Tensor:
        ctx.grads = grads
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *scales: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(None if grad is None else grad * scales[0].to(grad.device) for grad in ctx.grads)


def with_gradients(value: Tensor, inputs: list[Tensor], grads: list[Any]) -> Tensor:
    """`value`, as a function of `inputs` whose gradients are `grads`."""
    return _KnownGradients.apply(value, grads, *inputs)


def keep_in_graph(states: LatentStates, resting: list[nn.Module | None]) -> None:
    """DDP waits for a gradient of every trained weight, also of those that this update does not reach."""
    idle: list[Tensor] = [w for module in filter(None, resting) for w in module.parameters() if w.requires_grad]
    zero = torch.zeros((), device=states.model.device)
    states.graph_anchor = states.graph_anchor + with_gradients(zero, idle, [torch.zeros_like(x) for x in idle])


def _head_parameters(module: nn.Module, layers: nn.Module) -> Iterator[nn.Parameter]:
    yield from (weight for weight in module.parameters(recurse=False) if weight.requires_grad)
    for child in module.children():
        if child is not layers:
            yield from _head_parameters(child, layers)


def _chunk_size(runner: BackboneRunner, states: Tensor) -> int:
    budget = CHUNK_LOGITS.get(states.device.type, CHUNK_LOGITS["other"])
    return max(1, budget // (runner.backbone.config.get_text_config().vocab_size * states.shape[1:-1].numel()))


def chunked_loss(
    runner: BackboneRunner,
    states: Tensor,
    loss: ChunkLoss,
    weights: list[nn.Parameter],
    head: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, list[Any]]:
    """The loss summed over `states` `[n, ..., D]`, and its gradients by the states and then by each of `weights`."""
    size = _chunk_size(runner, states)
    total, state_grads = states.new_zeros((), dtype=torch.float32), torch.zeros_like(states)
    weight_grads: list[Any] = [None] * len(weights)
    for start in range(0, len(states), size):
        part = slice(start, start + size)
        chunk = states[part].detach().requires_grad_(torch.is_grad_enabled())
        logits = head(chunk) if head else runner.readout(chunk)
        with torch.no_grad():
            value, logit_grads = loss(logits.log_softmax(-1, dtype=torch.float32), part)
        total += value
        if chunk.requires_grad:
            state_grads[part], *grads = torch.autograd.grad(
                logits, [chunk, *weights], logit_grads.to(logits.dtype), allow_unused=True
            )
            weight_grads = [new if old is None else old.add_(new) for old, new in zip(weight_grads, grads, strict=True)]
        del logits, logit_grads
    if not len(states):
        # A rank with no such tokens must still produce each gradient that the others wait for.
        weight_grads = [torch.zeros_like(weight) for weight in weights]
    return total, [state_grads, *weight_grads]


def cross_entropy(runner: BackboneRunner, states: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
    """Summed cross-entropy of `states` `[n, D]` against tokens `ids` `[n, K]`, weighted by `shares` `[n, K]`."""

    def loss(log_probs: Tensor, part: slice) -> tuple[Tensor, Tensor]:
        value = -(log_probs.gather(1, ids[part]) * shares[part]).sum()
        probs = log_probs.clamp_(min=LEAST_LOGPROB).exp_()
        return value, probs.mul_(shares[part].sum(1, keepdim=True)).scatter_add_(1, ids[part], -shares[part])

    weights = list(dict.fromkeys(_head_parameters(runner.backbone, decoder_layers(runner.backbone))))
    weights = weights if torch.is_grad_enabled() else []
    value, grads = chunked_loss(runner, states, loss, weights)
    return with_gradients(value, [states, *weights], grads)


def token_loss(
    runner: BackboneRunner, outputs: Tensor, labels: Tensor, shares: Tensor | None = None, count: int | None = None
) -> Tensor:
    """Summed cross-entropy of raw outputs `[B, T, D]` against `labels` `[B, T]`, weighted by `shares` `[B, T]`.

    Given the `count` of the labels, it needs no host-device sync.
    """
    labelled = labels != IGNORED
    positions = first_true(labelled, int(labelled.sum()) if count is None else count)
    ids = pick(labels, positions)[:, None]
    weights = torch.ones_like(ids, dtype=torch.float32) if shares is None else pick(shares, positions)[:, None]
    return cross_entropy(runner, pick(outputs, positions), ids, weights)


@torch.no_grad()
def is_greedy(runner: BackboneRunner, outputs: Tensor, labels: Tensor) -> Tensor:
    """Whether each of `labels` `[B, T]` is the top choice of its raw output `[B, T, D]`; true where there is none."""
    size = _chunk_size(runner, outputs[0])
    choices = torch.cat([runner.readout(chunk).argmax(-1) for chunk in outputs.flatten(0, 1).split(size)])
    return (choices.view_as(labels).to(labels.device) == labels) | (labels == IGNORED)
