"""The two hooks that `BackboneRunner` puts on a backbone. Nothing outside this folder may use them.

A `LayerHook` stands in for a decoder layer's `forward`, and a `LinearHook` for that of an `nn.Linear`. Each runs its
module as usual, unless the current thread has made a callback active. So the backbone's own layer loop, masks, norm and
head are never rewritten, and concurrent calls do not disturb one another.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache


class StopPass(Exception):
    """Raised to leave a forward pass early."""


class LayerCall(NamedTuple):
    """One call of one layer, with every argument but the hidden states."""

    hook: "LayerHook"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def cache(self) -> Any:
        # Families pass the cache under different names and positions.
        return next((value for value in (*self.args, *self.kwargs.values()) if isinstance(value, Cache)), None)

    def with_cache(self, cache: Any) -> "LayerCall":
        args = tuple(cache if isinstance(value, Cache) else value for value in self.args)
        kwargs = {name: cache if isinstance(value, Cache) else value for name, value in self.kwargs.items()}
        return LayerCall(self.hook, args, kwargs)

    def run(self, states: Tensor) -> Tensor:
        output = self.hook.forward(states, *self.args, **self.kwargs)
        if isinstance(output, Tensor):
            return output
        self.hook.extra_outputs = len(output) - 1
        return output[0]

    def run_until_cache_update(self, states: Tensor, update: Callable[..., Any]) -> None:
        """Run the layer only until it has computed its keys and values, and hand those to `update`."""
        with suppress(StopPass):
            self.with_cache(_StopAtUpdate(self.cache, update)).run(states)


class _StopAtUpdate:
    def __init__(self, cache: Cache, update: Callable[..., Any]) -> None:
        self._cache, self._update = cache, update

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def update(self, *args: Any, **kwargs: Any) -> None:
        self._update(*args, **kwargs)
        raise StopPass


# From a layer's call and input to what the layer returns.
LayerInterceptor = Callable[[LayerCall, Tensor], Tensor]
# From a linear layer and its input to its output; or to None, to run the layer as usual.
LinearOverride = Callable[[nn.Linear, Tensor], Tensor | None]
_interceptor: ContextVar[LayerInterceptor | None] = ContextVar("hf_latent_interceptor", default=None)
_override: ContextVar[LinearOverride | None] = ContextVar("hf_latent_linear_override", default=None)
# The compiler cannot read a `ContextVar`. An interceptor that compiled code activates stands here while it is traced.
_traced_interceptors: list[LayerInterceptor | None] = []
# A thread-safe counter of the interceptors that eager code has activated. A backbone that was compiled in place guards
# on it being empty, and so does not run a graph that knows nothing of them.
_eager_interceptors: list[None] = []


class LayerHook:
    def __init__(self, layer: nn.Module, index: int) -> None:
        self.module, self.index = layer, index
        self.forward: Callable[..., Any] = layer.forward
        # Some families return a tuple. The probe that checks a backbone records its length.
        self.extra_outputs: int | None = None
        # The linear layers that keys and values do not depend on. They are found when the layer is first skipped.
        self.query_linears: set[nn.Linear] | None = None

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and _traced_interceptors:
            interceptor = _traced_interceptors[-1]
        else:
            interceptor = _interceptor.get() if _eager_interceptors else None
        if interceptor is None:
            return self.forward(hidden_states, *args, **kwargs)
        states = interceptor(LayerCall(self, args, kwargs), hidden_states)
        return states if self.extra_outputs is None else (states, *[None] * self.extra_outputs)


class LinearHook:
    def __init__(self, linear: nn.Linear) -> None:
        self.linear = linear

    def __call__(self, input: Tensor) -> Tensor:
        override = None if torch.compiler.is_compiling() else _override.get()
        output = override(self.linear, input) if override and is_overridable(self.linear) else None
        return nn.Linear.forward(self.linear, input) if output is None else output


def hook_linears(modules: Iterable[nn.Module]) -> None:
    """A layer with a forward of its own, such as an offloaded one, is left alone."""
    for module in modules:
        if type(module) is nn.Linear and "forward" not in vars(module):
            module.forward = LinearHook(module)  # type: ignore[method-assign]


def is_overridable(linear: nn.Module) -> bool:
    # torchao quantizes a layer by giving it a weight of another class, which supports few operations.
    return isinstance(linear.forward, LinearHook) and type(linear.weight) is nn.Parameter


@contextmanager
def intercepting_layers(interceptor: LayerInterceptor | None) -> Iterator[None]:
    if torch.compiler.is_dynamo_compiling():
        _traced_interceptors.append(interceptor)
        yield
        _traced_interceptors.pop()
        return
    token = _interceptor.set(interceptor)
    _eager_interceptors.append(None)
    try:
        yield
    finally:
        _eager_interceptors.pop()
        _interceptor.reset(token)


@contextmanager
def overriding_linears(override: LinearOverride | None) -> Iterator[None]:
    if override is None:
        yield
        return
    token = _override.set(override)
    try:
        yield
    finally:
        _override.reset(token)
