"""Writing a skipped layer's keys and values, without the projections that only its queries need."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from .backbone_layers import LayerCall, StopAtUpdate, StopPass
from .backbone_linears import Shortcut, hook_linears, use_linear_shortcut


def write_keys_and_values(call: LayerCall, states: Tensor) -> None:
    if call.hook.spare_linears is None:
        call.hook.spare_linears = _find_spare_linears(call, states)
    with use_linear_shortcut(_filling(call.hook.spare_linears.__contains__, 0.0)):
        call.write_cache(states)


def _filling(is_chosen: Callable[[nn.Linear], bool], value: float) -> Shortcut:
    return lambda linear, x: x.new_full((*x.shape[:-1], linear.out_features), value) if is_chosen(linear) else None


def _find_spare_linears(call: LayerCall, states: Tensor) -> set[nn.Linear]:
    """Those that run before the cache is written, and whose output can be NaN without changing what is written."""
    hook_linears(call.hook.module.modules())

    def written(shortcut: Shortcut) -> list[Tensor]:
        arguments: list[Any] = []
        proxy = StopAtUpdate(call.cache, lambda *args, **kwargs: arguments.extend([*args, *kwargs.values()]))
        with use_linear_shortcut(shortcut), suppress(StopPass):
            call.with_cache(proxy).run(states)
        return [value for value in arguments if isinstance(value, Tensor)]

    used: list[nn.Linear] = []
    expected = written(lambda linear, _: used.append(linear))

    def is_spare(linear: nn.Linear) -> bool:
        poisoned = written(_filling(lambda other: other is linear, torch.nan))
        return all(torch.equal(*pair) for pair in zip(expected, poisoned, strict=True))

    return set(filter(is_spare, used)) if expected else set()
