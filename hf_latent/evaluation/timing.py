"""Timing the answers of several models against one another."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..model import LatentForCausalLM
from .predicting import Prediction, predict


def predict_in_turns(
    models: Mapping[str, LatentForCausalLM], rows: Sequence[Mapping[str, Any]]
) -> dict[str, list[Prediction]]:
    """Each model's answers at batch 1, after a warm-up. They take turns on each row, so drift slows them all alike."""
    for model in models.values():
        predict(model, rows[:1], 1)
    turns = [{name: predict(model, [row], 1)[0] for name, model in models.items()} for row in rows]
    return {name: [turn[name] for turn in turns] for name in models}
