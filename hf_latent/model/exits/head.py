"""The tokens that an exit may choose from, and the LM head cut down to them.

A small model's head costs as much as several layers, and a token that is easy is nearly always a frequent one.
"""

import torch
from torch import Tensor, nn

from ..backbone.runner import BackboneRunner


class ExitVocab(nn.Module):
    """Every token id, the most frequent first. Exits choose from the first `config.exit_vocab_size`.

    There is no ranking until training has counted the tokens, and exits use the full head until then.
    """

    ranking: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("ranking", None)

    def ids(self, size: int | None) -> Tensor | None:
        return None if size is None or self.ranking is None else self.ranking[:size]


class ExitHead:
    """The head as exits see it. It keeps a copy of the rows that it needs, so make a new one when weights change."""

    def __init__(self, runner: BackboneRunner, ids: Tensor | None) -> None:
        self.runner, self.ids = runner, ids
        self.subset = None if self.ids is None else self.runner.head_subset(self.ids)
        self.head = runner.backbone.get_output_embeddings() if self.subset is None else self.subset.full_width_logits
        # Beside so short a head, `readout`'s walk through the backbone would double the time.
        self.norm: nn.Module | None = None
        self.seeks_norm = self.ids is not None and not torch.is_grad_enabled()

    def __call__(self, states: Tensor) -> Tensor:
        """Mapped states `[..., D]` to the logits `[..., K]` of the exit vocabulary."""
        if self.norm is not None and self.subset is not None:
            return self.subset.logits(self.norm(states))
        return self.select(self.readout(states))

    def readout(self, states: Tensor) -> Tensor:
        """Logits `[..., V]`, of which only those of the exit vocabulary mean anything."""
        if self.norm is not None:
            return self.head(self.norm(states))
        logits = self.runner.readout(states, self.subset)
        if self.seeks_norm:
            self.norm, self.seeks_norm = self.runner.find_final_norm(states, logits, self.head), False
        return logits

    def select(self, logits: Tensor) -> Tensor:
        """`[..., V]` to `[..., K]`."""
        return logits if self.ids is None else logits.index_select(-1, self.ids.to(logits.device))

    def best(self, scores: Tensor) -> Tensor:
        """The id of the token with the highest of `scores` `[..., K]`."""
        columns = scores.argmax(-1)
        return columns if self.ids is None else self.ids.to(columns.device)[columns]

    def restrict(self, logits: Tensor) -> Tensor:
        """`logits` `[..., V]`, with -inf outside the exit vocabulary."""
        if self.ids is None:
            return logits
        return torch.full_like(logits, -torch.inf).index_copy_(-1, self.ids.to(logits.device), self.select(logits))
