"""Accuracy and time per answer of trained checkpoints on the same rows. Each writes as much as it likes.

  python benchmarks/trained_models.py outputs/arithmetic-chain outputs/arithmetic outputs/arithmetic-answer

Speeds are relative to the first checkpoint, at batch 1, with LoRA merged. A model with latents also gets the controls.
"""

import argparse
from pathlib import Path
from statistics import fmean
from typing import Any

from support.common import report

from hf_latent import LatentForCausalLM, load_examples
from hf_latent.evaluation import Prediction, is_correct, predict, predict_controls, summarize
from hf_latent.evaluation.timing import predict_in_turns


def score(model: LatentForCausalLM, rows: list[dict[str, Any]], batch_size: int, control_rows: int) -> dict[str, Any]:
    def summary(predictions: list[Prediction]) -> dict[str, Any]:
        found = summarize(
            predictions,
            [
                is_correct(prediction.answer, row["completion"])
                for prediction, row in zip(predictions, rows, strict=False)
            ],
        )
        return {key: found[key] for key in ("rows", "accuracy", "interval", "latents", "written_tokens")}

    options = {"continuous_batching": False}
    runs = {"own way": predict(model, rows, batch_size, **options)}
    if model.thinker is not None:
        runs |= predict_controls(model, rows[:control_rows], batch_size, max_new_tokens=4, **options)
        runs |= {
            way: predict(model, rows[:control_rows], batch_size, reasoning=way, **options)
            for way in ("explicit", "auto")
        }
    return {name: summary(predictions) for name, predictions in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoints", nargs="+")
    parser.add_argument("--source", default="task:arithmetic")
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--control_rows", type=int, default=200, help="For the controls, and a latent model's chain.")
    parser.add_argument("--timed_rows", type=int, default=30)
    parser.add_argument("--batch_size", type=int, default=100)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--output", type=Path, default=Path("outputs/benchmarks/trained_models.json"))
    args = parser.parse_args()
    rows = list(load_examples(args.source, f"test[:{args.rows}]"))
    models = {
        Path(path).name: LatentForCausalLM.from_pretrained(path, device_map=args.device).merge_adapters()
        for path in args.checkpoints
    }
    args.checkpoints = list(models)
    results = {name: score(model, rows, args.batch_size, args.control_rows) for name, model in models.items()}
    if args.timed_rows:
        timed = predict_in_turns(models, rows[: args.timed_rows])
        seconds = {name: fmean(prediction.seconds for prediction in predictions) for name, predictions in timed.items()}
        for name, own in seconds.items():
            results[name] |= {"seconds": own, "speed": seconds[args.checkpoints[0]] / own}
    report(args, results)


if __name__ == "__main__":
    main()
