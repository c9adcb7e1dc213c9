"""Leaving padding out of a layer's work, while the layer's own code still sees a padded batch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from ..tensor_ops import first_true

# Below this share of padding, gathering the real tokens costs more than it saves.
MIN_PADDING = 0.1
# Below this many query-key pairs per row, so does attending row by row.
MIN_PAIRS = 64 * 64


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


class _AttentionByRow(TorchFunctionMode):
    """Runs masked SDPA on each row's real queries and the keys that they can see. For CPUs; GPUs prefer one call."""

    def __init__(self, valid: Tensor) -> None:
        super().__init__()
        self.valid = valid

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        mask = (
            kwargs.get("attn_mask") if func is nn.functional.scaled_dot_product_attention and len(args) == 3 else None
        )
        if mask is None or mask.shape[2] != self.valid.shape[1] or mask[0, 0].numel() < MIN_PAIRS:
            return func(*args, **kwargs)
        mask = mask.expand(len(self.valid), -1, -1, -1)
        rows = []
        for query, key, value, allowed, valid in zip(*(x.split(1) for x in (*args, mask)), self.valid, strict=True):
            queries = _span(valid)
            visible = allowed if allowed.dtype == torch.bool else allowed > torch.finfo(allowed.dtype).min
            keys = _span(visible[0, :, queries].flatten(0, 1).any(0))
            options = kwargs | {"attn_mask": allowed[..., queries, keys]}
            output = func(query[..., queries, :], key[..., keys, :], value[..., keys, :], **options)
            rows.append(nn.functional.pad(output, (0, 0, queries.start, len(valid) - queries.stop)))
        return torch.cat(rows)


def _span(flags: Tensor) -> slice:
    """From the first true flag to the last; one position if there is none."""
    positions = flags.nonzero()[:, 0].tolist() or [0]
    return slice(positions[0], positions[-1] + 1)


class Padding:
    """The padding of one pass: `count` of the positions in `valid` `[B, T]`."""

    def __init__(self, valid: Tensor, count: int, packs: bool, attends_by_row: bool) -> None:
        self.valid, is_worthwhile = valid, MIN_PADDING * valid.numel() < count < valid.numel()
        self.real = first_true(valid, valid.numel() - count) if packs and is_worthwhile else None
        self.attends_by_row = attends_by_row and is_worthwhile

    @contextmanager
    def left_out(self, layer: nn.Module, width: int) -> Iterator[None]:
        with ExitStack() as stack:
            if self.real is not None:
                packer = _Packer(self.valid, self.real)
                for module in _candidates(layer, width):
                    stack.enter_context(module.register_forward_pre_hook(packer.pack, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(packer.unpack, prepend=True))
            if self.attends_by_row:
                stack.enter_context(_AttentionByRow(self.valid))
            yield
