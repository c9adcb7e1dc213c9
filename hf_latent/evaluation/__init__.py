"""Scoring answers, calibrating exits, and showing what the latents do."""

from .predicting import Prediction, predict
from .scoring import is_correct

__all__ = ["Prediction", "is_correct", "predict"]
