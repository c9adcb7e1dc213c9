"""Whether an answer is right (`scorers`), by its `notation` and its `formulas`, and where it errs (`breakdown`)."""

from .scorers import Scorer, is_correct, load_scorer, token_f1

__all__ = ["Scorer", "is_correct", "load_scorer", "token_f1"]
