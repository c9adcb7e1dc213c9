"""Score checkpoints on the same rows. A latent model also answers with its own written chain, and with auto.

  hf-latent eval out test.jsonl
  hf-latent eval out task:chain --split test --controls
  hf-latent eval out fast test.jsonl                       # several, with paired differences
  hf-latent eval out --config recipes/eval/codi-sets.yaml
  hf-latent eval HuggingFaceTB/SmolLM2-135M test.jsonl     # a plain model, for the figure before training

A recipe's `sets` is a list. Each entry has a dataset_name, and may have a name, a split and any reading option.
"""

import json
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import Any

from ..data import load_examples
from ..data.holdout import question_groups
from ..data.reading.records import brief
from ..data.sentences import training_steps
from ..engines.base import KINDS, Engine
from ..engines.opening import holds_a_model, peek_kind
from ..engines.pytorch import TorchEngine
from ..evaluation import Prediction, is_correct, predict_choices, summarize
from ..evaluation.controls import run_controls
from ..evaluation.paired import Difference, by_group, effective_rows, paired_difference
from ..evaluation.predicting import score_all
from ..evaluation.scoring import Scorer, load_scorer
from ..evaluation.scoring.breakdown import break_down, breakdown_tables
from ..evaluation.summary import COVERAGES, interval, majority_baseline
from ..evaluation.verdict import CONTROLS, latents_verdict
from ..hub.cards import RESULTS
from ..model.configuration_latent import CHOICES
from ..model.latents.options import REASONING_OPTIONS
from ..option import option
from ..terminal import say, show_table
from .options import SCORER_HELP, GenerateOptions, LoadOptions, ReadOptions, as_entry, held_out, options_set
from .parser import Parser, Sources

COSTS = ("latents", "tokens_per_latent", "latent_depth", "written_tokens", "depth")
COLUMNS = ["model", "kind", "set", "mode", "rows", "accuracy", "95% interval", "latents", "tokens each"]
COLUMNS += ["their depth", "tokens", "depth", "ms", "chains", "cut off"]
OWN_CHAIN = (
    "A latent model's own chain shares its weights and is no chain-only baseline; `hf-latent compare` trains one."
)
Sets = dict[str, list[dict[str, Any]]]
Runs = dict[str, list[Prediction]]


@dataclass
class EvalOptions:
    checkpoints: list[str] | None = option(None, "More models to score, where they are Hub ids.", action=Sources)
    split: str | None = option(None, "Such as test or test[:100]. By default test, or the whole of a file.")
    max_rows: int | None = option(None, "Score only the first rows of each set.")
    reasoning: str | None = option(None, "Only this way of reasoning.", choices=CHOICES["reasoning"])
    controls: bool = option(False, "Also answer with no latents, fewer, another question's, and noise.")
    by_steps: bool = option(False, "Also score the rows of each number of steps apart.")
    choices: list[str] | None = option(None, "Do not generate: take the likeliest of these answers.")
    choices_column: str | None = option(None, "Likewise, from this column, which lists each row's own.")
    scorer: str | None = option(None, SCORER_HELP)
    batch_size: int = option(16, "Questions per batch. Use 1 to time single answers.")
    continuous_batching: bool | None = option(None, "By default where it is faster: on a CPU, for all but tiny models.")
    output_dir: str | None = option(None, "For predictions.jsonl and results.json; by default under outputs/eval.")


def _load_sets(entries: Any, options: EvalOptions, reading: ReadOptions) -> Sets:
    sets: Sets = {}
    for entry in map(as_entry, entries):
        if (name := entry.get("name", entry["dataset_name"])) in sets:
            raise ValueError(f"two sets are called {name}; give each a name")
        rows = reading.load(partial(held_out, load_examples, preferred="test"), [entry], options.split)
        sets[name] = list(rows.select(range(min(len(rows), options.max_rows or len(rows)))))
    return sets


def _by_steps(rows: list[dict[str, Any]], predictions: list[Prediction], scores: list[float]) -> dict[int, Any]:
    groups = defaultdict(list)
    for row, prediction, score in zip(rows, predictions, scores, strict=True):
        groups[len(training_steps(row["steps"]))].append((prediction, score))
    return {steps: summarize(*zip(*groups[steps], strict=True)) for steps in sorted(groups)}


def _modes(engine: Engine, options: EvalOptions) -> list[str]:
    """The ways of reasoning to score, with the model's own first."""
    config = engine.config
    if options.reasoning:
        return [options.reasoning]
    if engine.kind == "plain":
        return ["direct", "explicit"]
    if engine.kind != "latent":
        return [config.reasoning]
    if config.reasoning == "mixed":
        return ["mixed", "explicit"]
    if config.is_readable:
        # Its own chain is its latents at a threshold of 1.
        return ["latent", *["auto"] * (config.reasoning == "auto")]
    return ["latent", "explicit", "auto"]


