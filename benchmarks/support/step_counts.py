"""What a training step costs on a GPU, counted on any device: its passes, operations and waits for the device."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._inductor.codecache import PyCodeCache
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
# These only allocate, or rename what exists, so they launch no kernel.
FREE = {
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten._unsafe_view,
    aten.lift_fresh,
    aten.detach,
}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def _waits(func: Any, args: tuple[Any, ...]) -> bool:
    """Whether the host needs a value, or a shape that depends on one."""
    if func.overloadpacket in INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))


class _Counting(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        self.counts["operations"] += not (func.is_view or func.overloadpacket in FREE)
        self.counts["waits"] += _waits(func, args)
        return func(*args, **kwargs or {})


def count(step: Callable[[], Any], first_block: torch.nn.Module, is_compiled: bool = False) -> dict[str, int]:
    """`first_block` runs once in each pass through the layers. Of a compiled step, only the operations are counted."""
    if is_compiled:
        return {"operations": _compiled_operations(step)}
    counts, tolist = Counter({"passes": 0, "operations": 0, "waits": 0}), Tensor.tolist

    def counted_tolist(tensor: Tensor) -> Any:
        counts["waits"] += 1
        return tolist(tensor)

    with (
        first_block.register_forward_hook(lambda *_: counts.update(["passes"])),
        mock.patch.object(Tensor, "tolist", counted_tolist),
        _Counting(counts),
    ):
        step()
    return dict(counts)


def _compiled_operations(step: Callable[[], Any]) -> int:
    """Inductor's own kernels, and the operations that it or the eager passes dispatch."""
    counts: Counter[str] = Counter()
    modules = [module for module in PyCodeCache.modules if hasattr(module, "call")]

    def counted(kernel: Any) -> Any:
        return lambda *args: counts.update(["operations"]) or kernel(*args)

    with ExitStack() as stack:
        for module in modules:
            for name in [name for name in vars(module) if name.startswith("cpp_fused")]:
                stack.enter_context(mock.patch.object(module, name, counted(getattr(module, name))))
        if not any(name.startswith("cpp_fused") for module in modules for name in vars(module)):
            raise RuntimeError("a compiled step is counted on a CPU, after Inductor has compiled it")
        with _Counting(counts):
            step()
    return counts["operations"]
