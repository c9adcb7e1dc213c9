"""The difference between two models' accuracies on the same rows, with an interval that holds at any sample size."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
DRAWS = 20_000


class Difference(NamedTuple):
    """Each end of the interval is wrong at most half of `1 - CONFIDENCE` of the time."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, entry: Mapping[str, Any]) -> "Difference":
        """From an entry of a report."""
        return cls(entry["mean"], entry["low"], entry["high"])

    def __str__(self) -> str:
        return f"{100 * self.mean:+.1f} points ({100 * self.low:+.1f} to {100 * self.high:+.1f})"


def by_group(scores: Sequence[float], groups: Sequence[Sequence[int]]) -> list[float]:
    """One score for each group of rows."""
    return [fmean(scores[index] for index in group) for group in groups]


def effective_rows(groups: Sequence[Sequence[int]]) -> float:
    """How many independent rows a mean over all rows is worth, if each group's rows always agree (Kish 1965)."""
    return sum(map(len, groups)) ** 2 / sum(len(group) ** 2 for group in groups)


def paired_difference(scores: Sequence[float], others: Sequence[float], repeats: float = 1) -> Difference:
    """`scores` minus `others`, each from 0 to 1. With `repeats`, as if these shares held on that many times the rows.

    The ends are Gaffke's bounds (Gaffke 2005; Learned-Miller and Thomas, arXiv 1905.06208): a Bayesian bootstrap over
    the rows' differences, with one more row at the worst value. An ordinary bootstrap or t interval has no width when
    all rows tie, and would call two models equal after a handful of rows.
    """
    differences = [float(score) - float(other) for score, other in zip(scores, others, strict=True)]
    # Rounding bounds the work for a scorer with many values.
    counts = sorted(Counter(round(difference, 2) for difference in differences).items())
    values, weights = tuple(value for value, _ in counts), tuple(count * repeats for _, count in counts)
    return Difference(fmean(differences), *_bounds(values, weights))


@functools.lru_cache(maxsize=4096)
def _bounds(values: tuple[float, ...], weights: tuple[float, ...]) -> tuple[float, float]:
    shares = stats.dirichlet.rvs([*weights, 1], size=DRAWS, random_state=np.random.default_rng(0))
    seen, unseen, tail = shares[:, :-1] @ values, shares[:, -1], (1 - CONFIDENCE) / 2
    return float(np.quantile(seen - unseen, tail)), float(np.quantile(seen + unseen, 1 - tail))
