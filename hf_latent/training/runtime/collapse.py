"""Noticing that PMPS has collapsed: every code is uniform, the loss sits at ln K, and it teaches nothing."""

import logging
import math
from collections import deque
from statistics import fmean

logger = logging.getLogger(__name__)

WINDOW = 10
# How near to ln K a collapsed run's loss and chain code entropy lie, as means over the window.
LOSS_MARGIN, ENTROPY_MARGIN = 0.02, 0.25


class CollapseMonitor:
    """Watches the last `WINDOW` batches that had a chain, and warns once."""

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
