"""Choosing the fastest exit and halting thresholds that provably change few answers.

1. The rows are answered without exits and at the lowest thresholds. A kind of exit that never fires is left out.
2. Each combination of halting, latent exits and skipping tries three thresholds from the highest down, until one fails.
   The combinations share the significance level equally (Bonferroni). Settings beyond the budget go untested.
3. Each combination's lowest passing threshold, and verified exits, are timed at batch 1. With very few rows, that is
   one answer more for each setting than the budget has.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import median
from typing import Any

from transformers.utils.logging import tqdm

from ...model import LatentConfig, LatentForCausalLM
from ...model.backbone.structure import supports_exits
from ...model.latents.options import REASONING_OPTIONS
from ..predicting import Prediction, predict
from ..risk import Verdict, error_level, learn_then_test, p_value, rows_needed
from ..scoring import Scorer, is_correct
from ..summary import costs
from .budgeted_answers import BudgetedAnswers, ThresholdChoice

THRESHOLDS = (0.95, 0.8, 0.5)
# An unrolled latent's gate estimates a likeness, on which 0.5 means unrelated, so its useful range is near 1.
LIKENESS_THRESHOLDS = (0.98, 0.95, 0.9)
VERIFIED_THRESHOLDS = {"linear": (0.5, 0.3), "attention": (0.3, 0.1)}
# The whole cost, and the part of it that is kept for the clock, in evaluations of the rows.
MOST_EVALUATIONS, TIMING_EVALUATIONS = 5, 0.5
# What an answer at batch 1 counts for, beside one in a batch.
TIMED_ANSWER_COST = 2
# A setting must beat the simpler one by this factor, so that the clock's noise cannot turn exits on.
MIN_SPEEDUP = 1.03
TIMED_ROWS, TIMED_REPEATS, TIMED_TOKENS = 8, 3, 32


@dataclass
class Trial:
    setting: ThresholdChoice
    changed: float  # the share of answers that differ from the uncalibrated model's; at least that, if it fails
    holds: bool
    latents: float
    depth: float
    speedup: float | None = None  # at batch 1; only for the boldest setting of a mix that holds
    latent_depth: float | None = None


@dataclass
class Calibration:
    tolerance: float
    confidence: float
    rows: int
    scorer: str
    max_new_tokens: int | None
    skip_min_probability: float
    trials: list[Trial]
    chosen: Trial

    def apply(self, config: LatentConfig) -> None:
        """Make the choice the default of a `LatentConfig`."""
        # This bound is on the latent answers alone.
        settings = {"reasoning": config.reasoning.replace("auto", "latent"), "auto_by_halting": False}
        settings |= self.chosen.setting._asdict() | {"skip_min_probability": self.skip_min_probability}
        config.take_calibration(settings | {"exit_threshold": settings["exit_threshold"] or config.exit_threshold})
        config.calibration = {
            **{name: getattr(self, name) for name in ("tolerance", "confidence", "rows", "scorer", "max_new_tokens")},
            **self.chosen.setting._asdict(),
            **{name: getattr(self.chosen, name) for name in ("changed", "speedup")},
        }


def check_options(options: Mapping[str, Any]) -> None:
    if unstored := sorted(options.keys() & set(REASONING_OPTIONS)):
        raise ValueError(f"the bound is for the model as its config has it; set {', '.join(unstored)} in model.config")


def check_rows(count: int, tolerance: float, confidence: float, sequences: int) -> None:
    if count < (needed := rows_needed(tolerance, confidence, sequences)):
        raise ValueError(
            f"a tolerance of {tolerance:.3g} with confidence {confidence:.3g} needs at least {needed} rows, but there "
            f"are {count}; give more rows, a higher tolerance or a lower confidence"
        )


def threshold_sequences(config: LatentConfig) -> list[list[ThresholdChoice]]:
    """For each mix of skipping, halting and exits in latents that the model has, its settings from careful to bold.

    The first mix has them all. A teacher-forced model always halts as it was trained to, so that is not among them.
    """
    trained = config.trained_halt_threshold
    thinks = config.reasoning != "explicit" and config.num_latent_steps > 1 and config.latent_iterations is None
    skips = bool(config.exit_layers) and supports_exits(config) and config.exit_map == "linear"
    of_latents = THRESHOLDS if config.latent_training in ("teacher_forced", "readable") else LIKENESS_THRESHOLDS
    available = (thinks and not (trained or config.is_readable), thinks and config.latent_exits, skips)
    return [
        [
            ThresholdChoice(
                "skip" if skip else "off", value if skip else None, value if halt else trained, own if exits else None
            )
            for value, own in zip(THRESHOLDS, of_latents, strict=False)
        ]
        for halt, exits, skip in product(*([True, False] if has else [False] for has in available))
        if halt or exits or skip
    ]


def calibrate(
    model: LatentForCausalLM,
    rows: Sequence[str | Mapping[str, Any]],
    tolerance: float = 0.05,
    confidence: float = 0.95,
    *,
    scorer: Scorer = is_correct,
    batch_size: int = 16,
    **options: Any,
) -> Calibration:
    """Find the fastest exit and halting thresholds that change few answers under greedy decoding.

    It answers the rows at most five times over.

    Args:
        model: It is not changed.
        rows: Questions, or rows with a `prompt`, like those that the model will get, and not trained on.
        tolerance, confidence: With probability `confidence`, at most `tolerance` of such answers change.
        scorer: A change is 1 minus `scorer(new answer, old answer)`.
        batch_size, **options: As for `predict`.

    Returns:
        A `Calibration`, whose `apply(config)` stores the choice.
    """
    rows, config, options = list(rows), model.config, {**options, "do_sample": False}
    check_options(options)
    if config.reasoning == "auto":
        raise ValueError("this model's reasoning is 'auto'; use calibrate_auto, or set config.reasoning to 'latent'")
    can_exit = bool(config.exit_layers) and supports_exits(config)
    sequences = threshold_sequences(config)
    if not (sequences or can_exit):
        raise ValueError("this model has neither exit layers nor sequential latents, so there is nothing to calibrate")
    if sequences:
        check_rows(len(rows), tolerance, confidence, len(sequences))
    elif not rows:
        raise ValueError("calibrate needs at least one row to time the drafts on")
    reference, full_depth = ThresholdChoice(halt_threshold=config.trained_halt_threshold), model.runner.depth

    def answer(setting: ThresholdChoice, chosen: list[int]) -> list[Prediction]:
        some = [rows[row] for row in chosen]
        return predict(model, some, batch_size, progress=describe(setting), **setting._asdict(), **options)

    def changes(found: list[Prediction]) -> list[float]:
        return [
            # Two texts that never reached their cue have no answers to agree on.
            0.0 if new.text == old.text else 1 - scorer(new.answer, old.answer) if old.answer else 1.0
            for new, old in zip(found, answers.known[reference], strict=True)
        ]

    def losses(setting: ThresholdChoice) -> list[float] | None:
        level = error_level(confidence, len(sequences))
        found = answers.under(setting, lambda so_far: p_value(changes(so_far), tolerance) > level)
        return None if found is None else changes(found)

    boldest = sequences[0][-1] if sequences else reference
    answers = BudgetedAnswers(answer, len(rows), reference, boldest, MOST_EVALUATIONS - TIMING_EVALUATIONS, full_depth)
    # A mix with a part that never fires would repeat a smaller one. It keeps its share of the error.
    tested = [mix if answers.in_effect(mix[-1]) == mix[-1] else [] for mix in sequences]
    verdicts = {reference: Verdict(0.0, 0.0, True)} | learn_then_test(tested, losses, tolerance, confidence)
    trials = {setting: _trial(setting, verdict, answers.known[setting]) for setting, verdict in verdicts.items()}
    holding = [[trials[setting] for setting in mix if setting in trials and trials[setting].holds] for mix in tested]
    timed = [trials[reference], *(mix[-1] for mix in holding if mix)]
    # Of the settings without exits, the one with the fewest latents; the clock could only add noise to that.
    plain = [trial for trial in timed if trial.setting == ThresholdChoice(halt_threshold=trial.setting.halt_threshold)]
    halting = min(plain, key=lambda trial: trial.latents)
    # Verified exits change no answer, so they need no test of their own. An answer of one token has nothing to draft.
    drafts = can_exit and (not sequences or any(len(one.token_ids) > 2 for one in answers.known[reference]))
    verified = [
        replace(halting, setting=ThresholdChoice("verified", value, halting.setting.halt_threshold))
        for value in (VERIFIED_THRESHOLDS[config.exit_map] if drafts else ())
    ]
    limit = options.get("max_new_tokens") or model.generation_config.max_new_tokens
    timing = options | {"max_new_tokens": min(limit or TIMED_TOKENS, TIMED_TOKENS), "continuous_batching": False}
    _time(model, rows, timed + verified, timing, (answers.left + TIMING_EVALUATIONS * len(rows)) / TIMED_ANSWER_COST)
    name, chosen = getattr(scorer, "__name__", type(scorer).__name__), _fastest(timed + verified, halting, full_depth)
    every = [*trials.values(), *verified]
    return Calibration(tolerance, confidence, len(rows), name, limit, config.skip_min_probability, every, chosen)


def _trial(setting: ThresholdChoice, verdict: Verdict, predictions: list[Prediction]) -> Trial:
    mean = costs(predictions)
    return Trial(setting, verdict.risk, verdict.holds, mean["latents"], mean["depth"], None, mean.get("latent_depth"))


def _time(
    model: LatentForCausalLM, rows: Sequence[Any], trials: list[Trial], options: dict[str, Any], most_answers: float
) -> None:
    """Interleaved, so that a busy moment slows every setting alike. Time is per token where the answers differ."""
    each = max(1, int(most_answers / len(trials)))
    rounds = TIMED_REPEATS if each >= 2 * TIMED_REPEATS else 1
    count = min(TIMED_ROWS, each // rounds)
    rows = rows[:: len(rows) // count or 1][:count]
    runs: list[list[list[Prediction]]] = [[[] for _ in rows] for _ in trials]
    for index, row in tqdm(list(enumerate(rows)) * rounds, desc="timing", leave=False, disable=None):
        for trial, results in zip(trials, runs, strict=True):
            results[index] += predict(model, [row], 1, **trial.setting._asdict(), **options)
    paces = [
        sum(median(prediction.seconds for prediction in repeats) for repeats in results)
        / sum(len(repeats[0].token_ids) for repeats in results)
        for results in runs
    ]
    for trial, results, pace in zip(trials, runs, paces, strict=True):
        trial.speedup = paces[0] / pace
        if trial.setting.early_exit == "verified":
            trial.depth = costs([repeats[0] for repeats in results])["depth"]


def _fastest(trials: list[Trial], halting: Trial, full_depth: int) -> Trial:
    """`halting` has the fewest latents of the settings without exits, so it needs no word from the clock."""
    exits = [
        trial for trial in trials if trial.holds and min(trial.depth, trial.latent_depth or full_depth) < full_depth
    ]
    fastest = max(exits, key=lambda trial: trial.speedup or 0, default=halting)
    return fastest if (fastest.speedup or 0) > MIN_SPEEDUP * (halting.speedup or 0) else halting


def describe(setting: ThresholdChoice) -> str:
    exits = "exits off" if setting.early_exit == "off" else f"{setting.early_exit} at {setting.exit_threshold}"
    more = {"halt": setting.halt_threshold, "latents exit": setting.latent_exit_threshold}
    return ", ".join([exits, *(f"{name} at {value}" for name, value in more.items() if value is not None)])
