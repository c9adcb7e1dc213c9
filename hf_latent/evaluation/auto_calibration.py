"""Choosing the lowest `min_confidence` at which "auto" provably gives the answers of the written chain."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import torch

from ..model import LatentForCausalLM
from ..model.latents.options import ReasoningOptions
from .calibration.thresholds import check_options, check_rows
from .predicting import Prediction, predict
from .risk import learn_then_test
from .scoring import Scorer, is_correct

MIN_CONFIDENCES = (0.999, 0.99, 0.97, 0.95, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1)


class AutoSetting(NamedTuple):
    min_confidence: float
    halt_threshold: float | None = None


class AutoTrial(NamedTuple):
    setting: AutoSetting
    changed: float  # the share of answers that differ from the written chain's
    holds: bool
    used_chain: float
    latents: float


@dataclass
class AutoCalibration:
    tolerance: float
    confidence: float
    rows: int
    scorer: str
    max_new_tokens: int | None
    trials: list[AutoTrial]
    chosen: AutoTrial

    def apply(self, config: Any) -> None:
        """Make "auto" the default of a `LatentConfig`. Skipping is turned off, as the bound does not cover it."""
        config.update({"reasoning": "auto", "latent_exit_threshold": None, **self.chosen.setting._asdict()})
        config.early_exit = "off" if config.early_exit == "skip" else config.early_exit
        config.calibration = {
            **{name: getattr(self, name) for name in ("tolerance", "confidence", "rows", "scorer", "max_new_tokens")},
            "against": "the written chain",
            **self.chosen.setting._asdict(),
            **{name: getattr(self.chosen, name) for name in ("changed", "used_chain")},
        }


def calibrate_auto(
    model: LatentForCausalLM,
    rows: Sequence[str | Mapping[str, Any]],
    tolerance: float = 0.02,
    confidence: float = 0.95,
    *,
    scorer: Scorer = is_correct,
    batch_size: int = 16,
    **options: Any,
) -> AutoCalibration:
    """Find the `min_confidence` that needs the fewest passes, with or without halting, under greedy decoding.

    Args:
        model: It is not changed.
        rows: Questions, or rows with a `prompt`, like those that the model will get, and not trained on.
        tolerance, confidence: With probability `confidence`, at most `tolerance` of such answers differ from the
            written chain's.
        scorer: A difference is 1 minus `scorer(latent answer, the chain's answer)`.
        batch_size, **options: As for `predict`.

    Returns:
        An `AutoCalibration`, whose `apply(config)` stores the choice.
    """
    check_options(options)
    if model.config.reasoning == "mixed":
        raise ValueError("this model writes part of its chain after its latents, so it has no latent answer to keep")
    rows, options = list(rows), {**options, "do_sample": False, "early_exit": "off", "latent_exit_threshold": None}
    sequences = [[AutoSetting(value, value if halts else None) for value in MIN_CONFIDENCES] for halts in (False, True)]
    if (trained := model.config.trained_halt_threshold) is not None:
        # A teacher-forced model always halts as it was trained to.
        sequences = [[AutoSetting(value, trained) for value in MIN_CONFIDENCES]]
    check_rows(len(rows), tolerance, confidence, len(sequences))

    @functools.cache
    def from_latents(halt_threshold: float | None) -> list[Prediction]:
        if halt_threshold not in (None, trained) and all(
            float(prediction.confidence or 0) <= (halt_threshold or 0) for prediction in from_latents(None)
        ):
            return from_latents(None)
        settings: dict[str, Any] = {"reasoning": "auto", "min_confidence": 0, "halt_threshold": halt_threshold}
        return predict(model, rows, batch_size, progress="latent", **settings | options)

    def keeps(setting: AutoSetting) -> list[bool]:
        options = ReasoningOptions.resolve(model.config, {"min_confidence": setting.min_confidence})
        confidences = torch.tensor([answer.confidence or 0.0 for answer in from_latents(setting.halt_threshold)])
        return (~options.falls_back(confidences)).tolist()

    def changes(setting: AutoSetting) -> list[float]:
        answers = zip(keeps(setting), from_latents(setting.halt_threshold), chains, strict=True)
        return [
            kept * (1 - scorer(prediction.answer, chain.answer) if chain.answer else 1.0)
            for kept, prediction, chain in answers
        ]

    from_latents(trained)
    settings: dict[str, Any] = {"reasoning": "auto", "min_confidence": 1, "halt_threshold": trained}
    chains = predict(model, rows, batch_size, progress="written chain", **settings | options)
    if (unanswered := sum(not prediction.answer for prediction in chains)) > len(rows) / 2:
        raise ValueError(
            f"the written chain reaches no answer on {unanswered} of {len(rows)} rows, so there is nothing to fall "
            "back on; train with steps and teacher_weight above 0, or raise max_new_tokens"
        )
    trials = [
        AutoTrial(
            AutoSetting(1.0, trained), 0.0, True, 1.0, fmean(prediction.latents for prediction in from_latents(trained))
        )
    ]
    for setting, verdict in learn_then_test(sequences, changes, tolerance, confidence).items():
        latents = fmean(prediction.latents for prediction in from_latents(setting.halt_threshold))
        trials.append(AutoTrial(setting, verdict.risk, verdict.holds, 1 - fmean(keeps(setting)), latents))
    written = fmean(len(prediction.token_ids) for prediction in chains)
    # A latent and a token of the chain each cost one pass.
    chosen = min(
        (trial for trial in trials if trial.holds), key=lambda trial: trial.latents + trial.used_chain * written
    )
    limit = options.get("max_new_tokens") or model.generation_config.max_new_tokens
    name = getattr(scorer, "__name__", type(scorer).__name__)
    return AutoCalibration(tolerance, confidence, len(rows), name, limit, trials, chosen)


def describe_auto(setting: AutoSetting) -> str:
    return f"min_confidence {setting.min_confidence}" + ("" if setting.halt_threshold is None else ", halting")
