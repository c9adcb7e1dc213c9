"""Find the fastest exit and halting thresholds that change few answers, and store them in the checkpoint.

  hf-latent calibrate out held_out.jsonl --tolerance 0.05 --confidence 0.95
  hf-latent calibrate out held_out.jsonl --reasoning auto

The first reads: at most 5% of answers may change, with 95% confidence. The second makes the model write its chain when
it is unsure, so that at most 2% of its answers differ from the chain's. The rows need only a prompt. They must not have
been trained on, and must be like those that the model will get. Run it on the hardware that will serve the model.
"""

from dataclasses import dataclass
from pathlib import Path

from ..data import load_prompts
from ..evaluation.auto_calibration import AutoCalibration, calibrate_auto, describe_auto
from ..evaluation.calibration.thresholds import MOST_EVALUATIONS, Calibration, calibrate, describe
from ..evaluation.scoring import load_scorer
from ..hub.cards import store_calibration
from ..option import option
from .options import LoadOptions, ReadOptions, held_out, options_set
from .parser import Parser
from .terminal import say, show_table


@dataclass
class CalibrateOptions:
    split: str | None = option(None, "By default validation, or the whole of a file.")
    reasoning: str | None = option(
        None,
        "auto chooses min_confidence; latent undoes that. By default the checkpoint's own.",
        choices=["latent", "auto"],
    )
    tolerance: float | None = option(None, "The share of answers that may change. By default 0.05, and 0.02 for auto.")
    confidence: float = option(0.95, "The confidence level of that bound.")
    scorer: str | None = option(None, "module:function, from a new and an old answer to their likeness from 0 to 1.")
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
            describe_auto(trial.setting),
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
    show_table(title, ["setting", "differ", "bound holds", "write a chain", "latents", ""], rows)


def run(argv: list[str]) -> None:
    parser = Parser("calibrate", __doc__, CalibrateOptions, ReadOptions, LoadOptions)
    parser.add_argument("checkpoint", help="A local checkpoint folder.")
    parser.add_argument("source", help="Held-out prompts: a file, folder, Hub id or task:NAME.")
    given_args, options, reading, loading = parser.parse(argv)
    folder = Path(given_args.checkpoint, loading.subfolder or "")
    if not options.dry_run and not folder.is_dir():
        raise ValueError(
            f"{folder} is not a local folder, so the choice could not be stored; download it, or pass --dry_run"
        )
    scorer = load_scorer(options.scorer)
    rows = held_out(load_prompts, given_args.source, options.split, "validation", **reading.for_loading())
    settings = options_set(options, "tolerance", "confidence", "batch_size", "max_new_tokens")
    model = loading.load(given_args.checkpoint)
    if options.reasoning == "latent" and model.config.reasoning not in ("latent", "auto"):
        raise ValueError(f"this model's reasoning is {model.config.reasoning!r}, so leave --reasoning latent out")
    model.config.update(options_set(options, "skip_min_probability"))
    calibration: AutoCalibration | Calibration
    if (options.reasoning or model.config.reasoning) == "auto":
        say(f"Answering {len(rows):,} rows from the latents and by the written chain")
        show_auto(calibration := calibrate_auto(model, rows, scorer=scorer, **settings))
        chosen = calibration.chosen
        choice = f"auto at {describe_auto(chosen.setting)} ({chosen.used_chain:.0%} of rows write a chain)"
    else:
        model.config.update(options_set(options, "reasoning"))
        say(f"Answering {len(rows):,} rows up to {MOST_EVALUATIONS} times over")
        show(calibration := calibrate(model, rows, scorer=scorer, **settings))
        choice = f"{describe(calibration.chosen.setting)} ({calibration.chosen.speedup:.2f}× the speed)"
    if not options.dry_run:
        store_calibration(folder, calibration)
        say(f"Stored in {folder}: {choice}.")
