"""Accuracy with its interval, and the mean cost of an answer."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import Any

from .predicting import Prediction
from .scoring import Scorer

COVERAGES = (1.0, 0.9, 0.75, 0.5, 0.25)


def interval(mean: float, count: float) -> tuple[float, float]:
    """Wilson's 95% interval. For scores between 0 and 1 it errs on the wide side."""
    z = NormalDist().inv_cdf(0.975)
    centre, spread = mean + z * z / (2 * count), z * math.sqrt(mean * (1 - mean) / count + (z / (2 * count)) ** 2)
    scale = 1 + z * z / count
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def costs(predictions: Sequence[Prediction]) -> dict[str, float]:
    latent_depths = [depth for prediction in predictions for depth in prediction.latent_depths]
    tokens = sum(prediction.thought_tokens for prediction in predictions)
    return {
        **({"latent_depth": fmean(latent_depths)} if latent_depths else {}),
        **({"tokens_per_latent": tokens / sum(prediction.latents for prediction in predictions)} if tokens else {}),
        "latents": fmean(prediction.latents for prediction in predictions),
        "written_tokens": fmean(len(prediction.token_ids) for prediction in predictions),
        "depth": fmean(depth for prediction in predictions for depth in prediction.exit_depths),
        "seconds": fmean(prediction.seconds for prediction in predictions),
    }


def by_coverage(predictions: Sequence[Prediction], scores: Sequence[float]) -> list[dict[str, float]]:
    """The accuracy of each of `COVERAGES` of the answers, the most confident first. Equal ones stay together."""
    ordered, points = sorted((prediction.confidence for prediction in predictions), reverse=True), []
    for least in (ordered[math.ceil(share * len(ordered)) - 1] for share in COVERAGES):
        kept = [score for one, score in zip(predictions, scores, strict=True) if one.confidence >= least]
        points.append({"coverage": len(kept) / len(scores), "accuracy": fmean(kept), "least_confidence": least})
    return points


def summarize(predictions: Sequence[Prediction], scores: Sequence[float]) -> dict[str, Any]:
    """A row of `eval`'s table.

    Args:
        predictions: One for each question.
        scores: Each one's score, from 0 to 1.

    Returns:
        The rows, the accuracy with its 95% interval, the mean costs, how many answers were cut off, unsure
        and unfamiliar, and the accuracy `by_coverage`. With `reasoning="auto"`, also the share that wrote a chain.
    """
    accuracy = fmean(scores)
    return {
        "rows": len(scores),
        "accuracy": accuracy,
        "interval": interval(accuracy, len(scores)),
        **costs(predictions),
        **{name: sum(getattr(one, name) for one in predictions) for name in ("cut_off", "unfamiliar")},
        "unsure": None if predictions[0].unsure is None else sum(bool(one.unsure) for one in predictions),
        "by_coverage": by_coverage(predictions, scores),
        **(
            {}
            if predictions[0].used_chain is None
            else {"used_chain": fmean(bool(prediction.used_chain) for prediction in predictions)}
        ),
    }


def majority_baseline(references: Sequence[str], scorer: Scorer) -> dict[str, Any]:
    """The most frequent reference, and the accuracy of always giving it."""
    counts = Counter(references)
    answer = counts.most_common(1)[0][0]
    accuracy = sum(count * float(scorer(answer, reference)) for reference, count in counts.items()) / len(references)
    return {"answer": answer, "accuracy": accuracy}
