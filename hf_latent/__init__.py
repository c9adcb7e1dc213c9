"""Latent reasoning and early exit for Hugging Face causal language models.

Importing the package registers its model with the Auto classes.
"""

from .data import load_examples
from .model import ExitGate, LatentConfig, LatentForCausalLM, PMPSLatentSupervisor
from .training import LatentStates, LatentTrainer, LatentTrainingArguments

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
