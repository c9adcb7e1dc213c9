"""Calibrating a model's exit and halting thresholds."""

from .budgeted_answers import ThresholdChoice
from .thresholds import (
    MOST_EVALUATIONS,
    Calibration,
    Trial,
    calibrate,
    check_options,
    check_rows,
    describe,
    threshold_sequences,
)

__all__ = [
    "MOST_EVALUATIONS",
    "Calibration",
    "ThresholdChoice",
    "Trial",
    "calibrate",
    "check_options",
    "check_rows",
    "describe",
    "threshold_sequences",
]
