"""Training: a row goes through the collator and one forward into named loss terms, which the trainer weighs."""

from .arguments import LatentTrainingArguments
from .states import LatentStates
from .terms import LossTerm
from .trainer import LatentTrainer

__all__ = ["LatentStates", "LatentTrainer", "LatentTrainingArguments", "LossTerm"]
