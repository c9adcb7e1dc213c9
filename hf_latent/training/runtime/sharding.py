"""FSDP2, applied with torch's own `fully_shard`, the same way on every kind of device.

Accelerate's wrapping does not fit: it puts the final norm and the head in a group that latent passes enter and never
leave, and on a CPU it silently runs DDP. Here the units are the blocks inside each layer, so that `readout`, which
calls the layers but none of their blocks, needs no communication.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import TrainingArguments

from ...model import LatentForCausalLM
from ...model.backbone.structure import decoder_layers

LAUNCH_FLAG = "ACCELERATE_USE_FSDP"


def _setting(args: TrainingArguments, name: str, default: str) -> str:
    """From the arguments' `fsdp_config`, else from the file given to `accelerate launch`."""
    return str((args.fsdp_config or {}).get(name, os.environ.get(f"FSDP_{name.upper()}", default))).lower()


def wants_sharding(args: TrainingArguments) -> bool:
    if not args.fsdp and os.environ.get(LAUNCH_FLAG, "").lower() != "true":
        return False
    refused = {
        "it needs more than one process; start it with accelerate launch": args.world_size < 2,
        "only version 2 is supported; set fsdp_version: 2": _setting(args, "version", "2") != "2",
        "use_muon is not supported; use DDP": args.use_muon,
        "torch_compile is not supported; use DDP": args.torch_compile,
        "fp16 is not supported; use bf16": args.mixed_precision == "fp16",
        **{
            f"fsdp_{name} is not supported; {remedy}": _setting(args, name, "false") == "true"
            for name, remedy in (
                ("offload_params", "set it to false"),
                ("cpu_offload", "set it to false"),
                ("cpu_ram_efficient_loading", "set it to false"),
                ("activation_checkpointing", "pass the trainer's own activation_checkpointing"),
            )
        },
    }
    for reason, holds in refused.items():
        if holds:
            raise ValueError(f"cannot shard with FSDP: {reason}")
    return True


@contextmanager
def hidden_from_accelerate(args: TrainingArguments) -> Iterator[None]:
    flag, plugin, args.fsdp_plugin_args = os.environ.pop(LAUNCH_FLAG, None), args.fsdp_plugin_args, None
    try:
        yield
    finally:
        args.fsdp_plugin_args = plugin
        if flag is not None:
            os.environ[LAUNCH_FLAG] = flag


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _blocks(child)
        elif any(weight.ndim > 1 for weight in child.parameters()):
            yield child


def shard(model: LatentForCausalLM, args: TrainingArguments) -> None:
    if model.is_sharded:
        return
    if getattr(model.backbone, "is_quantized", False):
        raise ValueError("cannot shard a quantized base with FSDP; use DDP")
    # Each rank drew its own starting weights. One tensor at a time, since the whole model may not fit on a device.
    for tensor in model.state_dict().values():
        shared = tensor.to(args.device).contiguous()
        dist.broadcast(shared, src=0)
        tensor.copy_(shared)
    mesh = init_device_mesh(args.device.type, (args.world_size,))
    frees_after_forward = _setting(args, "reshard_after_forward", "false") == "true"
    for layer in decoder_layers(model.backbone):
        for block in _blocks(layer):
            fully_shard(block, mesh=mesh, reshard_after_forward=frees_after_forward)
    fully_shard(model, mesh=mesh, reshard_after_forward=False)
    model.is_sharded = True


def reshard(model: nn.Module) -> None:
    """Free the gathered weights that a pass without a backward leaves behind."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def gather_full_tensor(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gathered(state: dict[str, Tensor], keep: bool) -> dict[str, Tensor]:
    """Full tensors on the CPU, for the rank that keeps them. Every rank must call this."""
    return {
        name: tensor.to("cpu", copy=True)
        for name, tensor in ((name, gather_full_tensor(part)) for name, part in state.items())
        if keep
    }


def shaped_like(weights: dict[str, Tensor], targets: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each of `weights`, cut to this rank's shard where its target is sharded."""
    cut = {
        name: distribute_tensor(weights[name], target.device_mesh, target.placements, src_data_rank=None)
        for name, target in targets.items()
        if name in weights and isinstance(target, DTensor) and weights[name].shape == target.shape
    }
    return weights | cut
