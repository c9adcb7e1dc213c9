"""The loss terms and statistics of an update. They stay on the device, and are read back together, once."""

import math
from collections import Counter, defaultdict

import torch
from torch import Tensor

from .sharding import mean_over_ranks


class UpdateLog:
    def __init__(self) -> None:
        self.pending: dict[str, Tensor] = {}
        self.totals: dict[str, float] = defaultdict(float)
        self.updates: Counter[str] = Counter()
        self.latest: dict[str, float] = {}

    def add(self, values: dict[str, Tensor]) -> None:
        """One micro-batch's shares."""
        self.pending |= {name: self.pending[name] + x if name in self.pending else x for name, x in values.items()}

    def read_back(self, grad_norm: Tensor, update: int, allows_overflow: bool) -> None:
        """End an update, before the optimizer's step. A value that is not finite stops the run."""
        pending, self.pending = mean_over_ranks(self.pending, grad_norm.device), {}
        norm, *numbers = torch.stack(
            [x.to(grad_norm.device, torch.float32) for x in (grad_norm, *pending.values())]
        ).tolist()
        values = dict(zip(pending, numbers, strict=True))
        if bad := [name for name, value in values.items() if name.startswith("loss/") and not math.isfinite(value)]:
            raise FloatingPointError(
                f"{', '.join(bad)} is not finite at update {update}, so training stopped; lower the learning rate or "
                "use bf16, and resume from the last checkpoint"
            )
        if not (allows_overflow or math.isfinite(norm)):
            raise FloatingPointError(
                f"the gradient is not finite at update {update}, although every loss term is, so training stopped; "
                "lower the learning rate, and resume from the last checkpoint"
            )
        for name, value in values.items():
            self.totals[name] += value
        self.updates.update(values.keys())
        self.latest = values

    def pop_means(self) -> dict[str, float]:
        """Each over the updates since the last call that had it."""
        means = {name: total / self.updates[name] for name, total in self.totals.items()}
        self.totals.clear()
        self.updates.clear()
        return means
