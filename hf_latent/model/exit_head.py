"""The tokens that an exit may choose from, and the LM head cut down to them.

A small model's head costs as much as several layers, and a token that is easy is nearly always a frequent one.
"""

from functools import cached_property

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .backbone import decoder_of
from .backbone_linears import hook_linears, takes_shortcuts, use_linear_shortcut


class ExitVocab(nn.Module):
    """Every token id, the most frequent first. Exits choose from the first `config.exit_vocab_size`.

    There is no ranking until training has counted the tokens, and exits use the whole head until then.
    """

    ranking: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("ranking", None)

    def ids(self, size: int | None) -> Tensor | None:
        return None if size is None or self.ranking is None else self.ranking[:size]


class ExitHead:
    """The head as exits see it. It keeps a copy of the rows that it needs, so make a new one when weights change."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.head = model, model.get_output_embeddings()
        self.ids: Tensor | None = model.exit_vocab.ids(model.config.exit_vocab_size)
        self.norm: nn.Module | None = None
        self.seeks_norm = self.ids is not None and not torch.is_grad_enabled()
        if self.ids is not None:
            hook_linears([self.head])

    def __call__(self, states: Tensor) -> Tensor:
        """Mapped states `[..., D]` to the logits `[..., K]` of the exit vocabulary."""
        if self.norm is not None and takes_shortcuts(self.head):
            return nn.functional.linear(self.norm(states), *self._rows)
        return self.select(self.readout(states))

    def readout(self, states: Tensor) -> Tensor:
        """Logits `[..., V]`, of which only those of the exit vocabulary mean anything."""
        with use_linear_shortcut(self.shortcut):
            if self.norm is not None:
                return self.head(self.norm(states))
            logits = self.model.readout(states)
            if self.seeks_norm:
                self.norm, self.seeks_norm = self._find_norm(states, logits), False
            return logits

    def _find_norm(self, states: Tensor, logits: Tensor) -> nn.Module | None:
        """The norm that, with the head alone, gives exactly these logits. A family that scales or caps has none.

        Beside so short a head, `readout`'s walk through the backbone would double the time.
        """
        for module in decoder_of(self.model.backbone).children():
            shapes = {weight.shape for weight in module.parameters()}
            if type(module).__name__.endswith("Norm") and shapes == {states.shape[-1:]}:
                direct = self.head(module(states))
                if direct.dtype == logits.dtype and torch.equal(direct.to(logits.device), logits):
                    return module
        return None

    def shortcut(self, linear: nn.Linear, input: Tensor) -> Tensor | None:
        """The output keeps its whole width, so that whatever a family does after its head still fits."""
        if linear is not self.head or self.ids is None:
            return None
        logits = nn.functional.linear(input, *self._rows)
        whole = logits.new_zeros(*logits.shape[:-1], linear.out_features)
        return whole.index_copy_(-1, self.ids.to(logits.device), logits)

    @cached_property
    def _rows(self) -> tuple[Tensor, Tensor | None]:
        assert self.ids is not None
        weight, bias = self.head.weight, self.head.bias
        ids = self.ids.to(weight.device)
        return weight.detach().index_select(0, ids), None if bias is None else bias.detach()[ids]

    def select(self, logits: Tensor) -> Tensor:
        """`[..., V]` to `[..., K]`."""
        return logits if self.ids is None else logits.index_select(-1, self.ids.to(logits.device))

    def best(self, scores: Tensor) -> Tensor:
        """The id of the token with the highest of `scores` `[..., K]`."""
        places = scores.argmax(-1)
        return places if self.ids is None else self.ids.to(places.device)[places]

    def restrict(self, logits: Tensor) -> Tensor:
        """`logits` `[..., V]`, with -inf outside the exit vocabulary."""
        if self.ids is None:
            return logits
        return torch.full_like(logits, -torch.inf).index_copy_(-1, self.ids.to(logits.device), self.select(logits))
