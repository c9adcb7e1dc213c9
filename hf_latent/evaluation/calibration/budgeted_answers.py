"""Answering the same rows under many exit and halting thresholds, within a budget."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ..predicting import Prediction


class ThresholdChoice(NamedTuple):
    early_exit: str = "off"
    exit_threshold: float | None = None
    halt_threshold: float | None = None
    latent_exit_threshold: float | None = None


class BudgetedAnswers:
    """The rows' answers under each setting. `left` counts the answers that remain of `evaluations` of the rows.

    A gate that stays shut at its lowest threshold does so at all, so the boldest setting, which is answered first,
    shows which rows and which kinds of exit need no other trial.
    """

    def __init__(
        self,
        answer: Callable[[ThresholdChoice, list[int]], list[Prediction]],
        rows: int,
        reference: ThresholdChoice,
        boldest: ThresholdChoice,
        evaluations: float,
        full_depth: int,
    ) -> None:
        self.answer, self.reference, self.boldest, self.full_depth = answer, reference, boldest, full_depth
        self.known = {setting: answer(setting, list(range(rows))) for setting in dict.fromkeys([reference, boldest])}
        self.left = (evaluations - len(self.known)) * rows
        pairs = enumerate(zip(self.known[reference], self.known[boldest], strict=True))
        self.affected = [row for row, (plain, bold) in pairs if _work(plain) != _work(bold)]
        self.known[self.in_effect(boldest)] = self.known[boldest]

    def in_effect(self, setting: ThresholdChoice) -> ThresholdChoice:
        """`setting` without what never fired."""
        plain, bold = self.known[self.reference], self.known[self.boldest]
        if all(depth == self.full_depth for one in bold for depth in one.exit_depths):
            setting = setting._replace(early_exit="off", exit_threshold=None)
        if all(depth == self.full_depth for one in bold for depth in one.latent_depths):
            setting = setting._replace(latent_exit_threshold=None)
        if [one.latents for one in plain] == [one.latents for one in bold]:
            setting = setting._replace(halt_threshold=self.reference.halt_threshold)
        return setting

    def under(
        self, setting: ThresholdChoice, has_failed: Callable[[list[Prediction]], bool]
    ) -> list[Prediction] | None:
        """None if that would cost too much. Once it `has_failed`, the other rows keep the reference's answers."""
        if setting not in self.known:
            if len(self.affected) > self.left:
                return None
            found, size = list(self.known[self.reference]), math.ceil(len(self.affected) / 4) or 1
            for part in (self.affected[:size], self.affected[size:]):
                if part and not has_failed(found):
                    self.left -= len(part)
                    for row, prediction in zip(part, self.answer(setting, part), strict=True):
                        found[row] = prediction
            self.known[setting] = found
        return self.known[setting]


def _work(prediction: Prediction) -> tuple[int, ...]:
    return prediction.latents, *prediction.latent_depths, *prediction.exit_depths
