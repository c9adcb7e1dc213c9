"""Score a checkpoint with latent, explicit and auto reasoning, side by side.

  hf-latent eval out test.jsonl
  hf-latent eval out task:chain --split test --controls
  hf-latent eval out --config recipes/eval/codi-sets.yaml
  hf-latent eval HuggingFaceTB/SmolLM2-135M test.jsonl     # a plain model, for the figure before training

A recipe's `sets` is a list. Each entry has a dataset_name, and may have a name, a split and any reading option.
"""

import dataclasses
import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data import load_examples
from ..data.reading.records import brief
from ..evaluation import Prediction, is_correct, predict, predict_choices, predict_controls, summarize
from ..evaluation.controls import latents_verdict, noise_hook
from ..evaluation.plain_model import predict_plain
from ..evaluation.scoring import load_scorer
from ..evaluation.summary import majority_baseline
from ..hub.cards import RESULTS, hardware
from ..model import LatentForCausalLM
from ..model.configuration_latent import CHOICES
from ..model.latents.options import REASONING_OPTIONS
from ..training.arguments import option
from .options import GenerateOptions, LoadOptions, ReadOptions, held_out, options_set
from .parser import Parser
from .terminal import say, show_table

COSTS = ("latents", "latent_depth", "written_tokens", "depth")


@dataclass
class EvalOptions:
    split: str | None = option(None, "Such as test or test[:100]. By default test, or the whole of a file.")
    max_rows: int | None = option(None, "Score only the first rows of each set.")
    reasoning: str | None = option(None, "Only this way of reasoning.", choices=CHOICES["reasoning"])
    controls: bool = option(False, "Also answer with no latents, fewer, another question's, and noise.")
    by_steps: bool = option(False, "Also score the rows of each number of steps apart.")
    choices: list[str] | None = option(None, "Do not generate: take the likeliest of these answers.")
    choices_column: str | None = option(None, "Likewise, from this column, which lists each row's own.")
    scorer: str | None = option(
        None, "label, f1, or module:function from an answer and its reference to a score from 0 to 1."
    )
    batch_size: int = option(16, "Questions per batch. Use 1 to time single answers.")
    continuous_batching: bool | None = option(None, "By default where it is faster: on a CPU, for all but tiny models.")
    output_dir: str | None = option(None, "For predictions.jsonl and results.json; by default under outputs/eval.")


def _load_sets(entries: Any, options: EvalOptions, reading: ReadOptions) -> dict[str, list[dict[str, Any]]]:
    known = {"name", "dataset_name", "split", *vars(reading)}
    sets: dict[Any, list[dict[str, Any]]] = {}
    for entry in entries:
        if not isinstance(entry, dict) or "dataset_name" not in entry or entry.keys() - known:
            raise ValueError(
                f"a set is {entry!r}, but needs dataset_name, and may have only {', '.join(sorted(known))}"
            )
        source, name = entry["dataset_name"], entry.get("name", entry["dataset_name"])
        if name in sets:
            raise ValueError(f"two sets are called {name}; give each a name")
        own = dataclasses.replace(reading, **{key: entry[key] for key in vars(reading) if key in entry})
        rows = held_out(load_examples, source, entry.get("split", options.split), "test", **own.for_loading())
        sets[name] = list(rows.select(range(min(len(rows), options.max_rows or len(rows)))))
    return sets


def _by_steps(rows: list[dict[str, Any]], predictions: list[Prediction], scores: list[float]) -> dict[int, Any]:
    groups = defaultdict(list)
    for row, prediction, score in zip(rows, predictions, scores, strict=True):
        groups[len(row["steps"])].append((prediction, score))
    return {steps: summarize(*zip(*groups[steps], strict=True)) for steps in sorted(groups)}


def _runs(
    model: LatentForCausalLM, rows: list[Any], options: EvalOptions, generation: dict[str, Any]
) -> dict[str, Any]:
    has_both = model.thinker is not None and not options.reasoning
    own = "mixed" if model.config.reasoning == "mixed" else "latent"
    modes = [own, "explicit"] if has_both else [options.reasoning or model.config.reasoning]
    if has_both and own == "latent" and model.config.latent_iterations is None:
        modes.append("auto")
    controls = predict_controls(model, rows, options.batch_size, **generation) if options.controls else {}
    generation = generation | options_set(options, "continuous_batching")
    runs = {
        mode: predict(model, rows, options.batch_size, progress=mode, reasoning=mode, **generation) for mode in modes
    }
    return runs | controls


def _choice_runs(
    model: LatentForCausalLM, rows: list[Any], options: EvalOptions, generation: dict[str, Any]
) -> dict[str, Any]:
    column = options.choices_column
    choices = [options.choices if column is None else row.get(column) for row in rows]
    for number, (row, texts) in enumerate(zip(rows, choices, strict=True), 1):
        if not (isinstance(texts, list) and any(is_correct(str(text), row["completion"]) for text in texts)):
            raise ValueError(
                f"row {number} has the answer {row['completion']!r} and the choices {texts!r}; give a list that holds "
                "the answer as it is written, such as --choices A B C D"
            )
    settings = {name: value for name, value in generation.items() if name in REASONING_OPTIONS} | options_set(
        options, "reasoning"
    )
    changes: dict[str, Any] = {"latent": {}}
    if options.controls:
        changes |= {
            "no_latents": {"num_latent_steps": 0},
            "noise": {"latent_hook": noise_hook(0), "halt_threshold": model.config.trained_halt_threshold},
        }
    texts = [list(map(str, options or ())) for options in choices]
    return {
        mode: predict_choices(model, rows, texts, options.batch_size, **settings | change)
        for mode, change in changes.items()
    }


