"""Latent reasoning and early exit for Hugging Face causal language models.

Importing the package registers its model with the Auto classes.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from .data import load_examples
from .model import ExitGate, LatentConfig, LatentForCausalLM, PMPSLatentSupervisor
from .version import __version__

# The trainers are imported at their first use, so that serving starts without them.
if TYPE_CHECKING:
    from .comparison import compare
    from .training import (
        ExitTrainer,
        ExitTrainingArguments,
        LatentGRPOConfig,
        LatentGRPOTrainer,
        LatentStates,
        LatentTrainer,
        LatentTrainingArguments,
        LossTerm,
    )

__all__ = [
    "ExitGate",
    "ExitTrainer",
    "ExitTrainingArguments",
    "LatentConfig",
    "LatentForCausalLM",
    "LatentGRPOConfig",
    "LatentGRPOTrainer",
    "LatentStates",
    "LatentTrainer",
    "LatentTrainingArguments",
    "LossTerm",
    "PMPSLatentSupervisor",
    "__version__",
    "compare",
    "load_examples",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".comparison" if name == "compare" else ".training", __name__), name)