def _runs(engine: Engine, rows: list[Any], options: EvalOptions, generation: dict[str, Any]) -> Runs:
    answer = partial(engine.predict, batch_size=options.batch_size)
    has_controls = options.controls and engine.kind == "latent"
    controls = run_controls(answer, engine.config, rows, **generation) if has_controls else {}
    generation = generation | options_set(options, "continuous_batching")
    return {
        mode: answer(rows, progress=mode, reasoning=mode, **generation) for mode in _modes(engine, options)
    } | controls


def _choice_runs(engine: Engine, rows: list[Any], options: EvalOptions, generation: dict[str, Any]) -> Runs:
    column = options.choices_column
    choices = [options.choices if column is None else row.get(column) for row in rows]
    for number, (row, texts) in enumerate(zip(rows, choices, strict=True), 1):
        if not (isinstance(texts, list) and any(is_correct(str(text), row["completion"]) for text in texts)):
            raise ValueError(
                f"row {number} has the answer {row['completion']!r} and the choices {texts!r}; give a list that holds "
                "the answer as it is written, such as --choices A B C D"
            )
    if not isinstance(engine, TorchEngine):
        raise ValueError(f"choices are scored only on PyTorch, and not on {engine.runs_on}; leave them out")
    model, texts = engine.model, [list(map(str, options or ())) for options in choices]

    def answer(rows: list[Any], **settings: Any) -> list[Prediction]:
        settings = {name: value for name, value in settings.items() if name in (*REASONING_OPTIONS, "donors")}
        return predict_choices(model, rows, texts, options.batch_size, **settings)

    own = {"latent": answer(rows, **generation | options_set(options, "reasoning"))}
    has_controls = options.controls and engine.kind == "latent"
    return own | (run_controls(answer, engine.config, rows, CONTROLS, **generation) if has_controls else {})


