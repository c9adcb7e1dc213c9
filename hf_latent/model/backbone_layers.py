"""The one hook in every decoder layer, and the passes that are built on it.

A hook stands in for `layer.forward`. It runs the layer as usual, unless a *plan* is active for the current call:
then the plan decides what the layer returns. The backbone's own loop, masks, norm and head are never rewritten.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from .backbone import decoder_of, embedding_arguments


class StopPass(Exception):
    """Raised to leave a forward pass early."""


class LayerCall(NamedTuple):
    """One call of one layer, with every argument but the hidden states."""

    hook: "LayerHook"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def layer(self) -> int:
        return self.hook.index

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

    def write_cache(self, states: Tensor) -> None:
        """Run the layer only until it has cached its keys and values."""
        cache = self.cache
        with suppress(StopPass):
            self.with_cache(StopAtUpdate(cache, cache.update)).run(states)


Plan = Callable[[LayerCall, Tensor], Tensor]
_plan: ContextVar[Plan | None] = ContextVar("hf_latent_plan", default=None)
# The compiler cannot read a `ContextVar`. A plan that is entered within compiled code stands here while it is traced.
_traced_plans: list[Plan | None] = []
# One entry for each plan that eager code has entered, in any thread. A backbone that was compiled in place must not
# run its graph under one, since the graph knows nothing of it.
_eager_plans: list[None] = []


class StopAtUpdate:
    """Stands in for a cache. It hands the layer's keys and values to `update`, and then ends the layer's work."""

    def __init__(self, cache: Cache, update: Callable[..., Any]) -> None:
        self._cache, self._update = cache, update

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def update(self, *args: Any, **kwargs: Any) -> None:
        self._update(*args, **kwargs)
        raise StopPass


class LayerHook:
    def __init__(self, layer: nn.Module, index: int) -> None:
        self.module = layer
        self.forward: Callable[..., Any] = layer.forward
        self.index = index
        # Some families return a tuple. The probe that checks a backbone records its length.
        self.extra_outputs: int | None = None
        # The linear layers that keys and values do not depend on. They are found when the layer is first skipped.
        self.spare_linears: set[nn.Linear] | None = None

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and _traced_plans:
            plan = _traced_plans[-1]
        else:
            plan = _plan.get() if _eager_plans else None
        if plan is None:
            return self.forward(hidden_states, *args, **kwargs)
        states = plan(LayerCall(self, args, kwargs), hidden_states)
        return states if self.extra_outputs is None else (states, *[None] * self.extra_outputs)


def install_hooks(layers: nn.ModuleList) -> None:
    for index, layer in enumerate(layers):
        if not isinstance(layer.forward, LayerHook):
            layer.forward = LayerHook(layer, index)


@contextmanager
def use_layer_plan(plan: Plan | None) -> Iterator[None]:
    if torch.compiler.is_dynamo_compiling():
        _traced_plans.append(plan)
        yield
        _traced_plans.pop()
        return
    token = _plan.set(plan)
    _eager_plans.append(None)
    try:
        yield
    finally:
        _eager_plans.pop()
        _plan.reset(token)


class Recorder:
    """A plan that runs every layer, and keeps the first one's input and each one's raw output."""

    def __init__(self) -> None:
        self.hidden_states: list[Tensor] = []

    @property
    def outputs(self) -> list[Tensor]:
        return self.hidden_states[1:]

    def __call__(self, call: LayerCall, states: Tensor) -> Tensor:
        self.hidden_states = [*(self.hidden_states or [states]), self.output_of(call, states)]
        return self.hidden_states[-1]

    def output_of(self, call: LayerCall, states: Tensor) -> Tensor:
        return call.run(states)

    def keep_last(self, positions: int) -> None:
        self.hidden_states = [states[:, -positions:] for states in self.hidden_states]


class LastOutputs:
    """A plan that keeps only the last layer's raw output, at the last `positions`."""

    states: Tensor

    def __init__(self, positions: int) -> None:
        self.positions = positions

    def __call__(self, call: LayerCall, states: Tensor) -> Tensor:
        states = call.run(states)
        self.states = states[:, -self.positions :]
        return states


def readout(backbone: PreTrainedModel, states: Tensor) -> Tensor:
    """Raw layer outputs `[..., D]` to logits `[..., V]`, through the family's own norm, head, scaling and caps."""
    return _after_layers(backbone, states, "logits")


def final_states(backbone: PreTrainedModel, states: Tensor) -> Tensor:
    """Raw layer outputs `[..., D]` through the family's own final norm."""
    return _after_layers(decoder_of(backbone), states, "last_hidden_state")


def _after_layers(model: PreTrainedModel, states: Tensor, name: str) -> Tensor:
    tokens = states.reshape(-1, 1, states.shape[-1])
    with use_layer_plan(lambda call, _: tokens):
        inputs = embedding_arguments(model, torch.zeros_like(tokens))
        # Without a cache, the mask code would wait for the device to look for packed sequences.
        output = model(**inputs, use_cache=True, return_dict=True)[name]
    return output.view(*states.shape[:-1], output.shape[-1])
