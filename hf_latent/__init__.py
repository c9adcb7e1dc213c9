"""Latent reasoning and early exit for Hugging Face causal language models.

Importing the package registers its model with the Auto classes.
"""

import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .version import __version__

# The command imports torch only for a verb that needs it, so that its help and its version come at once.
_program = Path(next(iter(sys.argv), "")).stem
_is_command = _program == "hf-latent" or (_program == "-m" and __name__ in sys.orig_argv)
if TYPE_CHECKING or not _is_command:
    from .data import load_examples
    from .model import ExitGate, LatentConfig, LatentForCausalLM, PMPSLatentSupervisor
# The trainers are imported at their first use, so that serving starts without them.
if TYPE_CHECKING:
    from .comparison import compare
    from .training import (
        ExitTrainer,
        ExitTrainingArguments,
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
    "LatentStates",
    "LatentTrainer",
    "LatentTrainingArguments",
    "LossTerm",
    "PMPSLatentSupervisor",
    "__version__",
    "compare",
    "load_examples",
]


def __getattr__(name: str) -> Any:
    """A name or a subpackage that has not been imported yet."""
    if name in ("data", "model", "evaluation", "hub", "training"):
        return import_module(f".{name}", __name__)
    for folder in ("data", "model", "training", "comparison") if name in __all__ else ():
        if hasattr(module := import_module(f".{folder}", __name__), name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
