"""What halting and exits in latent steps save, and what they cost in accuracy, for a calibrated checkpoint.

  python benchmarks/thinking.py --model outputs/latent-exits-distilgpt2 --data task:graph

Accuracy is on all the test rows. Time is at batch 1 on the first of them. The thinking is what lies between the
prompt's pass and the pass that feeds the cue, which also takes the last latent unless the row has halted.
"""

import time
from statistics import fmean
from typing import Any

import torch
from support.common import benchmark_rows, interleaved, make_parser, merged_model, ratio, report
from torch import Tensor
from transformers import DynamicCache

from hf_latent import LatentForCausalLM
from hf_latent.evaluation import is_correct, predict
from hf_latent.model.backbone.decoder import IncrementalDecoder
from hf_latent.model.latents.options import ReasoningOptions
from hf_latent.model.latents.rollout import LatentRollout


class ClockedDecoder(IncrementalDecoder):
    """Notes when its first pass, the prompt's, was over."""

    started: float | None = None

    def feed(self, *args: Any, **kwargs: Any) -> Tensor:
        states = super().feed(*args, **kwargs)
        if self.started is None:
            float(states.sum())
            self.started = time.perf_counter()
        return states


@torch.no_grad()
def thinking_seconds(model: LatentForCausalLM, ids: Tensor, settings: dict[str, Any]) -> float:
    decoder = ClockedDecoder(model.runner, DynamicCache(config=model.config))
    rollout = LatentRollout(
        model, decoder, ReasoningOptions.resolve(model.config, settings), model.config.reply_layout()
    ).think(model.embed(ids))
    float(rollout.latents.sum())
    return time.perf_counter() - (decoder.started or 0)


def main() -> None:
    parser = make_parser(__doc__, "thinking", "outputs/latent-exits-distilgpt2")
    parser.add_argument("--questions", type=int, default=1000)
    parser.add_argument("--timed_questions", type=int, default=24)
    parser.add_argument("--halt_threshold", type=float, help="By default the checkpoint's own.")
    parser.add_argument("--latent_exit_threshold", type=float, help="Likewise.")
    args = parser.parse_args()
    model, rows = merged_model(args), benchmark_rows(args.data, "test", args.questions)
    names = ("halt_threshold", "latent_exit_threshold")
    calibrated = {name: getattr(args, name) or getattr(model.config, name) for name in names}
    off = dict.fromkeys(calibrated)
    ways = {"off": off, **{name: off | {name: value} for name, value in calibrated.items()}, "both": calibrated}
    prompts = [model.tokenizer(row["prompt"], return_tensors="pt").input_ids for row in rows[: args.timed_questions]]
    prompts = [ids.to(args.device) for ids in prompts]
    answering = {name: lambda ids, way=way: model.generate(ids, **way) for name, way in ways.items()}
    whole = interleaved(answering, prompts, args.repeats, args.device)
    thinking = {name: [0.0] * args.repeats for name in ways}
    for repeat in range(args.repeats):
        for ids in prompts:
            for name, way in ways.items():
                thinking[name][repeat] += thinking_seconds(model, ids, way)
    results: dict[str, Any] = {"thresholds": calibrated}
    for name, way in ways.items():
        predictions = predict(model, rows, 100, continuous_batching=False, **way)
        pairs = zip(predictions, rows, strict=True)
        results[name] = {
            "accuracy": fmean(is_correct(prediction.answer, row["completion"]) for prediction, row in pairs),
            "latents": fmean(prediction.latents for prediction in predictions),
            "share_of_layers": fmean(sum(prediction.latent_depths) for prediction in predictions)
            / (model.config.num_latent_steps * model.runner.depth),
            "thinking_speed": ratio(thinking["off"], thinking[name]),
            "answer_speed": ratio(whole["off"], whole[name]),
        }
    report(args, results)


if __name__ == "__main__":
    main()
