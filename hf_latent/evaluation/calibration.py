"""Choosing the fastest exit and halting thresholds that provably change few answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product, zip_longest
from statistics import median
from typing import Any, NamedTuple

from transformers.utils.logging import tqdm

from ..model import LatentForCausalLM
from ..model.backbone.structure import supports_exits
from ..model.latents.options import REASONING_OPTIONS
from .predicting import Prediction, predict
from .risk import Verdict, learn_then_test, rows_needed
from .scoring import Scorer, is_correct
from .summary import costs

THRESHOLDS = (0.99, 0.97, 0.95, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5)
# A latent's gate estimates a likeness, on which 0.5 means unrelated, so most of its useful range is near 1.
LATENT_THRESHOLDS = (0.995, 0.99, 0.98, 0.97, 0.96, 0.95, 0.94, 0.93, 0.92, 0.9, 0.85, 0.8, 0.7, 0.5)
VERIFIED_THRESHOLDS = {"linear": (0.7, 0.5, 0.3), "attention": (0.3, 0.1)}
# A setting must beat the simpler one by this factor, so that the clock's noise cannot turn exits on.
MIN_SPEEDUP = 1.03
TIMED_ROWS, TIMED_REPEATS, TIMED_TOKENS = 8, 3, 32


class ThresholdChoice(NamedTuple):
    early_exit: str = "off"
    exit_threshold: float | None = None
    halt_threshold: float | None = None
    latent_exit_threshold: float | None = None


@dataclass
class Trial:
    setting: ThresholdChoice
    changed: float  # the share of answers that differ from those of the model without a calibration
    holds: bool
    latents: float
    depth: float
    speedup: float | None = None  # at batch 1; only where the bound holds and no earlier trial did the same work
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

    def apply(self, config: Any) -> None:
        """Make the choice the default of a `LatentConfig`."""
        # This bound is on the latent answers alone.
        config.reasoning = config.reasoning.replace("auto", "latent")
        config.early_exit, threshold, config.halt_threshold, config.latent_exit_threshold = self.chosen.setting
        config.exit_threshold = threshold or config.exit_threshold
        config.skip_min_probability = self.skip_min_probability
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


def threshold_sequences(config: Any) -> list[list[ThresholdChoice]]:
    """For each mix of skipping, halting and exits in latents that the model has, its settings from careful to bold.

    A teacher-forced model always halts as it was trained to, so its halting is not among them.
    """
    trained = config.trained_halt_threshold
    thinks = config.reasoning != "explicit" and config.num_latent_steps > 1 and config.latent_iterations is None
    skips = bool(config.exit_layers) and supports_exits(config) and config.exit_map == "linear"
    mixes = product(
        *([False, True][: 1 + has] for has in (thinks and config.latent_exits, skips, thinks and not trained))
    )
    return [
        [
            ThresholdChoice("skip" if skip else "off", value if skip else None, value if halt else trained, likeness)
            for value, likeness in zip_longest(
                THRESHOLDS, LATENT_THRESHOLDS if in_latents else [None] * len(THRESHOLDS), fillvalue=THRESHOLDS[-1]
            )
        ]
        for in_latents, skip, halt in mixes
        if in_latents or skip or halt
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
    answers: dict[ThresholdChoice, list[Prediction]] = {}
    reference = ThresholdChoice(halt_threshold=config.trained_halt_threshold)

    def answer(setting: ThresholdChoice) -> list[Prediction]:
        if setting not in answers:
            answers[setting] = predict(
                model, rows, batch_size, progress=describe(setting), **setting._asdict(), **options
            )
        return answers[setting]

    def changes(setting: ThresholdChoice) -> list[float]:
        # If nothing fires at a sequence's lowest threshold, nothing does at any other.
        lowest = next(sequence[-1] for sequence in sequences if setting in sequence)
        if _work(answer(lowest)) == _work(answers[reference]):
            answers[setting] = answers[lowest]
        return [
            # Two texts that never reached their cue have no answers to agree on.
            0.0 if new.text == old.text else 1 - scorer(new.answer, old.answer) if old.answer else 1.0
            for new, old in zip(answer(setting), answers[reference], strict=True)
        ]

    answer(reference)
    boldest_skip = ThresholdChoice("skip", THRESHOLDS[-1], reference.halt_threshold)
    if any(boldest_skip in sequence for sequence in sequences) and _work(answer(boldest_skip)) == _work(
        answer(reference)
    ):
        # No token skips, so the mixes with skipping would repeat those without. They keep their share of the error.
        sequences = [
            sequence if sequence[-1].early_exit == "off" or boldest_skip in sequence else [] for sequence in sequences
        ]
    verdicts = {reference: Verdict(0.0, 0.0, True)}
    verdicts |= learn_then_test(sequences, changes, tolerance, confidence) if sequences else {}
    trials = [_trial(setting, verdict, answers[setting]) for setting, verdict in verdicts.items()]
    # Of the halting thresholds that hold, the one with the fewest latents; the clock could only add noise to that.
    halting = min(
        (
            trial
            for trial in trials
            if trial.holds and trial.setting == ThresholdChoice(halt_threshold=trial.setting.halt_threshold)
        ),
        key=lambda trial: trial.latents,
    )
    if can_exit:
        # Verified exits change no answer, so they need no test of their own.
        trials += [
            replace(halting, setting=ThresholdChoice("verified", value, halting.setting.halt_threshold))
            for value in VERIFIED_THRESHOLDS[config.exit_map]
        ]
    distinct: dict[Any, Trial] = {}
    for trial in trials:
        if trial.holds:
            distinct.setdefault(_work(answers.get(trial.setting, [])) or trial.setting, trial)
    limit = options.get("max_new_tokens") or model.generation_config.max_new_tokens
    timing = options | {"max_new_tokens": min(limit or TIMED_TOKENS, TIMED_TOKENS), "continuous_batching": False}
    _time(model, rows[:: len(rows) // TIMED_ROWS or 1][:TIMED_ROWS], list(distinct.values()), timing)
    name, chosen = getattr(scorer, "__name__", type(scorer).__name__), _fastest(trials, halting, model.runner.depth)
    return Calibration(tolerance, confidence, len(rows), name, limit, config.skip_min_probability, trials, chosen)


def _trial(setting: ThresholdChoice, verdict: Verdict, predictions: list[Prediction]) -> Trial:
    mean = costs(predictions)
    return Trial(setting, verdict.risk, verdict.holds, mean["latents"], mean["depth"], None, mean.get("latent_depth"))


def _work(predictions: list[Prediction]) -> tuple[tuple[int, ...], ...]:
    return tuple((prediction.latents, *prediction.latent_depths, *prediction.exit_depths) for prediction in predictions)


def _time(model: LatentForCausalLM, rows: Sequence[Any], trials: list[Trial], options: dict[str, Any]) -> None:
    """Interleaved, so that a busy moment slows every setting alike. Time is per token where the answers differ."""
    runs: list[list[list[Prediction]]] = [[[] for _ in rows] for _ in trials]
    for index, row in tqdm(list(enumerate(rows)) * TIMED_REPEATS, desc="timing", leave=False, disable=None):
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
