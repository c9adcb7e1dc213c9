"""The rule that chooses a model: the fastest whose accuracy is within a margin of the best.

Going from the fastest, a model is chosen if its paired intervals show that it is within the margin of every slower
one, and passed over if they show that it is not. If they show neither, the rows are too few. Whichever model is the
right one, a wrong choice needs one of two interval ends to be wrong, so its chance is at most `1 - CONFIDENCE`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..evaluation.paired import paired_difference

UNDECIDED = "undecided"
DEFAULT_MARGIN = 0.03
MAX_ROWS = 1_000_000
# A size at which today's shares would just decide does so only half of the time. Twice that does four times in five.
ROWS_SAFETY = 2
Scores = Mapping[str, Sequence[float]]


@dataclass(frozen=True)
class Recommendation:
    """A model's name or `UNDECIDED`.

    Attributes:
        passed_over: The faster models, which are shown to be outside the margin.
        in_doubt: If undecided, the model that could be neither chosen nor passed over.
        rows_needed: If undecided, about how many rows would do; None if a gap is too near the margin for any number.
    """

    choice: str
    passed_over: tuple[str, ...]
    in_doubt: str | None = None
    rows_needed: int | None = None


def recommend(scores: Scores, margin: float = DEFAULT_MARGIN) -> Recommendation:
    """`scores` has each model's score on the same rows, with the fastest model first."""
    names, rows = list(scores), len(next(iter(scores.values())))
    index, is_chosen = _walk(scores, margin, 1)
    if is_chosen:
        return Recommendation(names[index], tuple(names[:index]))
    repeats = 1.0
    while rows * repeats <= MAX_ROWS and not _walk(scores, margin, repeats)[1]:
        repeats *= 1.2
    needed = ROWS_SAFETY * rows * repeats
    rounded = int(round(needed, 1 - int(math.log10(needed))))
    return Recommendation(UNDECIDED, tuple(names[:index]), names[index], rounded if needed <= MAX_ROWS else None)


def in_points(margin: float) -> str:
    return f"{100 * margin:g} point{'' if margin == 0.01 else 's'}"


def _walk(scores: Scores, margin: float, repeats: float) -> tuple[int, bool]:
    """The index of the first model that is not passed over, and whether it is shown to be within the margin."""
    ordered, index = list(scores.values()), 0
    while True:
        gaps = [paired_difference(slower, ordered[index], repeats) for slower in ordered[index + 1 :]]
        if not any(gap.low > margin for gap in gaps):
            return index, all(gap.high <= margin for gap in gaps)
        index += 1
