"""Calibrating a model's exit and halting thresholds."""
