"""torch's Muon for the hidden matrices and its AdamW for the rest, as the one optimizer that `Trainer` expects.

A tiny model that starts from random weights learns the generated tasks in far fewer updates with it.
"""

from typing import Any

import torch
from torch import nn


class MuonWithAdamW(torch.optim.Optimizer):
    def __init__(self, model: Any, lr: float, weight_decay: float, betas: tuple[float, float], eps: float) -> None:
        ends = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        matrices: list[nn.Parameter] = []
        rest: list[nn.Parameter] = []
        for weight in model.parameters():
            if weight.requires_grad:
                (matrices if weight.ndim == 2 and min(weight.shape) > 1 and weight not in ends else rest).append(weight)
        self.parts = (
            # Scaled to AdamW's step size, so that one learning rate serves both.
            torch.optim.Muon([{"params": matrices}], lr=lr, weight_decay=weight_decay, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW([{"params": rest}], lr=lr, weight_decay=0.0, betas=betas, eps=eps),
        )
        super().__init__([part.param_groups[0] for part in self.parts], {})

    def step(self, closure: Any = None) -> Any:
        # Loading a checkpoint replaces the groups and the state, so the parts are pointed at them each time.
        for part, group in zip(self.parts, self.param_groups, strict=True):
            part.param_groups, part.state = [group], self.state
            part.step()
