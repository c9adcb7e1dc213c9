"""A hook in linear layers, through which a pass can take a cheaper way to the part of a product that it needs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

# A layer and its input, to its output; or to None, to run the layer as usual.
Shortcut = Callable[[nn.Linear, Tensor], Tensor | None]
_shortcut: ContextVar[Shortcut | None] = ContextVar("hf_latent_shortcut", default=None)
# The most rows for the other order of multiplying, and for oneDNN. Past them MKL's usual product is as fast.
WEIGHTS_FIRST_ROWS, FEW_ROWS = 4, 32


class LinearHook:
    def __init__(self, linear: nn.Linear) -> None:
        self.linear = linear

    def __call__(self, input: Tensor) -> Tensor:
        shortcut = None if torch.compiler.is_compiling() else _shortcut.get()
        output = shortcut(self.linear, input) if shortcut and takes_shortcuts(self.linear) else None
        return nn.Linear.forward(self.linear, input) if output is None else output


def takes_shortcuts(linear: nn.Module) -> bool:
    # torchao quantizes a layer by giving it a weight of another class, which supports few operations.
    return isinstance(linear.forward, LinearHook) and type(linear.weight) is nn.Parameter


def hook_linears(modules: Iterable[nn.Module]) -> None:
    """A layer with a forward of its own, such as an offloaded one, takes no shortcut."""
    for module in modules:
        if type(module) is nn.Linear and "forward" not in vars(module):
            module.forward = LinearHook(module)  # type: ignore[method-assign]


@contextmanager
def use_linear_shortcut(shortcut: Shortcut | None) -> Iterator[None]:
    token = _shortcut.set(shortcut)
    try:
        yield
    finally:
        _shortcut.reset(token)


def few_rows_shortcut(backbone: nn.Module) -> Shortcut | None:
    """The shortcut for a pass over a few tokens, where there is one.

    In MKL, `x @ W.T` takes up to twice as long for two rows as for one. `W @ x.T` takes no longer for up to four, and
    oneDNN's product for up to eight.
    """
    weight, backends = next(backbone.parameters()), torch.backends
    if not (weight.is_cpu and weight.dtype == torch.float32):
        return None
    if not (backends.mkl.is_available() and backends.mkldnn.is_available()):
        return None
    hook_linears(backbone.modules())
    return _few_rows_product


def _few_rows_product(linear: nn.Linear, input: Tensor) -> Tensor | None:
    rows = input.reshape(-1, linear.in_features)
    if not 1 < len(rows) <= FEW_ROWS or rows.dtype != linear.weight.dtype or torch.is_autocast_enabled("cpu"):
        return None
    if len(rows) <= WEIGHTS_FIRST_ROWS:
        # MKL is faster on 4 rows than on 3.
        padded = nn.functional.pad(rows, (0, 0, 0, 1)) if len(rows) == 3 else rows
        output = (linear.weight @ padded.T).T[: len(rows)].contiguous()
    else:
        output = nn.functional.linear(rows.to_mkldnn(), linear.weight).to_dense()
    output = output.view(*input.shape[:-1], -1)
    return output if linear.bias is None else output.add_(linear.bias)
