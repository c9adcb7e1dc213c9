"""What rewards add to a readable model that had too few chains, beside more supervised updates of equal cost.

  python benchmarks/grpo.py --seeds 0 1 2

A pretrained --model trains through LoRA, as in docs/results.md. A last run starts from the rewarded model, with a cost
for each latent. With --output_dir, a second call skips the runs that have ended, so empty it if their options change.
"""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from peft import LoraConfig
from support.common import make_parser, report

from hf_latent import LatentGRPOConfig, LatentGRPOTrainer, LatentTrainer, LatentTrainingArguments, load_examples
from hf_latent.evaluation import is_correct, predict
from hf_latent.evaluation.predicting import score_all

# A random model needs the demo's optimizer.
FROM_SCRATCH = {"use_muon": True, "learning_rate": 5e-3, "warmup_steps": 0.05, "adam_beta2": 0.98}


def measure(args: Any, seed: int, folder: str) -> dict[str, Any]:
    rows, results = load_examples(args.data, f"train[:{args.chains + args.questions}]"), {}
    test = list(load_examples(args.test) if args.test else load_examples(args.data, "test"))[: args.test_rows]
    chains, questions = rows.take(args.chains), rows.skip(args.chains).remove_columns("steps")
    held, questions = questions.take(args.held_out_rows), questions.skip(args.held_out_rows)
    shared = {"seed": seed, "save_strategy": "no", "logging_steps": 0.1, "disable_tqdm": True}
    shared |= {"per_device_eval_batch_size": args.replies, "use_cpu": args.device == "cpu", "tf32": args.tf32}

    def finish(name: str, make_trainer: Callable[[], Any]) -> float:
        """Returns the seconds of the updates."""
        if not (kept := Path(folder, f"{name}.json")).exists():
            seconds = (trainer := make_trainer()).train().metrics["train_runtime"]
            trainer.save_model()
            found = predict(trainer.model, test, args.replies)
            result = {
                "accuracy": fmean(score_all(is_correct, found, test)),
                "latents": fmean(one.latents for one in found),
                "chunk_threshold": trainer.model.config.chunk_threshold,
                "updates": trainer.state.global_step,
                "seconds": seconds,
            }
            kept.write_text(json.dumps(result))
        results[name] = json.loads(kept.read_text())
        print(name, results[name], flush=True)
        return float(results[name]["seconds"])

    def supervised(name: str, updates: int) -> float:
        own = FROM_SCRATCH | {"per_device_train_batch_size": 32} if args.model == "tiny" else {}
        run = {"latent_training": "readable", "max_steps": updates, "pmps_delay": args.pmps_delay}
        settings = LatentTrainingArguments(f"{folder}/{name}", eval_strategy="no", **run, **shared, **own)
        lora = None if own else LoraConfig(r=32, lora_alpha=32, target_modules="all-linear")
        return finish(name, partial(LatentTrainer, args.model, settings, None, chains, held, peft_config=lora))

    def rewarded(name: str, start: str, updates: int, **own: Any) -> float:
        own |= {"per_device_train_batch_size": args.replies, "learning_rate": args.learning_rate}
        settings = LatentGRPOConfig(f"{folder}/{name}", max_steps=updates, **shared, **own)
        return finish(name, partial(LatentGRPOTrainer, f"{folder}/{start}", None, settings, questions, held))

    first = supervised("start", args.updates)
    second = rewarded("rewarded", "start", args.rewarded_updates)
    if args.cost_updates:
        rewarded("with a cost", "rewarded", args.cost_updates, latent_cost=args.latent_cost)
    supervised("more updates", round(args.updates * (1 + second / first)))
    return results


def main() -> None:
    parser = make_parser(__doc__, "grpo", "tiny")
    parser.set_defaults(data="task:chain")
    parser.add_argument("--test", help="By default the test split of --data.")
    rows = {"chains": 400, "questions": 8000, "held_out_rows": 500, "test_rows": 1000}
    for name, default in (
        rows | {"updates": 500, "rewarded_updates": 250, "cost_updates": 500, "replies": 256}
    ).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--learning_rate", type=float, default=2e-4, help="That of the rewarded runs.")
    parser.add_argument("--pmps_delay", type=float, help="That of the supervised runs.")
    parser.add_argument("--latent_cost", type=float, default=0.02)
    parser.add_argument("--tf32", action="store_true", default=None, help="Faster on a recent GPU.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--output_dir", help="Where the models stay. By default they are deleted.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = vars(args).pop("output_dir") or scratch
        report(args, {f"seed {seed}": measure(args, seed, f"{folder}/{seed}") for seed in args.seeds})


if __name__ == "__main__":
    main()
