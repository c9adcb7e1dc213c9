"""Latent reasoning and early exit for Hugging Face causal language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .data import load_examples
    from .model import ExitGate, LatentConfig, LatentForCausalLM, PMPSLatentSupervisor
    from .training import LatentStates, LatentTrainer, LatentTrainingArguments

# Imported on first use, so that reading data or asking for help does not wait for torch.
_HOMES = {
    "data": ("load_examples",),
    "model": ("ExitGate", "LatentConfig", "LatentForCausalLM", "PMPSLatentSupervisor"),
    "training": ("LatentStates", "LatentTrainer", "LatentTrainingArguments"),
}
__all__ = [
    "ExitGate",
    "LatentConfig",
    "LatentForCausalLM",
    "LatentStates",
    "LatentTrainer",
    "LatentTrainingArguments",
    "PMPSLatentSupervisor",
    "load_examples",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f".{home}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
