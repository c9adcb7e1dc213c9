"""Leaving padding out of a layer's work, while the layer's own code still sees a padded batch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..tensor_ops import first_true

# Below this share of padding, gathering the real tokens costs more than it saves.
MIN_PADDING = 0.1


def _candidates(module: nn.Module, width: int, depth: int = 0) -> Iterator[nn.Module]:
    """A layer's blocks, and the linear layers within them.

    One that is called with nothing but the states has no mask, cache or positions, and so treats each token alone.
    """
    for child in module.children():
        is_linear = isinstance(child, nn.Linear | Conv1D) or hasattr(child, "base_layer")  # LoRA's wrappers
        # Grouped keys and values are too narrow for packing to pay.
        if is_linear and 2 * getattr(child, "out_features", width) <= width == getattr(child, "in_features", None):
            continue
        if is_linear or (depth == 0 and any(weight.ndim > 1 for weight in child.parameters())):
            yield child
        if not is_linear:
            yield from _candidates(child, width, depth + 1)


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
        spread = tokens.new_zeros(self.shape.numel(), tokens.shape[-1]).index_copy_(
            0, self.real.to(tokens.device), tokens
        )
        spread = spread.unflatten(0, self.shape)
        return spread if isinstance(output, Tensor) else (spread, *output[1:])


class Padding:
    """The padding of one pass: `count` of the positions in `valid` `[B, T]`."""

    def __init__(self, valid: Tensor, count: int) -> None:
        self.valid, is_worthwhile = valid, MIN_PADDING * valid.numel() < count < valid.numel()
        self.real = first_true(valid, valid.numel() - count) if is_worthwhile else None

    @contextmanager
    def left_out(self, layer: nn.Module, width: int) -> Iterator[None]:
        with ExitStack() as stack:
            if self.real is not None:
                packer = _Packer(self.valid, self.real)
                for module in _candidates(layer, width):
                    stack.enter_context(module.register_forward_pre_hook(packer.pack, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(packer.unpack, prepend=True))
            yield
