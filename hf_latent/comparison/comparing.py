"""`compare`: check what was given, train what is missing, measure, and write the report."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peft import LoraConfig

from ..data import as_examples
from ..data.holdout import prompt_key, question_groups
from ..data.summary import share_with_steps
from ..engines.base import KINDS, Engine
from ..engines.opening import open_engine, peek_kind
from ..evaluation.scoring import Scorer, is_correct
from ..hub.cards import read_results
from ..training import LatentTrainer, LatentTrainingArguments
from ..training.setup.method_choice import METHODS
from .exports import export_all, plan_exports
from .forecast import Job, JobForecast
from .measuring import measure
from .page import render_comparison
from .recommendation import DEFAULT_MARGIN
from .rows import check_test_rows, scan
from .training import Recipe

COMPARED = ("latent", "chain", "answer_only")
REPORT, PAGE, PREDICTIONS = "comparison.json", "comparison.html", "predictions.jsonl"
TIMED_ROWS = 100


def compare(
    model: str | Path | None,
    args: LatentTrainingArguments,
    train_dataset: Any,
    test_dataset: Any,
    *,
    eval_dataset: Any = None,
    peft_config: LoraConfig | None = None,
    model_options: Mapping[str, Any] | None = None,
    checkpoints: Mapping[str, str | Path] | None = None,
    margin: float = DEFAULT_MARGIN,
    scorer: Scorer = is_correct,
    timed_rows: int = TIMED_ROWS,
    batch_size: int = 16,
    quantize: str | None = None,
    llama_cpp: str | Path | None = None,
    data_description: Mapping[str, Any] | None = None,
) -> dict[str, Any] | None:
    """Train a latent, a chain-only and an answer-only model on equal updates, and say which to use.

    The models and the report go to `args.output_dir`. A second call keeps the finished models, and resumes the others.

    Args:
        model: The base's folder or Hub id: a causal LM, a PEFT adapter or one of our checkpoints.
        args: `LatentTrainingArguments` for the latent model. The baselines leave its loss terms out.
        train_dataset, eval_dataset, peft_config: As for `LatentTrainer`.
        test_dataset: The rows that all three are scored on, but for those that are also training rows.
        model_options: For `from_backbone`, such as `dtype` or `num_latent_steps`.
        checkpoints: Models that exist already, under "latent", "chain" or "answer_only". The last two may be plain
            fine-tunes. With all three, `model` and `train_dataset` may be None.
        margin: The accuracy, as a share, that may be given up for speed.
        scorer: From an answer and its reference to a score from 0 to 1.
        timed_rows: How many test rows are timed, one at a time.
        batch_size: Rows per batch, for scoring.
        quantize, llama_cpp: Export the models to GGUF with this type and converter, and measure them on llama.cpp.
            If one of `checkpoints` is such an export, the type is its own.
        data_description: What the models' cards say about the rows, such as their `name`.

    Returns:
        The contents of comparison.json; None on every rank but the first.
    """
    given, options = {kind: str(path) for kind, path in (checkpoints or {}).items()}, dict(model_options or {})
    test = list(as_examples(test_dataset))
    _check_settings(args, options, margin, timed_rows, batch_size)
    _check_checkpoints(given, args)
    _check_reports(Path(args.output_dir))
    quantize = plan_exports(given, COMPARED, quantize, llama_cpp, **_hub(args))
    examples = None if train_dataset is None else as_examples(train_dataset)
    trained = scan(examples, args, test, has_other_runs=bool(given))
    numbered = {number: row for number, row in enumerate(test, 1) if prompt_key(row["prompt"]) not in trained.shared}
    rows = list(numbered.values())
    _check_rows(rows, len(test), scorer)
    held_sets = eval_dataset.values() if isinstance(eval_dataset, Mapping) else [eval_dataset]
    held = [scan(one, args, rows) for one in held_sets]
    if missing := [kind for kind in COMPARED if kind not in given]:
        _check_can_train(missing, model, examples)
        digests = {"training rows": trained.digest, "held-out rows": str([one.digest for one in held])}
        description = dict(data_description or {})
        recipe = Recipe(str(model), args, examples, eval_dataset, peft_config, options, description, digests)
        for kind in missing:
            recipe.check_folder(kind)
        job = Job([kind for kind in missing if not recipe.is_done(kind)], len(rows), timed_rows, batch_size)
        given |= {kind: str(recipe.folder(kind)) for kind in missing}
        # What cannot be loaded or answered must fail now, and not after hours of training.
        for kind in (kind for kind in COMPARED if kind not in job.kinds and job.kinds):
            _open({kind: given[kind]}, args, options, numbered)
        _train(recipe, missing, job, numbered, given["latent"])
    if args.process_index:
        return None
    if quantize:
        given = export_all(given, Path(args.output_dir), quantize, llama_cpp, **_hub(args))
    engines = _open({kind: given[kind] for kind in COMPARED}, args, options, numbered)
    print(f"Scoring the three models on {len(rows):,} rows, and timing them", flush=True)
    report, predictions = measure(engines, rows, margin, scorer, timed_rows, batch_size)
    for kind, checkpoint in given.items():
        report["models"][kind]["checkpoint"] = checkpoint
    if left_out := len(test) - len(rows):
        report["notes"].append(
            f"{left_out:,} of the {len(test):,} test rows are also training rows, and were left out."
        )
    if seen := len(set().union(*(one.shared for one in held))):
        report["notes"].append(f"{seen:,} test questions are also held-out rows, on which a run may tune itself.")
    (folder := Path(args.output_dir)).mkdir(parents=True, exist_ok=True)
    (folder / REPORT).write_text(json.dumps(report, indent=2) + "\n")
    (folder / PREDICTIONS).write_text("".join(json.dumps(line) + "\n" for line in predictions))
    (folder / PAGE).write_text(render_comparison(report), encoding="utf-8", errors="replace")
    return report


def _train(recipe: Recipe, kinds: list[str], job: Job, rows: Mapping[int, Any], latent: str) -> None:
    def before(trainer: LatentTrainer) -> None:
        check_test_rows(rows, trainer.model.tokenizer, trainer.model.config)
        has_default_rate = recipe.args.learning_rate is None and not trainer.request.resumed
        if kind != "latent" and has_default_rate and recipe.peft_config:
            # The latent model's way of training may have a default rate of its own, which the baselines share.
            way = METHODS.get(read_results(latent, _hub(recipe.args)).get("settings", {}).get("latent_training"))
            trainer.args.learning_rate *= way.rate_share(trainer.request) if way else 1
        is_first = kind == job.kinds[0]
        trainer.forecast.describe = JobForecast(job, trainer, recipe.train_dataset) if is_first else lambda *_: ""

    updates = None
    for kind in kinds:
        if kind in job.kinds:
            recipe.train(kind, updates, before)
        elif recipe.args.process_index == 0:
            print(f"The {KINDS[kind]} model is already in {recipe.folder(kind)}", flush=True)
        updates = read_results(recipe.folder(kind))["settings"]["updates"]


def _check_rows(rows: list[Any], given: int, scorer: Scorer) -> None:
    if len(question_groups(rows)) < 2:
        why = f", as {given - len(rows):,} of its {given:,} rows are also training rows" * (len(rows) < given)
        raise ValueError(f"the test set has fewer than two different questions{why}; give it more rows")
    # A scorer that fails on a reference does so now.
    for reference in dict.fromkeys(row["completion"] for row in rows):
        scorer(reference, reference)


def _check_reports(folder: Path) -> None:
    """The report is written first, so it tells whose the other files are."""
    is_ours = (folder / REPORT).is_file() and b'"recommendation": ' in (folder / REPORT).read_bytes()
    if not is_ours and (found := [name for name in (REPORT, PAGE, PREDICTIONS) if (folder / name).exists()]):
        raise FileExistsError(
            f"{folder / found[0]} is not from compare, which would replace it; choose another output_dir"
        )


def _check_settings(
    args: LatentTrainingArguments, options: dict[str, Any], margin: float, timed_rows: int, batch_size: int
) -> None:
    if not isinstance(args, LatentTrainingArguments):
        raise TypeError(f"args is a {type(args).__name__}, but must be a LatentTrainingArguments")
    if not 0 < margin < 1:
        raise ValueError(f"margin is {margin}, but must be a share between 0 and 1, such as 0.03 for 3 points")
    if min(timed_rows, batch_size) < 1:
        raise ValueError(f"timed_rows is {timed_rows} and batch_size {batch_size}, but both must be 1 or more")
    if options.get("num_latent_steps") == 0:
        raise ValueError("num_latent_steps is 0, but is the latent model's; compare makes the baselines itself")
    if args.push_to_hub:
        raise ValueError("push_to_hub would send three models to one repo; push the one that compare recommends")
    if args.resume_from_checkpoint not in (None, True, False):
        raise ValueError("compare resumes its runs by itself; leave resume_from_checkpoint out")
    if (Path(args.output_dir) / "config.json").exists():
        raise FileExistsError(f"{args.output_dir} holds a checkpoint; choose another output_dir for the comparison")


def _hub(args: LatentTrainingArguments) -> dict[str, Any]:
    return {"token": args.hub_token} if args.hub_token else {}


def _check_checkpoints(given: dict[str, str], args: LatentTrainingArguments) -> None:
    for kind, checkpoint in given.items():
        if kind not in COMPARED:
            raise ValueError(f"checkpoints has the key {kind!r}, but may have only {', '.join(COMPARED)}")
        found = peek_kind(checkpoint, **_hub(args))
        if found != kind and (kind == "latent" or found != "plain"):
            why = ", whose own written chain is no baseline" if (found, kind) == ("latent", "chain") else ""
            raise ValueError(
                f"{checkpoint} is given as the {KINDS[kind]} model, but it is of the {KINDS[found]} kind{why}; give "
                "another, or leave it out to have one trained"
            )


def _check_can_train(missing: list[str], model: str | Path | None, examples: Any) -> None:
    if not isinstance(model, str | Path) or examples is None:
        raise ValueError(
            f"to train the {' and '.join(KINDS[kind] for kind in missing)} model, compare needs a base model's name or "
            "path, and training rows; give both, or a checkpoint for each model"
        )
    if "chain" in missing and not share_with_steps(examples):
        raise ValueError(
            "no training row has steps, so there is no chain to compare with; name their column with steps_column, or "
            "have them written by `hf-latent trace`"
        )


def _open(
    checkpoints: dict[str, str], args: LatentTrainingArguments, options: dict[str, Any], rows: Mapping[int, Any]
) -> dict[str, Engine]:
    """All on one device and in one precision, whatever they were saved in."""
    loading = {"device_map": str(args.device), "dtype": options.get("dtype", "float32"), **_hub(args)}
    if "quantization_config" in options:
        loading["quantization_config"] = options["quantization_config"]
    prompt_format, engines = options.get("prompt_format", "chat"), {}
    for kind, checkpoint in checkpoints.items():
        engine = open_engine(checkpoint, "explicit" if kind == "chain" else "reply", prompt_format, **loading)
        limits = engine.generation_config
        # A fine-tune seldom names a limit, and the usual default would cut a long chain short.
        limits.max_new_tokens = args.max_new_tokens or limits.max_new_tokens or args.max_length
        if kind == "latent" and engine.config.reasoning == "explicit":
            raise ValueError(f"{checkpoint} writes its chain, and was not trained to answer from its latents")
        check_test_rows(rows, engine.tokenizer, engine.config)
        engines[kind] = engine
    return engines