def _evaluate(
    engine: Engine, sets: Sets, options: EvalOptions, generation: dict[str, Any], scorer: Scorer
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """One model's part of results.json, and its lines of predictions.jsonl."""
    answer = _choice_runs if options.choices or options.choices_column else _runs
    results: dict[str, dict[str, Any]] = {name: {} for name in sets}
    verdicts, lines = {}, []
    for name, rows in sets.items():
        scores, groups, references = {}, question_groups(rows), [row["completion"] for row in rows]
        for mode, predictions in answer(engine, rows, options, generation).items():
            if mode in ("latent", "mixed") and engine.kind != "latent":
                mode = "direct" if engine.kind == "plain" else "answer_only"
            scores[mode] = score_all(scorer, predictions, rows)
            parts: dict[str, Any] = {"by_steps": _by_steps(rows, predictions, scores[mode])} if options.by_steps else {}
            parts |= break_down([found.answer for found in predictions], references, scores[mode])
            parts["interval"] = interval(fmean(scores[mode]), effective_rows(groups))
            results[name][mode] = summarize(predictions, scores[mode]) | parts
            for row, prediction, score in zip(rows, predictions, scores[mode], strict=True):
                line = {"set": name, "mode": mode, "prompt": row["prompt"], "reference": row["completion"]}
                lines.append(line | {"score": score} | vars(prediction))
        if "no_latents" in scores and (own := scores.get("latent") or scores.get("mixed")):
            verdicts[name] = latents_verdict(by_group(own, groups), {k: by_group(v, groups) for k, v in scores.items()})
    settings = {"batch_size": options.batch_size, "scorer": options.scorer, "engine": engine.runs_on}
    settings |= {"hardware": engine.hardware, **generation}
    return {"kind": engine.kind, "settings": settings, "sets": results, "verdicts": verdicts}, lines


def _differences(reports: list[dict[str, Any]], lines: list[dict[str, Any]], sets: Sets) -> list[dict[str, Any]]:
    """Each later model minus the first, on each set. A model counts in its first mode, or a plain one in its best."""
    scores = defaultdict(list)
    for line in lines:
        scores[line["checkpoint"], line["set"], line["mode"]].append(line["score"])

    def own(report: dict[str, Any], name: str) -> list[float]:
        modes = [scores[report["checkpoint"], name, mode] for mode in report["sets"][name]]
        return max(modes, key=sum) if report["kind"] == "plain" else modes[0]

    first, *others = reports
    worth = {name: effective_rows(question_groups(rows)) / len(rows) for name, rows in sets.items()}
    return [
        {"set": name, "model": other["checkpoint"], "minus": first["checkpoint"]}
        | paired_difference(own(other, name), own(first, name), worth[name])._asdict()
        for name in first["sets"]
        for other in others
    ]


def run(argv: list[str]) -> None:
    parser = Parser("eval", __doc__, EvalOptions, GenerateOptions, ReadOptions, LoadOptions)
    parser.add_argument("checkpoint", help="A folder or Hub id: a checkpoint, a GGUF export, or a plain causal LM.")
    parser.add_argument(
        "sources", nargs="*", help="More models' folders, and then files, folders, Hub ids or task:NAME."
    )
    given_args, options, generating, reading, loading = parser.parse(argv, structured=("sets",))
    more = list(takewhile(holds_a_model, given_args.sources))
    checkpoints = list(dict.fromkeys([given_args.checkpoint, *more, *(options.checkpoints or ())]))
    entries = given_args.sources[len(more) :] or given_args.sets
    if not entries or (options.max_rows is not None and options.max_rows < 1):
        raise ValueError("eval needs at least one row: name a file after the checkpoint, or give a --config with sets")
    folder = Path(options.output_dir or Path("outputs/eval") / Path(given_args.checkpoint).resolve().name)
    if (folder / "config.json").exists():
        raise ValueError(
            f"{folder} holds a checkpoint, whose results.json would be replaced; choose another output_dir"
        )
    scorer, sets = load_scorer(options.scorer), _load_sets(entries, options, reading)
    kinds = {checkpoint: peek_kind(checkpoint, **loading.for_loading()) for checkpoint in checkpoints}
    if options.controls and "latent" not in kinds.values():
        raise ValueError(f"the controls replace latents, but there are none in {', '.join(checkpoints)}")
    if options.reasoning not in (None, "explicit") and "plain" in kinds.values():
        raise ValueError(f"reasoning is {options.reasoning!r}, but a plain model has no latents; leave it out")
    reports, lines, generation = [], [], options_set(generating) | {"do_sample": False}
    for checkpoint in checkpoints:
        report, own_lines = _evaluate(loading.open(checkpoint), sets, options, generation, scorer)
        reports.append({"checkpoint": checkpoint} | report)
        lines += [{"checkpoint": checkpoint} | line for line in own_lines]
    majority = {name: majority_baseline([row["completion"] for row in rows], scorer) for name, rows in sets.items()}
    differences = _differences(reports, lines, sets)
    results = reports[0] if len(reports) == 1 else {"models": reports, "differences": differences}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "predictions.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (folder / RESULTS).write_text(json.dumps(results | {"majority": majority}, indent=2) + "\n")
    _show(reports)
    for entry in differences:
        say(f"{entry['set']}: {entry['model']} − {entry['minus']} is {Difference.of(entry)}.")
    for name, baseline in majority.items():
        say(f"{name}: always answering {brief(baseline['answer'])} would score {baseline['accuracy']:.1%}.")
    say(f"Predictions and results.json are in {folder}")


def _show(reports: list[dict[str, Any]]) -> None:
    def label(kind: str, mode: str, steps: int | None) -> str:
        if steps is not None:
            return f"  {steps} step{'' if steps == 1 else 's'}"
        return "own chain" if (kind, mode) == ("latent", "explicit") else mode

    rows = [
        [
            report["checkpoint"] if len(reports) > 1 else "",
            KINDS[report["kind"]],
            Path(name).name if Path(name).exists() else name,
            label(report["kind"], mode, steps),
            result["rows"],
            f"{result['accuracy']:.1%}",
            "{:.1%}–{:.1%}".format(*result["interval"]),
            *(f"{result[key]:.1f}" if key in result else "" for key in COSTS),
            f"{1000 * result['seconds']:.1f}",
            f"{result['used_chain']:.0%}" if "used_chain" in result else "",
            result["cut_off"],
        ]
        for report in reports
        for name, modes in report["sets"].items()
        for mode, overall in modes.items()
        for steps, result in [(None, overall), *overall.get("by_steps", {}).items()]
    ]
    show_table("Accuracy, and the mean cost of an answer", COLUMNS, rows)
    if any("own chain" in row for row in rows):
        say(OWN_CHAIN)
    if any(row[-1] for row in rows):
        say("Answers that were cut off reached max_new_tokens, the position limit or their last latent too soon.")
    for name in reports[0]["sets"]:
        own = {f"{report['checkpoint']} on {name}": next(iter(report["sets"][name].values())) for report in reports}
        for table in breakdown_tables(own):
            show_table(*table)
    _show_coverage(reports)
    for report in reports:
        for name, verdict in report["verdicts"].items():
            say(f"{report['checkpoint']} on {name}: {verdict['text']}")


def _show_coverage(reports: list[dict[str, Any]]) -> None:
    """Each model in its first way of reasoning. A plain one's confidence is not about its answer alone."""
    rows = [
        [
            report["checkpoint"] if len(reports) > 1 else "",
            Path(name).name if Path(name).exists() else name,
            *(f"{point['accuracy']:.1%}" for point in result["by_coverage"]),
            "not calibrated" if result["unsure"] is None else f"{result['unsure'] / result['rows']:.1%}",
            f"{result['unfamiliar'] / result['rows']:.1%}",
        ]
        for report in reports
        for name, (result, *_) in ((name, modes.values()) for name, modes in report["sets"].items())
        if report["kind"] != "plain"
    ]
    if rows:
        columns = ["model", "set", *(f"{share:.0%}" for share in COVERAGES), "unsure", "unfamiliar"]
        show_table("Accuracy against coverage: that of the most confident share of the answers", columns, rows)
