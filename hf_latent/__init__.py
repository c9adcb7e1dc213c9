"""Latent reasoning and early exit for Hugging Face causal language models.

Importing the package registers its model with the Auto classes.
"""

from .data import load_examples
from .model import ExitGate, LatentConfig, LatentForCausalLM, PMPSLatentSupervisor
from .training import LatentStates, LatentTrainer, LatentTrainingArguments
from .version import __version__

__all__ = [
    "ExitGate",
    "LatentConfig",
    "LatentForCausalLM",
    "LatentStates",
    "LatentTrainer",
    "LatentTrainingArguments",
    "PMPSLatentSupervisor",
    "__version__",
    "load_examples",
]
