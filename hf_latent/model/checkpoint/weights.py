"""Reading and checking weights. A missing or misshapen weight, or a truncated file, is an error that names it."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

DIGEST_CHUNK = 1 << 18
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def stored_name(name: str) -> str:
    """A weight's name in a checkpoint: the same whether or not an adapter wraps its module."""
    return re.sub(r"\.(token_adapter\.base_layer|base_layer|original_module)(?=\.)", "", name)


def fingerprint(tensors: Iterable[Tensor]) -> int:
    """An exact sum of the weights' bits, blind to their order. Checkpoints without a digest are checked by it."""
    total = 0
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.element_size() > 1:
            bits = tensor.detach().reshape(-1).view(torch.int16 if tensor.element_size() == 2 else torch.int32)
            total += sum(int(part.sum(dtype=torch.int64)) for part in bits.split(1 << 20))
    return total % 2**53


def ordered_digest(weights: Mapping[str, Tensor]) -> str:
    """A hash of the weights' bits in the order of their names. Its sums are exact, so the device does not matter."""
    digest = hashlib.sha256()
    factors = torch.frombuffer(bytearray(hashlib.shake_128().digest(8 * DIGEST_CHUNK)), dtype=torch.int64)
    for _, tensor in sorted(weights.items()):
        if tensor.is_floating_point() and tensor.numel():
            factors = factors.to(tensor.device)
            bits = tensor.detach().reshape(-1).view(INTEGERS[tensor.element_size()])
            sums = [(part * factors[: len(part)]).sum() for part in bits.split(DIGEST_CHUNK)]
            digest.update(repr(torch.stack(sums).tolist()).encode())
    return digest.hexdigest()[:32]


def find_file(source: str, name: str, hub: Mapping[str, Any]) -> str | None:
    return cached_file(source, name, _raise_exceptions_for_missing_entries=False, **hub)


def read_weights(source: str, hub: Mapping[str, Any] | None = None) -> dict[str, Tensor]:
    """Every tensor of a checkpoint, memory-mapped."""
    names = [SAFE_WEIGHTS_NAME]
    if not find_file(source, SAFE_WEIGHTS_NAME, hub or {}) and (
        index := find_file(source, SAFE_WEIGHTS_INDEX_NAME, hub or {})
    ):
        names = sorted(set(json.loads(Path(index).read_text())["weight_map"].values()))
    weights = {}
    for name in names:
        path = find_file(source, name, hub or {})
        if path is None:
            raise OSError(f"{source} has no {name}; copy or download the checkpoint again")
        weights.update(read_safetensors(path))
    return weights


def read_safetensors(path: str | Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except SafetensorError as error:
        raise OSError(f"{path} is truncated or damaged ({error}); copy or download it again") from error


def check_weights(source: str, missing: Iterable[str], unexpected: Iterable[str], misshapen: Iterable[Any]) -> None:
    """`misshapen` holds a name, the stored shape and the expected one."""
    shapes = [f"{name} ({list(found)}, not {list(wanted)})" for name, found, wanted in misshapen]
    faults = {
        "lacks": list(missing),
        "has the wrong shape for": shapes,
        "has no place in the model for": list(unexpected),
    }
    if any(faults.values()):
        listed = "; ".join(f"{fault} {_some(names)}" for fault, names in faults.items() if names)
        raise ValueError(f"{source} {listed}. Its weights do not match its config")


def copy_weights(source: str, weights: Mapping[str, Tensor], targets: Mapping[str, Tensor]) -> None:
    """Fill every one of `targets`, or change nothing."""
    shapes = [(name, weights[name].shape, targets[name].shape) for name in weights.keys() & targets.keys()]
    misshapen = [entry for entry in shapes if entry[1] != entry[2]]
    check_weights(source, targets.keys() - weights.keys(), weights.keys() - targets.keys(), misshapen)
    with torch.no_grad():
        for name, target in targets.items():
            target.copy_(weights[name])


def _some(names: list[str], shown: int = 5) -> str:
    return ", ".join(sorted(names)[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
