"""`chunk_threshold` as a curve of accuracy against time, and the point on it to use."""

from collections.abc import Mapping
from typing import Any

from ..evaluation.chunk_thresholds import THRESHOLDS
from ..evaluation.paired import paired_difference
from ..model import LatentConfig
from ..model.latents.options import ReasoningOptions
from .recommendation import Scores, in_points


def thresholds_of(config: LatentConfig) -> tuple[list[float], float]:
    """The points of a model's curve, and the one among them that it answers at. Other kinds of latents have none."""
    own = ReasoningOptions.resolve(config, {}).chunk_threshold
    return sorted({*THRESHOLDS, own}) if config.is_readable else [], own


def recommend_point(
    points: Mapping[float, dict[str, Any]],
    scores: Mapping[float, list[float]],
    others: Scores,
    own: float,
    margin: float,
) -> dict[str, Any]:
    """The fastest point that is shown to be within `margin` of the rest and of the `others`; else the model's own."""
    rivals = [*scores.values(), *others.values()]
    safe = [
        threshold
        for threshold, found in scores.items()
        if all(rival is found or paired_difference(rival, found).high <= margin for rival in rivals)
    ]
    chosen = min(safe, key=lambda threshold: points[threshold]["latency"]["median"], default=own)
    point, within = points[chosen], f"within {in_points(margin)} of the best"
    reason = f"No chunk_threshold is shown to be {within}, so keep the latent model's own, {own:g}."
    if safe:
        whose = "which is its own" if chosen == own else f"and not its own {own:g}"
        reason = (
            f"Run the latent model at chunk_threshold={chosen:g}, {whose}: the fastest that is shown to be {within}, "
            f"at {point['accuracy']:.1%} and {point['speed']:.1f}× the chain's speed."
        )
    curve = [{"chunk_threshold": threshold} | found for threshold, found in points.items()]
    return {"own": own, "recommended": chosen, "is_shown": bool(safe), "reason": reason, "points": curve}
