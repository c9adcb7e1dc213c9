"""Scoring answers, calibrating exits, and showing what the latents do."""

from .auto_calibration import calibrate_auto
from .calibration.errors import calibrate_errors
from .calibration.familiarity import record_familiar
from .calibration.thresholds import calibrate
from .choices import predict_choices
from .controls import predict_controls
from .predicting import Prediction, predict
from .scoring import is_correct
from .summary import summarize

__all__ = [
    "Prediction",
    "calibrate",
    "calibrate_auto",
    "calibrate_errors",
    "is_correct",
    "predict",
    "predict_choices",
    "predict_controls",
    "record_familiar",
    "summarize",
]
