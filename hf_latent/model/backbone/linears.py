"""Cheaper ways to compute a linear layer: some rows of the LM head, and a small batch on a CPU."""

from functools import cached_property

import torch
from torch import Tensor, nn

# The most rows for the transposed product, and for oneDNN. Past them MKL's usual product is as fast.
TRANSPOSED_ROWS, FEW_ROWS = 4, 32


class HeadSubset:
    """The rows `ids` of a plain linear LM head. It keeps a copy of them, so make a new one when the weights change."""

    def __init__(self, head: nn.Linear, ids: Tensor) -> None:
        self.head, self.ids = head, ids.to(head.weight.device)

    @cached_property
    def _rows(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = self.head.weight, self.head.bias
        return weight.detach().index_select(0, self.ids), None if bias is None else bias.detach()[self.ids]

    def logits(self, states: Tensor) -> Tensor:
        """`[..., D]` to `[..., K]`."""
        return nn.functional.linear(states, *self._rows)

    def full_width_logits(self, states: Tensor) -> Tensor:
        """`[..., D]` to `[..., V]`, with 0 outside the subset, so that what a family does after its head still fits."""
        logits = self.logits(states)
        return logits.new_zeros(*logits.shape[:-1], self.head.out_features).index_copy_(-1, self.ids, logits)


def few_rows_product(linear: nn.Linear, input: Tensor) -> Tensor | None:
    """`linear(input)` in fp32 on a CPU, or None where the usual product is as fast.

    In MKL, `x @ W.T` takes up to twice as long for two rows as for one. `W @ x.T` takes no longer for up to four, and
    oneDNN's product for up to eight.
    """
    rows = input.reshape(-1, linear.in_features)
    if not 1 < len(rows) <= FEW_ROWS or rows.dtype != linear.weight.dtype or torch.is_autocast_enabled("cpu"):
        return None
    if len(rows) <= TRANSPOSED_ROWS:
        # MKL is faster on 4 rows than on 3.
        padded = nn.functional.pad(rows, (0, 0, 0, 1)) if len(rows) == 3 else rows
        output = (linear.weight @ padded.T).T[: len(rows)].contiguous()
    else:
        output = nn.functional.linear(rows.to_mkldnn(), linear.weight).to_dense()
    output = output.view(*input.shape[:-1], -1)
    return output if linear.bias is None else output.add_(linear.bias)
