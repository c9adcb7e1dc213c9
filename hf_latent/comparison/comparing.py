"""`compare`: check what was given, train what is missing, measure, and write the report."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peft import LoraConfig

from ..data import as_examples
from ..data.holdout import prompt_key
from ..data.summary import share_with_steps
from ..engines.base import KINDS, Engine
from ..engines.opening import open_engine, peek_kind
from ..evaluation.scoring import Scorer, is_correct
from ..hub.cards import read_results
from ..training import LatentTrainingArguments
from .exports import export_all, plan_exports
from .measuring import measure
from .page import render_comparison
from .recommendation import DEFAULT_MARGIN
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
        test_dataset: The rows that all three are scored on.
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
    rows = list(as_examples(test_dataset))
    _check_settings(args, options, margin, timed_rows, batch_size, rows)
    _check_checkpoints(given, args)
    quantize = plan_exports(given, COMPARED, quantize, llama_cpp, **_hub(args))
    examples = None if train_dataset is None else as_examples(train_dataset)
    if missing := [kind for kind in COMPARED if kind not in given]:
        _check_can_train(missing, model, examples)
        recipe = Recipe(str(model), args, examples, eval_dataset, peft_config, options, dict(data_description or {}))
        for kind in missing:
            recipe.check_folder(kind)
        # One that cannot be loaded must fail now, and not after hours of training.
        _open(given, args, options)
        updates = None
        for kind in missing:
            given[kind] = str(recipe.train(kind, updates))
            updates = read_results(given[kind])["settings"]["updates"]
    if args.process_index:
        return None
    if quantize:
        given = export_all(given, Path(args.output_dir), quantize, llama_cpp, **_hub(args))
    engines = _open({kind: given[kind] for kind in COMPARED}, args, options)
    print(f"Scoring the three models on {len(rows):,} rows, and timing them", flush=True)
    report, predictions = measure(engines, rows, margin, scorer, timed_rows, batch_size)
    for kind, checkpoint in given.items():
        report["models"][kind]["checkpoint"] = checkpoint
    report["notes"] += _notes_on_rows(rows, examples)
    (folder := Path(args.output_dir)).mkdir(parents=True, exist_ok=True)
    (folder / PREDICTIONS).write_text("".join(json.dumps(line) + "\n" for line in predictions))
    (folder / PAGE).write_text(render_comparison(report), encoding="utf-8", errors="replace")
    (folder / REPORT).write_text(json.dumps(report, indent=2) + "\n")
    return report


def _check_settings(
    args: LatentTrainingArguments,
    options: dict[str, Any],
    margin: float,
    timed_rows: int,
    batch_size: int,
    rows: list[Any],
) -> None:
    if not isinstance(args, LatentTrainingArguments):
        raise TypeError(f"args is a {type(args).__name__}, but must be a LatentTrainingArguments")
    if not 0 < margin < 1:
        raise ValueError(f"margin is {margin}, but must be a share between 0 and 1, such as 0.03 for 3 points")
    if min(timed_rows, batch_size) < 1:
        raise ValueError(f"timed_rows is {timed_rows} and batch_size {batch_size}, but both must be 1 or more")
    if len({prompt_key(row["prompt"]) for row in rows}) < 2:
        raise ValueError("the test set has fewer than two different questions; give it more rows")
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


def _open(checkpoints: dict[str, str], args: LatentTrainingArguments, options: dict[str, Any]) -> dict[str, Engine]:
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
        engines[kind] = engine
    return engines


def _notes_on_rows(rows: list[Any], examples: Any) -> list[str]:
    asked, notes = [prompt_key(row["prompt"]) for row in rows], []
    trained = {prompt_key(prompt) for prompt in examples["prompt"]} if hasattr(examples, "__len__") else set()
    if seen := sum(prompt in trained for prompt in asked):
        notes.append(
            f"{seen:,} of the {len(rows):,} test questions are also training rows, which flatters every model."
        )
    if repeated := len(asked) - len(set(asked)):
        notes.append(f"{repeated:,} test rows repeat a question, so the intervals are too narrow.")
    return notes
