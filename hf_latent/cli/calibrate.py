"""Measure a checkpoint on held-out rows, and store what they show in its config.

  hf-latent calibrate out held_out.jsonl --max_error_rate 0.05
  hf-latent calibrate out held_out.jsonl --familiar
  hf-latent calibrate out held_out.jsonl --tolerance 0.05 --confidence 0.95
  hf-latent calibrate out held_out.jsonl --reasoning auto

The first marks answers as unsure, so that at most 5% of the others are wrong; only it needs the rows' answers. The
second records what familiar questions are like, as each of these does if the checkpoint has no such record. The third
finds the fastest exit and halting thresholds at which at most 5% of answers change, with 95% confidence. The fourth
makes the model write its chain where its confidence is low, so that at most 2% of its answers differ from the chain's.

The rows must not have been trained on, and must be like those that the model will get. Run it on the hardware that
will serve the model. The first two also take a GGUF export.
"""

from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..data import load_examples, load_prompts
from ..engines.base import Engine
from ..engines.exported import SUBFOLDER
from ..engines.opening import gguf_quantization
from ..engines.pytorch import TorchEngine
from ..evaluation.auto_calibration import AutoCalibration, calibrate_auto
from ..evaluation.calibration.errors import ErrorBound, distinct_questions, measure_errors
from ..evaluation.calibration.familiarity import FEWEST_ROWS, describe_prompts, record_familiar
from ..evaluation.calibration.thresholds import MOST_EVALUATIONS, Calibration, calibrate, describe
from ..evaluation.scoring import load_scorer
from ..hub.cards import store_calibration
from ..model import LatentForCausalLM
from ..option import option
from ..terminal import say, show_table
from .options import LoadOptions, ReadOptions, held_out, options_set
from .parser import Parser


@dataclass
class CalibrateOptions:
    split: str | None = option(None, "By default validation, or the whole of a file.")
    max_error_rate: float | None = option(
        None, "Mark answers as unsure, so that at most this share of the rest is wrong."
    )
    familiar: bool = option(False, "Record what these questions are like, in place of any earlier record.")
    reasoning: str | None = option(
        None,
        "auto chooses min_confidence; latent undoes that. By default the checkpoint's own.",
        choices=["latent", "auto"],
    )
    tolerance: float | None = option(None, "The share of answers that may change. By default 0.05, and 0.02 for auto.")
    confidence: float = option(0.95, "The confidence level of that bound.")
    scorer: str | None = option(
        None, "module:function, from an answer and its reference or earlier form to a score from 0 to 1."
    )
    max_new_tokens: int | None = option(None, "The most tokens to write. By default the checkpoint's own limit.")
    skip_min_probability: float | None = option(None, "A token skips only if its exit's top choice is this likely.")
    batch_size: int = option(16, "Questions per batch for the bound. The clock always uses 1.")
    dry_run: bool = option(False, "Print the table, and leave the checkpoint as it is.")


def show(calibration: Calibration) -> None:
    rows = [
        [
            describe(trial.setting),
            f"{trial.changed:.1%}" + ("" if trial.holds else " or more"),
            "yes" if trial.holds else "no",
            f"{trial.latents:.2f}",
            "" if trial.latent_depth is None else f"{trial.latent_depth:.2f}",
            f"{trial.depth:.2f}",
            "" if trial.speedup is None else f"{trial.speedup:.2f}×",
            "chosen" if trial is calibration.chosen else "",
        ]
        for trial in calibration.trials
    ]
    title = f"At most {calibration.tolerance:.1%} of answers may change, with {calibration.confidence:.1%} confidence"
    show_table(title, ["setting", "changed", "bound holds", "latents", "their depth", "depth", "speed", ""], rows)


def show_auto(calibration: AutoCalibration) -> None:
    rows = [
        [
            trial.setting.min_confidence,
            f"{trial.changed:.1%}",
            "yes" if trial.holds else "no",
            f"{trial.used_chain:.1%}",
            f"{trial.latents:.2f}",
            "chosen" if trial is calibration.chosen else "",
        ]
        for trial in calibration.trials
    ]
    title = (
        f"At most {calibration.tolerance:.1%} may differ from the chain, with {calibration.confidence:.1%} confidence"
    )
    show_table(title, ["min_confidence", "differ", "bound holds", "write a chain", "latents", ""], rows)


def show_errors(bound: ErrorBound) -> None:
    rows = [
        [
            f"{trial.unsure_below:.7g}",
            f"{trial.coverage:.1%}",
            f"{trial.error_rate:.1%}",
            "yes" if trial.holds else "no",
            "chosen" if trial is bound.chosen else "",
        ]
        for trial in bound.trials
    ]
    title = (
        f"At most {bound.max_error_rate:.1%} of the sure answers may be wrong, with {bound.confidence:.1%} confidence"
    )
    show_table(title, ["unsure below", "sure", "wrong", "bound holds", ""], rows)


