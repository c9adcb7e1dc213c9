"""Muon (Jordan et al., 2024) for the hidden matrices and AdamW for the rest, as one optimizer.

A tiny model that starts from random weights learns the generated tasks in far fewer updates with it. The update is
that of `torch.optim.Muon`. That one always multiplies in bf16, which many CPUs only emulate, and one matrix at a time.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...model import LatentForCausalLM

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
ITERATIONS = 5


def _multiplies_in_bf16(device: torch.device) -> bool:
    """Whether the device has bf16 instructions."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of `matrices` `[n, rows, columns]` close to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    x = x.bfloat16() if _multiplies_in_bf16(x.device) else x
    a, b, c = NEWTON_SCHULZ
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices.dtype)


class MuonWithAdamW(torch.optim.Optimizer):
    def __init__(
        self,
        model: LatentForCausalLM,
        lr: float,
        weight_decay: float,
        betas: tuple[float, float],
        eps: float,
        adamw_weights: Iterable[Tensor] = (),
    ) -> None:
        # A loss term may hold a second LM.
        models = [
            model,
            *(module for module in model.extra_losses.modules() if isinstance(module, PreTrainedModel)),
        ]
        ends = {end.weight for lm in models for end in (lm.get_input_embeddings(), lm.get_output_embeddings()) if end}
        ends.update(adamw_weights)
        matrices: list[nn.Parameter] = []
        rest: list[nn.Parameter] = []
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                is_hidden = weight not in ends and "trainable_tokens" not in name
                (matrices if weight.ndim == 2 and min(weight.shape) > 1 and is_hidden else rest).append(weight)
        self.adamw = torch.optim.AdamW([{"params": rest}], lr=lr, weight_decay=0.0, betas=betas, eps=eps)
        super().__init__([{"params": matrices, "lr": lr, "weight_decay": weight_decay}, *self.adamw.param_groups], {})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        muon, adamw = self.param_groups
        alike = defaultdict(list)
        for weight in muon["params"]:
            if weight.grad is not None:
                alike[weight.shape, weight.device].append(weight)
        for weights in alike.values():
            self._update(weights, muon["lr"], muon["weight_decay"])
        # Loading a checkpoint replaces the groups and the state, so AdamW is pointed at them each time.
        self.adamw.param_groups, self.adamw.state = [adamw], self.state
        self.adamw.step()

    def _update(self, weights: list[Any], lr: float, weight_decay: float) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        grads, buffers = [w.grad for w in weights], [self.state[w]["momentum_buffer"] for w in weights]
        torch._foreach_lerp_(buffers, grads, 1 - MOMENTUM)
        updates = orthogonalize(torch.stack(grads).lerp_(torch.stack(buffers), MOMENTUM)).contiguous()
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        # Scaled to AdamW's step size, so that one learning rate serves both.
        torch._foreach_add_(weights, updates.unbind(), alpha=-0.2 * max(weights[0].shape) ** 0.5 * lr)
