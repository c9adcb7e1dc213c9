"""The plan for a training pass: record each layer's output, leave padding out, and checkpoint on request."""

import copy
import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from ..model.layers import LayerCall
from ..model.thinking import fork_layer

# Below this share of padding, gathering the real tokens costs more than it saves.
MIN_PADDING = 0.1
FEED_FORWARD = re.compile(r"(MLP|SparseMoeBlock)$")


def _tokenwise_modules(module: nn.Module) -> Iterator[nn.Module]:
    """The largest parts of a layer that treat each token alone. Attention itself stays padded, and the family's own."""
    for child in module.children():
        if isinstance(child, nn.Linear | Conv1D | BaseTunerLayer) or FEED_FORWARD.search(type(child).__name__):
            yield child
        else:
            yield from _tokenwise_modules(child)


class _Packer:
    """Hooks that give a module only the real tokens, and put zeros where the padding was."""

    def __init__(self, valid: Tensor, real: Tensor) -> None:
        self.shape, self.real = valid.shape, real
        self.packed: set[nn.Module] = set()
        self.last: tuple[Tensor, Tensor] | None = None

    def pack(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs or len(args) != 1 or args[0].ndim != 3 or args[0].shape[:2] != self.shape:
            return None
        # Queries, keys and values share one input, and so one gathered copy.
        if self.last is None or self.last[0] is not args[0]:
            self.last = args[0], args[0].flatten(0, 1).index_select(0, self.real.to(args[0].device))[None]
        self.packed.add(module)
        return (self.last[1],), kwargs

    def unpack(self, module: nn.Module, args: Any, output: Any) -> Any:
        if module not in self.packed:
            return None
        self.packed.remove(module)
        tokens = output if isinstance(output, Tensor) else output[0]
        tokens = tokens.flatten(0, -2)
        spread = tokens.new_zeros(self.shape.numel(), tokens.shape[-1]).index_put_(
            (self.real.to(tokens.device),), tokens
        )
        spread = spread.unflatten(0, self.shape)
        return spread if isinstance(output, Tensor) else (spread, *output[1:])


class LayerPass:
    def __init__(self, checkpoints: bool, valid: Tensor | None = None) -> None:
        self.checkpoints, self.valid = checkpoints, valid
        self.outputs: list[Tensor] = []
        self.real = None
        if valid is not None:
            real = valid.flatten().nonzero()[:, 0]
            self.real = real if 0 < len(real) < (1 - MIN_PADDING) * valid.numel() else None

    def __call__(self, call: LayerCall, states: Tensor) -> Tensor:
        self.outputs.append(self._checkpointed(call, states) if self.checkpoints else self._run(call, states))
        return self.outputs[-1]

    def _run(self, call: LayerCall, states: Tensor) -> Tensor:
        if self.valid is None or self.real is None:
            return call.run(states)
        packer = _Packer(self.valid, self.real)
        with ExitStack() as hooks:
            for module in _tokenwise_modules(call.hook.module):
                hooks.enter_context(module.register_forward_pre_hook(packer.pack, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(packer.unpack, prepend=True))
            return call.run(states)

    def _checkpointed(self, call: LayerCall, states: Tensor) -> Tensor:
        """The second run must see this layer's cache as the first did, and must not append to the live one."""
        before, calls = _snapshot(call.cache, call.layer), [call]

        def run(states: Tensor) -> Tensor:
            return self._run(calls.pop() if calls else call.with_cache(_snapshot(before, call.layer)), states)

        return checkpoint(run, states, use_reentrant=False)


def _snapshot(cache: Any, index: int) -> Any:
    snapshot = copy.copy(cache)
    snapshot.layers = [fork_layer(layer) if i == index else layer for i, layer in enumerate(cache.layers)]
    return snapshot