def _bound_errors(engine: Engine, rows: list[Any], options: CalibrateOptions) -> tuple[ErrorBound, str]:
    assert options.max_error_rate is not None
    answer = partial(engine.predict, batch_size=options.batch_size, **options_set(options, "max_new_tokens"))
    bound = measure_errors(answer, rows, options.max_error_rate, options.confidence, load_scorer(options.scorer))
    show_errors(bound)
    if not bound.chosen.coverage:
        return bound, "no threshold keeps that promise, so every answer is unsure"
    return bound, f"answers are unsure below {bound.chosen.unsure_below:.7g} ({1 - bound.chosen.coverage:.0%} of these)"


def _find_thresholds(model: LatentForCausalLM, rows: list[Any], options: CalibrateOptions) -> tuple[Any, str]:
    settings = options_set(options, "tolerance", "confidence", "batch_size", "max_new_tokens")
    settings["scorer"] = load_scorer(options.scorer)
    if options.reasoning == "latent" and model.config.reasoning not in ("latent", "auto"):
        raise ValueError(f"this model's reasoning is {model.config.reasoning!r}, so leave --reasoning latent out")
    model.config.update(options_set(options, "skip_min_probability"))
    if (options.reasoning or model.config.reasoning) == "auto":
        say(f"Answering {len(rows):,} rows from the latents and by the written chain")
        show_auto(auto := calibrate_auto(model, rows, **settings))
        least, share = auto.chosen.setting.min_confidence, auto.chosen.used_chain
        return auto, f"auto at min_confidence {least} ({share:.0%} of rows write a chain)"
    model.config.update(options_set(options, "reasoning"))
    say(f"Answering {len(rows):,} rows up to {MOST_EVALUATIONS} times over")
    show(calibration := calibrate(model, rows, **settings))
    return calibration, f"{describe(calibration.chosen.setting)} ({calibration.chosen.speedup:.2f}× the speed)"


def _record_familiar(engine: Any, rows: list[Any], options: CalibrateOptions) -> str:
    """An export gives out no states, so only its prompts are judged."""
    if isinstance(engine, TorchEngine):
        record_familiar(engine.model, rows, options.batch_size)
    else:
        engine.config.familiar = asdict(describe_prompts(engine.config, engine.encoder.prompt_ids(rows)))
    return f"what {engine.config.familiar['questions']:,} familiar questions are like"


def run(argv: list[str]) -> None:
    parser = Parser("calibrate", __doc__, CalibrateOptions, ReadOptions, LoadOptions)
    parser.add_argument("checkpoint", help="A local folder: a checkpoint, or a GGUF export.")
    parser.add_argument("source", help="Held-out rows: a file, folder, Hub id or task:NAME.")
    given_args, options, reading, loading = parser.parse(argv)
    folder = Path(given_args.checkpoint, loading.subfolder or "")
    if not options.dry_run and not folder.is_dir():
        raise ValueError(
            f"{folder} is not a local folder, so the choice could not be stored; download it, or pass --dry_run"
        )
    bounds_errors = options.max_error_rate is not None
    for_speed = options_set(options, "reasoning", "tolerance", "skip_min_probability")
    if for_speed and bounds_errors:
        raise ValueError(f"{', '.join(for_speed)} changes the answers that max_error_rate is about; calibrate it first")
    finds_thresholds = bool(for_speed) or not (bounds_errors or options.familiar)
    load = load_examples if bounds_errors else load_prompts
    rows = list(held_out(load, given_args.source, options.split, "validation", **reading.for_loading()))
    is_export = not finds_thresholds and gguf_quantization(given_args.checkpoint, **loading.for_loading())
    engine = loading.open(given_args.checkpoint) if is_export else TorchEngine(loading.load(given_args.checkpoint))
    found = [_bound_errors(engine, rows, options)] if bounds_errors else []
    if finds_thresholds and isinstance(engine, TorchEngine):
        found.append(_find_thresholds(engine.model, rows, options))
    stored, had_bound = [text for _, text in found], engine.config.error_bound is not None
    for calibration, _ in found:
        calibration.apply(engine.config)
    if options.familiar or (engine.config.familiar is None and len(distinct_questions(rows)) >= FEWEST_ROWS):
        stored.append(_record_familiar(engine, rows, options))
    if not options.dry_run:
        config = store_calibration(
            folder / (SUBFOLDER if is_export else ""), [one for one, _ in found], engine.config.familiar
        )
        say(f"Stored in {folder}: {'; '.join(stored)}.")
        if had_bound and config.error_bound is None:
            say("That changes the answers, so the bound on errors is dropped; run calibrate --max_error_rate again.")
