"""Accuracy with its interval, and the mean cost of an answer."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import Any

from .predicting import Prediction


def interval(mean: float, count: int) -> tuple[float, float]:
    """Wilson's 95% interval. For scores between 0 and 1 it errs on the wide side."""
    z = NormalDist().inv_cdf(0.975)
    centre, spread = mean + z * z / (2 * count), z * math.sqrt(mean * (1 - mean) / count + (z / (2 * count)) ** 2)
    scale = 1 + z * z / count
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def costs(predictions: Sequence[Prediction]) -> dict[str, float]:
    return {
        "latents": fmean(one.latents for one in predictions),
        "written_tokens": fmean(len(one.token_ids) for one in predictions),
        "depth": fmean(depth for one in predictions for depth in one.exit_depths),
        "seconds": fmean(one.seconds for one in predictions),
    }


def summarize(predictions: Sequence[Prediction], scores: Sequence[float]) -> dict[str, Any]:
    accuracy = fmean(scores)
    return {
        "rows": len(scores),
        "accuracy": accuracy,
        "interval": interval(accuracy, len(scores)),
        **costs(predictions),
        "cut_off": sum(one.cut_off for one in predictions),
    }
