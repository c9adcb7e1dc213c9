"""Train a tiny latent reasoner and an answer-only control on the chain task, with no download.

A question is a digit and 1-5 operations, applied left to right, modulo 7. Both models are saved, loaded again and
tested on questions that were never trained on. Then the latent model is calibrated to stop thinking early.
Last, it is allowed too few latents for the longest questions, and `auto` writes the chain for those alone.
It takes about 5 minutes on 2 cores.
"""

import json
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from ..data.tasks import generate_rows
from ..evaluation import Prediction, calibrate, calibrate_auto, is_correct, predict, summarize
from ..evaluation.calibration import describe
from ..evaluation.inspection import inspect
from ..hub.cards import RESULTS, hardware, store_calibration
from ..model import LatentForCausalLM
from .inspect import show as show_inspection
from .options import option
from .parser import Parser
from .terminal import say, show_table
from .train import build_trainer

RECIPE = Path(__file__).with_name("demo.yaml")
ANSWER_ONLY = ["--num_latent_steps", "0", "--teacher_weight", "0"]
TOLERANCE = 0.01
# An answer is one digit and the EOS. The cap keeps a barely trained model from rambling through the calibration.
ANSWERING: dict[str, Any] = {"batch_size": 250, "max_new_tokens": 2}
TOO_FEW_LATENTS = 4
Rows = list[dict[str, Any]]


@dataclass
class DemoOptions:
    output_dir: str = option("outputs/demo", "For both models and results.json. An earlier demo there is replaced.")
    seed: int = option(0, "Seeds the weights and the order of the rows.")
    max_steps: int | None = option(None, "Updates for each model; fewer make a quick check of the install.")


def _train(folder: Path, options: DemoOptions, flags: list[str]) -> LatentForCausalLM:
    flags = [*flags, "--config", str(RECIPE), "--output_dir", str(folder), "--seed", str(options.seed)]
    flags += ["--max_steps", str(options.max_steps)] if options.max_steps else []
    # Only a folder that an earlier demo filled is replaced without being asked.
    is_demo = (folder / RESULTS).exists() and json.loads((folder / RESULTS).read_text())["data"].get("demo", False)
    trainer = build_trainer([*flags, "--overwrite_output_dir", str(is_demo)])
    trainer.data_summary["demo"] = True
    trainer.train()
    trainer.evaluate(generate_rows("chain", "test"), metric_key_prefix="test")
    trainer.save_model()
    return LatentForCausalLM.from_pretrained(folder)


def _by_operations(rows: Rows, values: Iterable[float]) -> dict[str, float]:
    groups = defaultdict(list)
    for row, value in zip(rows, values, strict=True):
        groups[str(len(row["steps"]))].append(value)
    return {count: fmean(groups[count]) for count in sorted(groups)}


def _scores(rows: Rows, predictions: list[Prediction]) -> list[bool]:
    return [is_correct(one.answer, row["completion"]) for row, one in zip(rows, predictions, strict=True)]


def _with_too_few_latents(folder: Path, test: Rows) -> dict[str, Any]:
    """Each way of reasoning on the test questions. A barely trained model has no chain to fall back on."""
    model, batch_size = (
        LatentForCausalLM.from_pretrained(folder, num_latent_steps=TOO_FEW_LATENTS),
        ANSWERING["batch_size"],
    )
    runs = {way: predict(model, test, batch_size, reasoning=way) for way in ("latent", "explicit")}
    if fmean(_scores(test, runs["explicit"])) > 0.5:
        calibrate_auto(model, generate_rows("chain", "validation"), batch_size=batch_size).apply(model.config)
        runs["auto"] = predict(model, test, batch_size)
    return {way: summarize(predictions, _scores(test, predictions)) for way, predictions in runs.items()}


def run(argv: list[str]) -> None:
    _, options = Parser("demo", __doc__, DemoOptions).parse(argv)
    start, folder, test = time.perf_counter(), Path(options.output_dir), generate_rows("chain", "test")
    say("Training the latent model")
    model = _train(folder / "model", options, [])
    say("Training the answer-only control")
    control = _train(folder / "answer_only", options, ANSWER_ONLY)
    runs = {"latent": predict(model, test, **ANSWERING), "answer_only": predict(control, test, **ANSWERING)}
    say("Calibrating on validation questions")
    calibration = calibrate(model, generate_rows("chain", "validation", 2000), TOLERANCE, **ANSWERING)
    store_calibration(folder / "model", calibration)
    model = LatentForCausalLM.from_pretrained(folder / "model")
    runs["calibrated"] = predict(model, test, **ANSWERING)

    scores = {name: _scores(test, predictions) for name, predictions in runs.items()}
    latents = [one.latents for one in runs["calibrated"]]
    results: dict[str, Any] = {
        "accuracy": {name: _by_operations(test, values) for name, values in scores.items()},
        "overall_accuracy": {name: fmean(values) for name, values in scores.items()},
        "test_rows": {
            count: sum(len(row["steps"]) == int(count) for row in test) for count in _by_operations(test, latents)
        },
        "latents_used": _by_operations(test, latents),
        "share_of_latents_used": fmean(latents) / model.config.num_latent_steps,
        "calibration": model.config.calibration,
        "too_few_latents": _with_too_few_latents(folder / "model", test),
        "seed": options.seed,
        "hardware": hardware(),
        "seconds": time.perf_counter() - start,
    }
    (folder / RESULTS).write_text(json.dumps(results, indent=2) + "\n")
    say()
    show_inspection(inspect(model, [next(row for row in test if len(row["steps"]) == count) for count in (2, 4, 5)]))
    _show(results, describe(calibration.chosen.setting))
    say(f'Took {results["seconds"]:.0f} s. Try: hf-latent inspect {folder / "model"} "3 + 5 * 2 - 6 ?"')


def _show(results: dict[str, Any], setting: str) -> None:
    accuracy, overall = results["accuracy"], results["overall_accuracy"]
    rows = [
        [
            count,
            questions,
            *(f"{values[count]:.1%}" for values in accuracy.values()),
            f"{results['latents_used'][count]:.1f}",
        ]
        for count, questions in results["test_rows"].items()
    ]
    columns = ["operations", "questions", "latent", "answer only", "calibrated", "its latents"]
    show_table("Accuracy on held-out questions; chance is about 14%", columns, rows)
    say(
        f"Calibrated ({setting}), it uses {results['share_of_latents_used']:.0%} of its latent steps, and its accuracy "
        f"changes by {100 * (overall['calibrated'] - overall['latent']):+.1f} points."
    )
    rows = [
        [
            way,
            f"{one['accuracy']:.1%}",
            f"{one.get('used_chain', way == 'explicit'):.0%}",
            f"{1000 * one['seconds']:.2f}",
        ]
        for way, one in results["too_few_latents"].items()
    ]
    show_table(f"With only {TOO_FEW_LATENTS} latents", ["reasoning", "accuracy", "write a chain", "ms"], rows)
