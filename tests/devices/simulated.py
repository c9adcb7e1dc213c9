"""`install()` adds the device "sim": CPU memory under another name, with CUDA's rules on mixing devices.

A process cannot remove it again. Code that asks for "cuda" by name does not take it for one.
"""

import os
from contextlib import nullcontext
from functools import partial, reduce
from types import SimpleNamespace

import torch
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME, KEY = "sim", "PrivateUse1"
CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"}
LIBRARY = torch.library.Library("aten", "IMPL")


def is_simulated(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def as_cpu(value):
    """The same memory as a CPU tensor."""
    if not is_simulated(value):
        return value
    view = torch.empty(0, dtype=value.dtype, device="cpu")
    return view.set_(value.untyped_storage().memory, value.storage_offset(), value.shape, value.stride())


def as_simulated(source, target=None):
    """Point `target`, or a new tensor, at the memory of the CPU tensor `source`."""
    target = torch._C._acc.create_empty_tensor((0,), source.dtype) if target is None else target
    memory = source.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(NAME, 0), memory.nbytes())
    storage.memory = memory
    layout = source.storage_offset(), source.shape, source.stride()
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(CPU, target, storage, *layout)


def refuse_cpu_inputs(op, args, kwargs):
    """CUDA lets in only indices, and scalars of pointwise operations."""
    name = op.overloadpacket.__name__
    takes_scalars = torch.Tag.pointwise in op.tags or name in INDEXING or "fill" in name or "_foreach" in name
    for value in pytree.tree_leaves((args[:1] + args[2:] if name in INDEXING else args, kwargs)):
        is_stray = isinstance(value, torch.Tensor) and value.is_cpu and (value.ndim or not takes_scalars)
        if is_stray or isinstance(value, torch.Generator):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got one on the CPU")


def run_on_cpu(op, *args, **kwargs):
    refuse_cpu_inputs(op, args, kwargs)
    leaves, shape = pytree.tree_flatten((args, kwargs))
    views = list(map(as_cpu, leaves))
    cpu_args, cpu_kwargs = pytree.tree_unflatten(views, shape)
    if "device" in cpu_kwargs:
        cpu_kwargs["device"] = "cpu"
    # The dispatcher hands a scalar tensor over as a number, which belongs to another overload.
    wanted = (str(argument.type) == "Tensor" for argument in op._schema.arguments)
    is_unwrapped = any(wants and not torch.is_tensor(value) for wants, value in zip(wanted, args, strict=False))
    result = (op.overloadpacket if is_unwrapped else op)(*cpu_args, **cpu_kwargs)

    def relabelled(output):
        given = next((leaf for leaf, view in zip(leaves, views, strict=True) if view is output), None)
        is_in_place = given is not None and (given.data_ptr(), given.shape) == (output.data_ptr(), output.shape)
        return given if is_in_place else as_simulated(output, given)

    return pytree.tree_map_only(torch.Tensor, relabelled, result)


def copy_between(source, target, non_blocking=False):
    as_cpu(target).copy_(as_cpu(source))
    return target


def clone_storage(storage, stock=torch.UntypedStorage.clone):
    if storage.device.type != NAME:
        return stock(storage)
    return as_simulated(torch.empty(0, dtype=torch.uint8).set_(stock(storage.memory))).untyped_storage()


def install():
    os.environ.update(USE_HUB_KERNELS="0", ACCELERATE_TORCH_DEVICE=f"{NAME}:0")
    answers = {"is_available": True, "is_initialized": True, "_is_in_bad_fork": False, "device": nullcontext()}
    answers |= {"device_count": 1, "current_device": 0, "get_amp_supported_dtype": [torch.bfloat16]}
    answers |= dict.fromkeys(["manual_seed_all", "set_device", "set_rng_state", "synchronize", "empty_cache"])
    answers["get_rng_state"] = torch.get_rng_state()
    functions = {name: lambda *args, answer=answer, **kwargs: answer for name, answer in answers.items()}
    _setup_privateuseone_for_python_backend(NAME, SimpleNamespace(**functions))
    LIBRARY.impl("_copy_from", copy_between, KEY)
    for name in torch._C._dispatch_get_all_op_names():
        has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
        if not name.startswith("aten::") or not has("CPU") or has("CompositeImplicitAutograd"):
            continue
        packet, overload = [*name.removeprefix("aten::").split("."), "default"][:2]
        op = reduce(lambda owner, part: getattr(owner, part, None), (packet, overload), torch.ops.aten)
        if op is not None and packet not in ("copy_", "_fused_sdp_choice"):
            LIBRARY.impl(
                op, partial(op.redispatch, CPU) if op.is_view or packet == "set_" else partial(run_on_cpu, op), KEY
            )
    # Both would ask for an allocator, which the device lacks.
    torch.accelerator.empty_cache = torch.accelerator.memory.empty_cache = lambda: None
    torch.UntypedStorage.clone = clone_storage
