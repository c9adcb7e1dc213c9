"""Learn-then-Test (Angelopoulos et al., 2021), as CALM uses it: which settings provably keep a risk within bounds."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from scipy.special import rel_entr
from scipy.stats import binom

Setting = TypeVar("Setting")


class Verdict(NamedTuple):
    risk: float
    p_value: float
    holds: bool


def p_value(losses: Sequence[float], tolerance: float) -> float:
    """Against "the true mean is above `tolerance`". Exact for losses of 0 or 1, else Hoeffding-Bentkus."""
    values = np.asarray(losses, dtype=float)
    tail = float(binom.cdf(math.ceil(values.sum() - 1e-9), len(values), tolerance))
    if np.isin(values, (0, 1)).all():
        return tail
    mean = min(values.mean(), tolerance)
    hoeffding = math.exp(-len(values) * (rel_entr(mean, tolerance) + rel_entr(1 - mean, 1 - tolerance)))
    return min(hoeffding, math.e * tail)


def error_level(confidence: float, sequences: int) -> float:
    """The highest p-value that passes. The sequences share the allowed error equally."""
    return (1 - confidence) / sequences


def rows_needed(tolerance: float, confidence: float, sequences: int) -> int:
    """The fewest rows with which a setting that changes nothing at all could pass."""
    for name, value in (("tolerance", tolerance), ("confidence", confidence)):
        if not 0 < value < 1:
            raise ValueError(f"{name} is {value}, but must be a share between 0 and 1, such as 0.05 or 0.95")
    return math.ceil(math.log(error_level(confidence, sequences)) / math.log(1 - tolerance))


def learn_then_test(
    sequences: Sequence[Sequence[Setting]],
    losses: Callable[[Setting], Sequence[float] | None],
    tolerance: float,
    confidence: float,
) -> dict[Setting, Verdict]:
    """Test each sequence from its most careful setting, up to its first failure, or until `losses` gives None.

    With probability `confidence`, every setting that holds has a true risk within `tolerance`, so any may be chosen.
    The sequences must be fixed before the losses are seen.
    """
    verdicts = {}
    for sequence in sequences:
        for setting in sequence:
            if (values := losses(setting)) is None:
                break
            p = p_value(values, tolerance)
            verdicts[setting] = Verdict(float(np.mean(values)), p, p <= error_level(confidence, len(sequences)))
            if not verdicts[setting].holds:
                break
    return verdicts
