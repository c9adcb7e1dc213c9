"""What the exits of a calibrated checkpoint with latents save beside full depth, and what they cost in accuracy.

  python benchmarks/thinking.py --model outputs/arithmetic-readable/exits --data task:arithmetic

Accuracy is on all the test rows. Time is that of whole answers, at batch 1, on the first of them.
"""

from functools import partial
from statistics import fmean
from typing import Any

from support.common import benchmark_rows, interleaved, make_parser, merged_model, ratio, report

from hf_latent.evaluation import is_correct, predict
from hf_latent.evaluation.paired import paired_difference
from hf_latent.evaluation.predicting import score_all


def main() -> None:
    parser = make_parser(__doc__, "thinking", "outputs/arithmetic-readable/exits")
    parser.add_argument("--questions", type=int, default=1000)
    parser.add_argument("--timed_questions", type=int, default=50)
    parser.add_argument("--halt_threshold", type=float, help="By default the checkpoint's own.")
    parser.add_argument("--latent_exit_threshold", type=float, help="Likewise.")
    args = parser.parse_args()
    model, rows = merged_model(args), benchmark_rows(args.data, "test", args.questions)
    both = {
        name: getattr(args, name) or getattr(model.config, name) for name in ("halt_threshold", "latent_exit_threshold")
    }
    ways = {"halting": both | {"latent_exit_threshold": None, "early_exit": "off"}, "both": both}
    prompts = [model.tokenizer(row["prompt"], return_tensors="pt").input_ids for row in rows[: args.timed_questions]]
    answering = {name: partial(model.generate, **way) for name, way in ways.items()}
    seconds = interleaved(answering, [ids.to(args.device) for ids in prompts], args.repeats, args.device)
    results: dict[str, Any] = {"thresholds": both, "early_exit": model.config.early_exit}
    right = {}
    for name, way in ways.items():
        predictions = predict(model, rows, 100, continuous_batching=False, **way)
        right[name] = score_all(is_correct, predictions, rows)
        results[name] = {
            "accuracy": fmean(right[name]),
            "latents": fmean(prediction.latents for prediction in predictions),
            "latent_depth": fmean(depth for prediction in predictions for depth in prediction.latent_depths),
            "speed": ratio(seconds["halting"], seconds[name]),
        }
    report(args, results | {"gained": paired_difference(right["both"], right["halting"])._asdict()})


if __name__ == "__main__":
    main()
