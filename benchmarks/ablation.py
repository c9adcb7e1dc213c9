"""What each loss term buys: recipes on the generated tasks, with the same seeds and number of updates.

  python benchmarks/ablation.py --jobs 2
  python benchmarks/ablation.py recipes/ablation/codi.yaml my-variant.yaml --tasks chain
  python benchmarks/ablation.py recipes/ablation/codi-pmps.yaml --vary 'pmps_weight: 2' --set 'num_latent_steps: 3'

A variant is a training recipe. Finished runs are kept and an interrupted one is resumed, so run it again to go on.
The curves are measured on validation questions, and the final accuracy and the controls on test questions.
"""

import argparse
import hashlib
import json
import multiprocessing
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import datasets
import torch
import yaml
from transformers import PrinterCallback

from hf_latent.cli.parser import read_recipe
from hf_latent.cli.train import build_trainer
from hf_latent.data.tasks import generate_rows
from hf_latent.evaluation import is_correct, predict, predict_controls
from hf_latent.hub.cards import hardware
from hf_latent.hub.checkpoint_folders import last_checkpoint

ARMS = (
    "answer-only",
    "explicit",
    "codi",
    "codi-faithful",
    "codi-pmps",
    "codi-pmps-embeddings",
    "codi-pmps-no-bias",
    "codi-step-target",
    "sim-cot",
    "coconut",
    "everything",
    "teacher-forced",
)
RECIPES = Path(__file__).parents[1] / "recipes/ablation"
CURVE_ROWS, CURVE_EVERY, GOAL = 250, 50, 0.9
CONTROLS = ("no_latents", "other_latents", "noise")


class Recipe(NamedTuple):
    name: str
    settings: dict[str, Any]


def changes(text: str) -> dict[str, Any]:
    """`key: value, key: value`, as in YAML."""
    try:
        return dict(yaml.safe_load(f"{{{text}}}"))
    except yaml.YAMLError as error:
        raise ValueError(text) from error


def folder_of(args: argparse.Namespace, recipe: Recipe, task: str, seed: int) -> Path:
    """Keyed on the settings, so that an edited recipe is run again."""
    digest = hashlib.sha256(json.dumps([recipe.settings, args.updates], sort_keys=True).encode()).hexdigest()
    return args.output_dir / f"{task}-{seed}-{digest[:8]}" / recipe.name.partition(" with ")[0]


def run_one(args: argparse.Namespace, recipe: Recipe, task: str, seed: int) -> dict[str, Any]:
    folder = folder_of(args, recipe, task, seed)
    if (done := folder / "ablation.json").exists():
        return json.loads(done.read_text())
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe.settings))
    batch_size = recipe.settings.get("per_device_train_batch_size", 8)
    shared = {
        "config": folder / "recipe.yaml",
        "dataset_name": f"task:{task}",
        "dataset_train_split": f"train[:{args.updates * batch_size}]",
        "dataset_test_split": f"validation[:{CURVE_ROWS}]",
        "output_dir": folder,
        "seed": seed,
        "max_steps": args.updates,
        "per_device_eval_batch_size": CURVE_ROWS,
        "eval_strategy": "steps",
        "eval_steps": CURVE_EVERY,
        "logging_steps": CURVE_EVERY,
        "save_steps": 4 * CURVE_EVERY,
        "save_total_limit": 1,
        "disable_tqdm": True,
    }
    trainer = build_trainer([text for name, value in shared.items() for text in (f"--{name}", str(value))])
    trainer.remove_callback(PrinterCallback)
    trainer.train(last_checkpoint(folder))
    trainer.save_model()
    model, test = trainer.model, generate_rows(task, "test")
    runs = {"accuracy": predict(model, test, CURVE_ROWS)}
    runs |= predict_controls(model, test, CURVE_ROWS, max_new_tokens=8) if model.thinker is not None else {}
    result: dict[str, Any] = {
        name: fmean(
            is_correct(prediction.answer, row["completion"]) for prediction, row in zip(answers, test, strict=True)
        )
        for name, answers in runs.items()
    }
    result["latents"] = fmean(prediction.latents for prediction in runs["accuracy"])
    result["hardware"] = hardware(model.device)
    result["curve"] = [
        [entry["step"], entry["eval_accuracy"]] for entry in trainer.state.log_history if "eval_accuracy" in entry
    ]
    (scratch := folder / "_ablation.json").write_text(json.dumps(result))
    scratch.replace(done)
    print(f"{task}, {recipe.name}, seed {seed}: {result['accuracy']:.1%}", flush=True)
    return result


