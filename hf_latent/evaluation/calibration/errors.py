"""Choosing the confidence below which an answer is `unsure`, so that the others provably have few errors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ...data.holdout import question_groups
from ...model import LatentConfig, LatentForCausalLM
from ..controls import Predict
from ..predicting import predict, score_all
from ..risk import learn_then_test, rows_needed
from ..scoring import Scorer, is_correct
from .thresholds import check_options

# The shares of the answers that a threshold may keep. They are fixed before any answer is scored.
COVERAGES = (1.0, 0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.25, 0.1)
# A reply whose latents ran out has a confidence of 0, and none has more than 1.
ABOVE_ZERO, ALL_UNSURE = 1e-30, math.nextafter(1, 2)


class ErrorTrial(NamedTuple):
    unsure_below: float
    coverage: float  # the share of the answers that are not unsure
    error_rate: float  # among those
    holds: bool


@dataclass
class ErrorBound:
    max_error_rate: float
    confidence: float
    rows: int
    trials: list[ErrorTrial]
    chosen: ErrorTrial

    def apply(self, config: LatentConfig) -> None:
        """Store the threshold in a `LatentConfig`."""
        promise = {"max_error_rate": self.max_error_rate, "confidence": self.confidence, "rows": self.rows}
        config.error_bound = promise | {name: getattr(self.chosen, name) for name in ErrorTrial._fields[:3]}


def check_error_rows(count: int, max_error_rate: float, confidence: float) -> None:
    if not 0 < max_error_rate < 1:
        raise ValueError(f"max_error_rate is {max_error_rate}, but must be a share between 0 and 1, such as 0.05")
    if count < (needed := rows_needed(max_error_rate, confidence, len(COVERAGES))):
        raise ValueError(
            f"{count} rows cannot show an error rate under {max_error_rate:g} with {confidence:.0%} confidence, even "
            f"if every answer is right; give {needed} or more, or raise max_error_rate"
        )


def bound_errors(
    confidences: Sequence[float], scores: Sequence[float], max_error_rate: float, confidence: float = 0.95
) -> ErrorBound:
    """Each threshold lies just above one answer's confidence. Given that, those over it are an independent sample."""
    check_error_rows(count := len(scores), max_error_rate, confidence)
    ordered = [*sorted(confidences, reverse=True), 0.0]
    thresholds = [max(math.nextafter(ordered[round(share * count)], 2), ABOVE_ZERO) for share in COVERAGES]

    def errors(threshold: float) -> list[float] | None:
        return [1 - score for own, score in zip(confidences, scores, strict=True) if own >= threshold] or None

    verdicts = learn_then_test([[threshold] for threshold in thresholds], errors, max_error_rate, confidence)
    trials = [ErrorTrial(at, len(errors(at) or ()) / count, found.risk, found.holds) for at, found in verdicts.items()]
    chosen = next((trial for trial in trials if trial.holds), ErrorTrial(ALL_UNSURE, 0.0, 0.0, True))
    return ErrorBound(max_error_rate, confidence, count, trials, chosen)


def distinct_questions(rows: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """A question that is asked again, or a second turn of one conversation, is no new evidence."""
    return [rows[group[0]] for group in question_groups(rows)]


def measure_errors(
    answer: Predict, rows: Sequence[Mapping[str, Any]], max_error_rate: float, confidence: float, scorer: Scorer
) -> ErrorBound:
    check_error_rows(len(rows := distinct_questions(rows)), max_error_rate, confidence)
    found = answer(rows, progress="answering", do_sample=False)
    return bound_errors([one.confidence for one in found], score_all(scorer, found, rows), max_error_rate, confidence)


def calibrate_errors(
    model: LatentForCausalLM,
    rows: Sequence[Mapping[str, Any]],
    max_error_rate: float = 0.05,
    confidence: float = 0.95,
    *,
    scorer: Scorer = is_correct,
    batch_size: int = 16,
    **options: Any,
) -> ErrorBound:
    """Find the lowest threshold for `Prediction.unsure` that keeps a promise, under greedy decoding.

    Args:
        model: It is not changed.
        rows: With a `prompt` and a `completion`, like those that the model will get, and not trained on.
        max_error_rate, confidence: With probability `confidence`, at most `max_error_rate` of the answers that are not
            unsure are wrong. If no threshold can promise that, every answer is unsure.
        scorer: An error is 1 minus `scorer(answer, completion)`.
        batch_size, **options: As for `predict`.

    Returns:
        An `ErrorBound`, whose `apply(config)` stores the choice.
    """
    check_options(options)
    answer = partial(predict, model, batch_size=batch_size, **options)
    return measure_errors(answer, rows, max_error_rate, confidence, scorer)
