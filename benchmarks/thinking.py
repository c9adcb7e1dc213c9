"""What halting and exits in latent steps save, and what they cost in accuracy, for a calibrated checkpoint.

  python benchmarks/thinking.py --model outputs/latent-exits-distilgpt2 --data task:graph

Accuracy is on all the test rows. Time is at batch 1 on the first of them. The thinking is what lies between the
prompt's pass and the pass that feeds the cue, which also takes the last latent unless the row has halted.
"""

import time
from statistics import fmean
from typing import Any

import torch
from common import benchmark_rows, interleaved, make_parser, merged_model, ratio, report
from torch import Tensor
from transformers import DynamicCache

from hf_latent import LatentForCausalLM
from hf_latent.evaluation import is_correct, predict
from hf_latent.model.backbone_stream import Stream
from hf_latent.model.latent_pass import LatentPass, Settings


class ClockedStream(Stream):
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
    stream = ClockedStream(model.backbone, DynamicCache(config=model.config))
    thought = LatentPass(model, stream, Settings.pop_from(dict(settings), model.config)).think(model.embed(ids))
    float(thought.latents.sum())
    return time.perf_counter() - (stream.started or 0)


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
            "accuracy": fmean(is_correct(one.answer, row["completion"]) for one, row in pairs),
            "latents": fmean(one.latents for one in predictions),
            "share_of_layers": fmean(sum(one.latent_depths) for one in predictions)
            / (model.config.num_latent_steps * len(model.exit_gates)),
            "thinking_speed": ratio(thinking["off"], thinking[name]),
            "answer_speed": ratio(whole["off"], whole[name]),
        }
    report(args, results)


if __name__ == "__main__":
    main()
