"""A recipe's latent model beside its baselines: accuracy and passes on a whole test set, and time on llama.cpp.

  python benchmarks/tasks.py recipes/babi.yaml qa19_test.jsonl --also teacher_forced --llama_cpp .venv/llama.cpp
  python benchmarks/tasks.py recipes/babi.yaml qa19_test.jsonl --also no_pmps full_pmps_delay --more_seeds 0 1

The baselines are those of `hf-latent compare`, which would also score every point of the dial, at several times the
cost. Run it again to go on: models and scores stay in the recipe's output_dir, so empty that if the recipe changes.
"""

import argparse
import json
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean, median
from typing import Any

from support.common import report

from hf_latent import cli, load_examples
from hf_latent.cli.options import held_out
from hf_latent.cli.parser import read_recipe
from hf_latent.data.summary import spread
from hf_latent.engines.opening import open_engine
from hf_latent.evaluation import is_correct
from hf_latent.evaluation.paired import paired_difference
from hf_latent.evaluation.predicting import score_all
from hf_latent.evaluation.summary import majority_baseline, summarize
from hf_latent.evaluation.timing import LOOKUP_ROWS, count_passes, fastest_lookup, predict_in_turns
from hf_latent.hub.cards import RESULTS, read_results
from hf_latent.hub.checkpoint_folders import last_checkpoint

BASELINE = "--num_latent_steps 0 --gate_weight 0"
# What each model adds to the recipe. The first three always run.
FLAGS = {
    "latent": "",
    "chain": BASELINE,
    "answer_only": f"{BASELINE} --teacher_weight 0",
    "teacher_forced": "--latent_training teacher_forced",
    "terse_chain": f"{BASELINE} --dataset_name task:arithmetic_terse",
    "no_pmps": "--pmps_weight 0",
    "no_pmps_delay": "--pmps_delay 0",
    # The paired control for PMPS: until the default delay ends, it is the very same run as "latent". "no_pmps" drifts
    # away from the start, since its clipped gradient norm lacks the prototypes' small share.
    "full_pmps_delay": "--pmps_delay 1",
}
PLAIN = " without lookup"
Rows = list[dict[str, Any]]


def train(recipe: Path, folder: Path, added: str, chain_updates: int | None) -> None:
    if (folder / RESULTS).exists():
        return
    flags = added.split()
    if BASELINE in added:
        settings = read_results(folder.with_name("latent"))["settings"]
        updates = chain_updates if chain_updates and folder.name.endswith("chain") else settings["updates"]
        flags += ["--learning_rate", str(settings["learning_rate"]), "--max_steps", str(updates)]
    if last_checkpoint(folder):
        flags += ["--resume_from_checkpoint", "last"]
    if status := cli.main(["train", "--config", str(recipe), "--output_dir", str(folder), *flags]):
        raise SystemExit(status)


def score(folder: Path, rows: Rows, batch_size: int) -> dict[str, Any]:
    """In PyTorch and float32. `right` has a digit for each row."""
    asked = [[row["prompt"], row["completion"]] for row in rows]
    key, kept = {"rows": asked, "run": (run := read_results(folder))}, folder.with_suffix(".json")
    if kept.exists() and (found := json.loads(kept.read_text()))["key"] == key:
        return dict(found["scores"])
    engine = open_engine(str(folder), dtype="float32")
    predictions = engine.predict(rows, batch_size, progress=folder.name)
    right = score_all(is_correct, predictions, rows)
    scores = {name: value for name, value in summarize(predictions, right).items() if name not in ("seconds", "depth")}
    scores |= {
        "passes": fmean(count_passes(engine.config, one) for one in predictions),
        "right": "".join(str(int(one)) for one in right),
        "training": {name: run["settings"][name] for name in ("updates", "global_batch", "learning_rate", "hardware")}
        | {"rows": run["data"]["rows"], "seconds": run["training_seconds"]},
        "chunk_threshold": engine.config.chunk_threshold,
    }
    kept.write_text(json.dumps({"key": key, "scores": scores}))
    return scores


def time_on_llama_cpp(folders: list[Path], rows: Rows, llama_cpp: Path) -> dict[str, dict[str, Any]]:
    """Whole answers in f16, at batch 1. The models take turns, each at its fastest prompt lookup."""
    from hf_latent.engines.llamacpp.exporting import export_gguf

    with tempfile.TemporaryDirectory() as exports:
        answers, lookups = {}, {}
        for folder in folders:
            export_gguf(str(folder), target := Path(exports, folder.name), llama_cpp, "f16")
            engine = open_engine(str(target))
            lookups[folder.name] = fastest_lookup(engine.predict, spread(rows, LOOKUP_ROWS))
            answers[folder.name] = partial(engine.predict, **lookups[folder.name])
            if lookups[folder.name]:
                answers[folder.name + PLAIN] = engine.predict
        timed = predict_in_turns(answers, rows)
    seconds = {name: median(one.seconds for one in found) for name, found in timed.items()}
    return {
        name: {
            "seconds": seconds[name],
            "seconds_without_lookup": seconds.get(name + PLAIN, seconds[name]),
            "speed": seconds["chain"] / seconds[name],
            "timed_with": lookup,
            "engine": engine.runs_on,
        }
        for name, lookup in lookups.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("test", help="A file, or task:NAME.")
    parser.add_argument("--split", help="By default the test split, or the whole of a file.")
    parser.add_argument("--also", nargs="+", default=[], choices=[*FLAGS][3:])
    parser.add_argument("--more_seeds", nargs="+", type=int, default=[], help="For latent and the models of --also.")
    parser.add_argument("--chain_updates", type=int, help="Fewer for the chains, which can flatter the latents.")
    parser.add_argument("--llama_cpp", type=Path, help="The folder of its converter. Without it nothing is timed.")
    parser.add_argument("--timed_rows", type=int, default=20)
    parser.add_argument("--batch_size", type=int, default=200)
    parser.add_argument("--output", type=Path, default=Path("outputs/benchmarks/tasks.json"))
    args = parser.parse_args()
    rows = list(held_out(load_examples, args.test, args.split, "test"))
    runs = {name: FLAGS[name] for name in [*FLAGS][:3] + args.also}
    for name, seed in product(["latent", *args.also], args.more_seeds):
        runs[f"seed_{seed}-{name}"] = f"{FLAGS[name]} --seed {seed}"
    folders = [Path(read_recipe(args.recipe)["output_dir"], name) for name in runs]
    for folder in folders:
        train(args.recipe, folder, runs[folder.name], args.chain_updates)
    models = {folder.name: score(folder, rows, args.batch_size) for folder in folders}
    chain = list(map(float, models["chain"]["right"]))
    for model in models.values():
        model["minus_chain"] = paired_difference(list(map(float, model["right"])), chain)._asdict()
    if args.llama_cpp:
        for name, times in time_on_llama_cpp(folders, spread(rows, args.timed_rows), args.llama_cpp).items():
            models[name] |= times
    majority = majority_baseline([row["completion"] for row in rows], is_correct)["accuracy"]
    names = {"recipe": args.recipe.name, "test": Path(args.test).name, "llama_cpp": bool(args.llama_cpp)}
    report(argparse.Namespace(**vars(args) | names, device="cpu"), models | {"commonest answer": majority})


if __name__ == "__main__":
    main()