def _plain_runs(
    model: LatentForCausalLM, rows: list[Any], options: EvalOptions, generation: dict[str, Any]
) -> dict[str, Any]:
    modes = [options.reasoning] if options.reasoning else ["direct", "explicit"]
    return {mode: predict_plain(model, rows, options.batch_size, mode == "explicit", **generation) for mode in modes}


def run(argv: list[str]) -> None:
    parser = Parser("eval", __doc__, EvalOptions, GenerateOptions, ReadOptions, LoadOptions)
    parser.add_argument("checkpoint", help="A folder or Hub id: a latent checkpoint, or a plain causal LM.")
    parser.add_argument("sources", nargs="*", help="Files, folders, Hub ids or task:NAME.")
    given_args, options, generating, reading, loading = parser.parse(argv, structured=("sets",))
    entries = [{"dataset_name": source} for source in given_args.sources] or given_args.sets
    if not entries or (options.max_rows is not None and options.max_rows < 1):
        raise ValueError("eval needs at least one row: name a file after the checkpoint, or give a --config with sets")
    folder = Path(options.output_dir or Path("outputs/eval") / Path(given_args.checkpoint).resolve().name)
    if (folder / "config.json").exists():
        raise ValueError(
            f"{folder} holds a checkpoint, whose results.json would be replaced; choose another output_dir"
        )
    scorer, sets = load_scorer(options.scorer), _load_sets(entries, options, reading)
    is_plain, generation = loading.is_plain(given_args.checkpoint), options_set(generating) | {"do_sample": False}
    answer = _choice_runs if options.choices or options.choices_column else _plain_runs if is_plain else _runs
    if is_plain and (options.controls or options.reasoning == "latent"):
        raise ValueError(f"{given_args.checkpoint} is a plain model, with no latents to use or to control for")
    model = (loading.load_plain if is_plain else loading.load_fast)(given_args.checkpoint)
    folder.mkdir(parents=True, exist_ok=True)

    results: dict[str, dict[str, Any]] = {}
    lines = []
    for name, rows in sets.items():
        for mode, predictions in answer(model, rows, options, generation).items():
            scores = [
                float(scorer(prediction.answer, row["completion"]))
                for prediction, row in zip(predictions, rows, strict=True)
            ]
            parts = {"by_steps": _by_steps(rows, predictions, scores)} if options.by_steps else {}
            results.setdefault(name, {})[mode] = summarize(predictions, scores) | parts
            for row, prediction, score in zip(rows, predictions, scores, strict=True):
                line = {
                    "set": name,
                    "mode": mode,
                    "prompt": row["prompt"],
                    "reference": row["completion"],
                    "score": score,
                }
                lines.append(json.dumps(line | vars(prediction)) + "\n")
    settings = {
        "batch_size": options.batch_size,
        "scorer": options.scorer,
        "hardware": hardware(model.device),
        **generation,
    }
    (folder / "predictions.jsonl").write_text("".join(lines))
    majority = {name: majority_baseline([row["completion"] for row in rows], scorer) for name, rows in sets.items()}
    report = {"checkpoint": given_args.checkpoint, "settings": settings, "sets": results, "majority": majority}
    (folder / RESULTS).write_text(json.dumps(report, indent=2) + "\n")
    _show(results)
    for name, baseline in majority.items():
        say(f"{name}: always answering {brief(baseline['answer'])} would score {baseline['accuracy']:.1%}.")
    say(f"Predictions and results.json are in {folder}")


def _show(results: dict[str, dict[str, Any]]) -> None:
    columns = [
        "set",
        "mode",
        "rows",
        "accuracy",
        "95% interval",
        "latents",
        "their depth",
        "tokens",
        "depth",
        "ms",
        "chains",
        "cut off",
    ]
    rows = [
        [
            Path(name).name if Path(name).exists() else name,
            mode if steps is None else f"  {steps} step{'' if steps == 1 else 's'}",
            result["rows"],
            f"{result['accuracy']:.1%}",
            "{:.1%}–{:.1%}".format(*result["interval"]),
            *(f"{result[key]:.1f}" if key in result else "" for key in COSTS),
            f"{1000 * result['seconds']:.1f}",
            f"{result['used_chain']:.0%}" if "used_chain" in result else "",
            result["cut_off"],
        ]
        for name, modes in results.items()
        for mode, overall in modes.items()
        for steps, result in [(None, overall), *overall.get("by_steps", {}).items()]
    ]
    show_table("Accuracy, and the mean cost of an answer", columns, rows)
    for name, modes in results.items():
        if "no_latents" in modes and modes.keys() & {"latent", "mixed"}:
            say(f"{name}: {latents_verdict(modes)}")
    if any(row[-1] for row in rows):
        say("Answers that were cut off reached max_new_tokens or the position limit before they ended.")
