"""What a worker tells the scheduler of each step, as a row of integers where vLLM expects one token."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...model.readable.rollout import PADDING

# Numbers travel in units of 1 / SCALE, up to MOST.
SCALE, MOST = 2**20, 2000


class Report(NamedTuple):
    """One request's step.

    Attributes:
        token: The sampled one, or a placeholder.
        logprob: That of a sampled token, or of the least likely one of `chunk`.
        distance, readiness: Of the step's state: its distance from familiar ones, and at a projected latent the halting
            head's value, which is negative elsewhere.
        chunk: The tokens of a new readable latent.
    """

    token: int
    logprob: float
    distance: float
    readiness: float
    chunk: list[int]

    @classmethod
    def read(cls, row: list[int]) -> "Report":
        token, logprob, distance, readiness, *chunk = row
        return cls(token, logprob / SCALE, distance / SCALE, readiness / SCALE, [at for at in chunk if at != PADDING])


def write_reports(tokens: Tensor, numbers: list[Tensor], chunks: Tensor | None = None) -> Tensor:
    """`[R, any]`, from `tokens` and the three `numbers` `[R]`, and any `chunks` `[R, K]`."""
    scaled = (torch.stack(numbers, dim=1).float().nan_to_num().clamp(-MOST, MOST) * SCALE).round()
    return torch.cat([part.to(tokens) for part in (tokens[:, None], scaled, chunks) if part is not None], dim=1)


def logprobs_of(logprobs: Tensor, columns: Tensor) -> Tensor:
    """`[R]`, from `[R, any]`. A request that is still in its prompt may have sampled anything."""
    return logprobs.gather(1, columns[:, None].long().clamp(0, logprobs.shape[1] - 1))[:, 0]
