"""The loss terms and statistics of an update. They stay on the device, and are read back together, once.

That is when a run learns that it has gone wrong: a value is not finite, or PMPS has collapsed.
"""

import logging
import math
from collections import Counter, defaultdict, deque
from statistics import fmean

import torch
from accelerate.utils import reduce
from torch import Tensor

logger = logging.getLogger(__name__)

WINDOW = 10
# How near to ln K a collapsed run's loss and chain code entropy lie, as means over the window.
LOSS_MARGIN, ENTROPY_MARGIN = 0.02, 0.25


class CollapseMonitor:
    """Warns once if, over `WINDOW` batches that had a chain, every code is uniform and the loss sits at ln K."""

    def __init__(self, num_prototypes: int, target: str) -> None:
        self.uniform, self.target = math.log(num_prototypes), target
        self.recent: deque[tuple[float, float]] = deque(maxlen=WINDOW)
        self.has_warned = False

    @property
    def is_collapsed(self) -> bool:
        if len(self.recent) < WINDOW:
            return False
        loss, entropy = map(fmean, zip(*self.recent, strict=True))
        return abs(loss - self.uniform) < LOSS_MARGIN and entropy > self.uniform - ENTROPY_MARGIN

    def observe(self, loss: float, chain_entropy: float, warn: bool) -> None:
        if loss:
            self.recent.append((loss, chain_entropy))
        if warn and not self.has_warned and self.is_collapsed:
            self.has_warned = True
            remedy = (
                "set pmps_target='embeddings', which the loss cannot flatten"
                if self.target == "shared"
                else "lower epsilon in pmps_options, and check with `hf-latent data` that the chains' tokens differ"
            )
            logger.warning(
                "PMPS has collapsed: its codes are uniform and loss/pmps sits at ln K = %.3f, so it teaches nothing; "
                "%s, or set pmps_weight=0",
                self.uniform,
                remedy,
            )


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
        pending, self.pending = self.pending, {}
        joined = torch.stack([x.to(grad_norm.device, torch.float32) for x in (grad_norm, *pending.values())])
        norm, *numbers = reduce(joined, "mean").tolist()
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