def table(results: dict[tuple[str, str], list[dict[str, Any]]]) -> str:
    lines = [
        f"| Task | Training | Accuracy (range) | Updates to {GOAL:.0%} | Latents | No latents | Another's | Noise |",
        "|---" * 8 + "|",
    ]
    for (task, name), runs in results.items():
        scores = [100 * run["accuracy"] for run in runs]
        reached = [next((str(step) for step, score in run["curve"] if score >= GOAL), "–") for run in runs]
        controls = [f"{100 * fmean(run[key] for run in runs):.0f}" if key in runs[0] else "" for key in CONTROLS]
        cells = [
            task,
            name,
            f"{fmean(scores):.1f} ({min(scores):.1f}–{max(scores):.1f})",
            ", ".join(reached),
            f"{fmean(run['latents'] for run in runs):.1f}",
            *controls,
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def plot(results: dict[tuple[str, str], list[dict[str, Any]]], tasks: list[str], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5 * len(tasks), 4.2), layout="constrained")
    panels = dict(zip(tasks, figure.subplots(1, len(tasks), squeeze=False)[0], strict=True))
    for (task, name), runs in results.items():
        steps = [step for step, _ in runs[0]["curve"]]
        scores = 100 * torch.tensor([[score for _, score in run["curve"]] for run in runs])
        (line,) = panels[task].plot(steps, scores.mean(0), label=name if task == tasks[0] else None)
        panels[task].fill_between(
            steps, scores.amin(0), scores.amax(0), color=line.get_color(), alpha=0.12, linewidth=0
        )
        panels[task].set(title=task, xlabel="updates", ylabel="validation accuracy, % (mean and range)", ylim=(0, 102))
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipes", nargs="*", type=Path, default=[RECIPES / f"{arm}.yaml" for arm in ARMS])
    parser.add_argument("--vary", nargs="+", type=changes, default=[], help="Each adds the last recipe, so changed.")
    parser.add_argument("--set", type=changes, default={}, help="Changes every recipe.")
    parser.add_argument("--tasks", nargs="+", default=["chain", "graph"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--updates", type=int, default=800)
    parser.add_argument(
        "--jobs", type=int, default=1, help="Runs at a time, each on one core, and on the GPU if there is one."
    )
    parser.add_argument("--output_dir", type=Path, default=Path("outputs/ablation"))
    args = parser.parse_args()
    recipes = [Recipe(path.stem, read_recipe(str(path)) | args.set) for path in args.recipes]
    name, settings = recipes[-1]
    for change in args.vary:
        shown = yaml.safe_dump(change, default_flow_style=True, sort_keys=False, width=200).strip()[1:-1]
        recipes.append(Recipe(f"{name} with {shown}", settings | change))
    if len({recipe.name for recipe in recipes}) < len(recipes):
        parser.error("two recipes have the same name")
    runs = [(args, recipe, task, seed) for seed in args.seeds for task in args.tasks for recipe in recipes]
    with multiprocessing.get_context("spawn").Pool(args.jobs) as pool:
        finished = pool.starmap(run_one, runs, chunksize=1)
    results: dict[tuple[str, str], list[dict[str, Any]]] = {
        (task, recipe.name): [] for task in args.tasks for recipe in recipes
    }
    for (_, recipe, task, _), result in zip(runs, finished, strict=True):
        results[task, recipe.name].append(result)
    (args.output_dir / "table.md").write_text(table(results))
    each = (
        json.dumps({"task": task, "recipe": recipe.name, "seed": seed, **result}) + "\n"
        for (_, recipe, task, seed), result in zip(runs, finished, strict=True)
    )
    (args.output_dir / "runs.jsonl").write_text("".join(each))
    plot(results, args.tasks, args.output_dir / "curves.png")
    print(table(results))


if __name__ == "__main__":
    main()
