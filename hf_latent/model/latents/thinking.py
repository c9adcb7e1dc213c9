"""`Thinking`: the one state machine that says what a reply is fed next, from START until it is time to answer.

    START ──▶ LATENT ──▶ ... ──▶ END, and the rest of the layout

It runs no module and holds no cache. An engine feeds the slot that it names, and reports the halting head's value
there. vLLM has a form of it for requests at different steps, which the tests hold to this one.
"""

import torch
from torch import Tensor

from .options import ReasoningOptions


class Thinking:
    """The rows of one batch, which have just been fed START. No step needs a host-device sync.

    Attributes:
        step: The latent that the rows are at, counted from 1.
        goes_on: `[B]`, the rows that are fed that latent.
        counts: `[B]`, how many latents each row has taken.
        readiness: `[B]`, the halting head's highest value over them.
    """

    def __init__(self, options: ReasoningOptions, rows: int = 1, device: torch.device | str = "cpu") -> None:
        self.options, self.step = options, 0
        self.goes_on = torch.ones(rows, dtype=torch.bool, device=device)
        self.counts = torch.zeros(rows, dtype=torch.long, device=device)
        self.readiness = torch.zeros(rows, device=device)

    @property
    def is_at_limit(self) -> bool:
        return self.step >= self.options.num_latent_steps

    @property
    def needs_state(self) -> bool:
        """Whether what follows depends on the state at this step. If not, its slot can share a pass with END."""
        return not self.is_at_limit or self.options.needs_last_state

    def advance(self, readiness: Tensor | None = None) -> "Thinking":
        """Take the `readiness` `[B]` at this step. It may be left out at START, and where it decides nothing."""
        if self.step and readiness is not None:
            readiness = readiness.detach().to(self.readiness)
            self.readiness = self.readiness.maximum(readiness * self.goes_on)
            self.goes_on = self.goes_on & ~self.options.halts(readiness)
        if self.is_at_limit:
            self.goes_on = torch.zeros_like(self.goes_on)
        self.step, self.counts = self.step + 1, self.counts + self.goes_on
        return self

    def reconsider(self, values: Tensor) -> None:
        """Take the readiness `[B, N]` at every latent, from an engine that had some of their states only with END."""
        is_taken = torch.arange(values.shape[1], device=self.counts.device) < self.counts[:, None]
        self.readiness = torch.nn.functional.pad(values.to(self.readiness) * is_taken, (1, 0)).amax(1)
