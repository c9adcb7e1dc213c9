"""Training: a row goes through the collator and one forward into named loss terms, which the trainer weighs."""

from .arguments import LatentTrainingArguments
from .exit_trainer import ExitTrainer, ExitTrainingArguments
from .grpo.config import LatentGRPOConfig
from .grpo.trainer import LatentGRPOTrainer
from .step.states import LatentStates
from .step.terms import LossTerm
from .trainer import LatentTrainer

__all__ = [
    "ExitTrainer",
    "ExitTrainingArguments",
    "LatentGRPOConfig",
    "LatentGRPOTrainer",
    "LatentStates",
    "LatentTrainer",
    "LatentTrainingArguments",
    "LossTerm",
]
