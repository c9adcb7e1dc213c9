"""A hook in linear layers, through which a pass can take a cheaper way to the part of a product that it needs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

# A layer and its input, to its output; or to None, to run the layer as usual.
Shortcut = Callable[[nn.Linear, Tensor], Tensor | None]
_shortcut: ContextVar[Shortcut | None] = ContextVar("hf_latent_shortcut", default=None)
# The other order is for narrow passes; its gain fades as they widen.
FEW_ROWS = 8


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

    In MKL, `x @ W.T` takes twice as long for two rows as for one. `W @ x.T` takes little longer for up to four.
    """
    weight = next(backbone.parameters())
    if not (weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkl.is_available()):
        return None
    hook_linears(backbone.modules())
    return _weights_first


def _weights_first(linear: nn.Linear, input: Tensor) -> Tensor | None:
    rows = input.reshape(-1, linear.in_features)
    if not 1 < len(rows) <= FEW_ROWS:
        return None
    # MKL is faster on 4 rows than on 3.
    padded = nn.functional.pad(rows, (0, 0, 0, 1)) if len(rows) % 4 == 3 else rows
    output = (linear.weight @ padded.T).T[: len(rows)].contiguous().view(*input.shape[:-1], -1)
    return output if linear.bias is None else output.add_(linear.bias)
