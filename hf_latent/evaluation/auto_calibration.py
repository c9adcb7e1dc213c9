"""Choosing the lowest `min_confidence` at which "auto" provably gives the answers of the written chain."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from ..model import LatentForCausalLM
from .calibration.thresholds import check_options, check_rows
from .predicting import predict
from .risk import learn_then_test
from .scoring import Scorer, is_correct

MIN_CONFIDENCES = (0.999, 0.99, 0.97, 0.95, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.03, 0.01)


class AutoSetting(NamedTuple):
    min_confidence: float
    halt_threshold: float | None = None  # as the model was trained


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
        settings = {"reasoning": "auto", "auto_by_halting": False, "latent_exit_threshold": None}
        settings["early_exit"] = config.early_exit.replace("skip", "off")
        config.take_calibration(settings | self.chosen.setting._asdict())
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
    """Find the `min_confidence` that writes the fewest chains, under greedy decoding.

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
    rows, halting = list(rows), model.config.trained_halt_threshold
    options |= {"do_sample": False, "early_exit": "off", "latent_exit_threshold": None, "halt_threshold": halting}
    check_rows(len(rows), tolerance, confidence, 1)
    if not model.config.num_latent_steps:
        raise ValueError("reasoning='auto' chooses between latents and a chain, but this model has no latents")
    answers = predict(model, rows, batch_size, progress="latent", reasoning="latent", **options)
    chains = predict(model, rows, batch_size, progress="written chain", reasoning="auto", min_confidence=1, **options)
    if (unanswered := sum(not prediction.answer for prediction in chains)) > len(rows) / 2:
        raise ValueError(
            f"the written chain reaches no answer on {unanswered} of {len(rows)} rows, so there is nothing to fall "
            "back on; train with steps and teacher_weight above 0, or raise max_new_tokens"
        )

    def changes(least: float) -> list[float]:
        return [
            (answer.confidence >= least) * (1 - scorer(answer.answer, chain.answer) if chain.answer else 1.0)
            for answer, chain in zip(answers, chains, strict=True)
        ]

    latents = fmean(answer.latents for answer in answers)
    trials = [AutoTrial(AutoSetting(1.0, halting), 0.0, True, 1.0, latents)]
    for least, verdict in learn_then_test([MIN_CONFIDENCES], changes, tolerance, confidence).items():
        used_chain = fmean(answer.confidence < least for answer in answers)
        trials.append(AutoTrial(AutoSetting(least, halting), verdict.risk, verdict.holds, used_chain, latents))
    chosen = min((trial for trial in trials if trial.holds), key=lambda trial: trial.used_chain)
    limit = options.get("max_new_tokens") or model.generation_config.max_new_tokens
    name = getattr(scorer, "__name__", type(scorer).__name__)
    return AutoCalibration(tolerance, confidence, len(rows), name, limit, trials, chosen)
