"""Train a tiny latent reasoner on long calculations, beside a chain-only and an answer-only model, with no download.

A question has 4-16 operations, applied left to right, modulo 7, and its written chain has about 100 tokens. The three
models are saved, loaded again, and scored and timed on questions that were never trained on.
It takes about 6 minutes on 2 cores.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from ..data.tasks import generate_rows
from ..evaluation import is_correct, predict, predict_controls
from ..evaluation.inspection import inspect
from ..evaluation.timing import predict_in_turns
from ..hub.cards import RESULTS, hardware
from ..model import LatentForCausalLM
from ..option import option
from ..terminal import say, show_table
from .inspect import show as show_inspection
from .parser import Parser
from .train import build_trainer

RECIPE = Path(__file__).with_name("demo.yaml")
# Each model's folder, and what it changes in the recipe.
MODELS = {
    "latent": ("model", []),
    "chain_only": ("chain_only", ["--num_latent_steps", "0", "--gate_weight", "0"]),
    "answer_only": ("answer_only", ["--num_latent_steps", "0", "--gate_weight", "0", "--teacher_weight", "0"]),
}
TEST_ROWS, TIMED_ROWS, BATCH_SIZE = 500, 20, 250
Rows = list[dict[str, Any]]


@dataclass
class DemoOptions:
    output_dir: str = option("outputs/demo", "For the models and results.json. An earlier demo there is replaced.")
    seed: int = option(0, "Seeds the weights and the order of the rows.")
    max_steps: int | None = option(None, "Updates for each model; fewer make a quick check of the install.")


def train_model(name: str, argv: list[str]) -> None:
    """Train and save one of `MODELS`. `argv` are the demo's own flags."""
    _, options = Parser("demo", __doc__, DemoOptions).parse(argv)
    folder, flags = Path(options.output_dir, MODELS[name][0]), MODELS[name][1]
    flags = [*flags, "--config", str(RECIPE), "--output_dir", str(folder), "--seed", str(options.seed)]
    if options.max_steps:
        flags += ["--max_steps", str(options.max_steps), "--dataset_train_split", f"train[:{32 * options.max_steps}]"]
    # Only a folder that an earlier demo filled is replaced without being asked.
    is_demo = (folder / RESULTS).exists() and json.loads((folder / RESULTS).read_text())["data"].get("demo", False)
    trainer = build_trainer([*flags, "--overwrite_output_dir", str(is_demo)])
    trainer.data_summary["demo"] = True
    trainer.train()
    trainer.save_model()


def _train_all(argv: list[str]) -> None:
    """A model this small gains little from a second thread, so the chain-only one trains in a process of its own."""
    code = (
        f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as demo; demo.train_model('chain_only', {argv!r})"
    )
    threads, environment = torch.get_num_threads(), os.environ | {"OMP_NUM_THREADS": "1"}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([sys.executable, "-c", code], stdout=log, stderr=log, env=environment) as other,
    ):
        try:
            torch.set_num_threads(1)
            say("Training the latent model, and in the background the chain-only one")
            train_model("latent", argv)
            say("Training the answer-only model")
            train_model("answer_only", argv)
            if other.wait():
                log.seek(0)
                raise OSError(f"could not train the chain-only model: {log.read().strip().rpartition(os.linesep)[2]}")
        finally:
            other.kill()
            torch.set_num_threads(threads)


def _by_operations(rows: Rows, values: Iterable[float]) -> dict[str, float]:
    groups = defaultdict(list)
    for row, value in zip(rows, values, strict=True):
        groups[len(row["steps"])].append(value)
    return {str(count): fmean(groups[count]) for count in sorted(groups)}


def _measure(models: dict[str, LatentForCausalLM], test: Rows) -> dict[str, Any]:
    runs = {name: predict(model, test, BATCH_SIZE, continuous_batching=False) for name, model in models.items()}
    controls = predict_controls(models["latent"], test, BATCH_SIZE, max_new_tokens=2, continuous_batching=False)
    scores = {
        name: [
            is_correct(prediction.answer, row["completion"]) for row, prediction in zip(test, predictions, strict=True)
        ]
        for name, predictions in (runs | {"other_latents": controls["other_latents"]}).items()
    }
    timed = predict_in_turns({name: partial(predict, model) for name, model in models.items()}, test[:TIMED_ROWS])
    return {
        "accuracy": {name: _by_operations(test, values) for name, values in scores.items()},
        "overall_accuracy": {name: fmean(values) for name, values in scores.items()},
        "test_rows": Counter(str(len(row["steps"])) for row in test),
        "latents_used": _by_operations(test, [prediction.latents for prediction in runs["latent"]]),
        "latents": {
            name: fmean(prediction.latents for prediction in predictions) for name, predictions in runs.items()
        },
        "tokens": {
            name: fmean(len(prediction.token_ids) for prediction in predictions) for name, predictions in runs.items()
        },
        "seconds_per_answer": {
            name: fmean(prediction.seconds for prediction in predictions) for name, predictions in timed.items()
        },
    }


def run(argv: list[str]) -> None:
    _, options = Parser("demo", __doc__, DemoOptions).parse(argv)
    start, folder = time.perf_counter(), Path(options.output_dir)
    _train_all(argv)
    say("Scoring and timing them")
    models = {name: LatentForCausalLM.from_pretrained(folder / subfolder) for name, (subfolder, _) in MODELS.items()}
    test = generate_rows("arithmetic", "test", TEST_ROWS)
    results = _measure(models, test) | {"seed": options.seed, "hardware": hardware()}
    results["seconds"] = time.perf_counter() - start
    (folder / RESULTS).write_text(json.dumps(results, indent=2) + "\n")
    say()
    shortest = min(test, key=lambda row: len(row["steps"]))
    show_inspection(inspect(models["latent"], [shortest]))
    _show(results)
    say(f'Took {results["seconds"]:.0f} s. Try: hf-latent inspect {folder / "model"} "{shortest["prompt"]}"')


def _show(results: dict[str, Any]) -> None:
    accuracy, overall, seconds = results["accuracy"], results["overall_accuracy"], results["seconds_per_answer"]
    longest = max(accuracy["latent"], key=int)
    rows = [
        [
            name.replace("_", " "),
            f"{overall[name]:.1%}",
            f"{accuracy[name][longest]:.1%}",
            f"{results['latents'][name]:.1f}",
            f"{results['tokens'][name]:.1f}",
            f"{1000 * seconds[name]:.1f}",
            f"{seconds['chain_only'] / seconds[name]:.1f}×",
        ]
        for name in MODELS
    ]
    columns = ["model", "accuracy", f"at {longest} steps", "latents", "tokens", "ms", "speed"]
    show_table(f"{TEST_ROWS} held-out questions, timed one at a time; chance is about 14%", columns, rows)
    say(f"With another question's latents, the latent model scores {overall['other_latents']:.1%}.")
