"""Time per answer at batch 1, latent against explicit, on GSM8K test questions.

  python benchmarks/latency.py

Token counts are forced to those of the real chains and answers, so the weights need no training. There are no
adapters, as after merging. It also times readable and parallel latents, and one latent step against one decoding step.
"""

from statistics import fmean
from typing import Any

import torch
from support.common import (
    bare_backbone,
    benchmark_rows,
    interleaved,
    make_parser,
    open_backbone,
    ratio,
    report,
    spread,
    untrained_readable,
    written_ids,
)
from transformers import DynamicCache

from hf_latent import LatentForCausalLM
from hf_latent.model.backbone.decoder import IncrementalDecoder
from hf_latent.model.latents.options import ReasoningOptions
from hf_latent.model.latents.rollout import LatentRollout
from hf_latent.model.readable.codec import LONGEST_CHUNK

STEPS = 24


def answers(model: LatentForCausalLM, args: Any) -> dict[str, Any]:
    kinds = [benchmark_rows(args.data, "test", args.questions, steps=kind) for kind in ("prose", "equations")]
    items = [
        {
            "ids": torch.tensor([prose["prompt"]], device=args.device),
            "answer": len(prose["answer"]),
            "prose": len(prose["chain"] + prose["cue"] + prose["answer"]),
            "equations": len(equations["chain"] + equations["cue"] + equations["answer"]),
        }
        for prose, equations in zip(*(written_ids(model, rows) for rows in kinds), strict=True)
    ]

    def contender(count: str, **options: Any) -> Any:
        return lambda item: model.generate(
            item["ids"], min_new_tokens=item[count], max_new_tokens=item[count], **options
        )

    readable = untrained_readable(model.backbone, model.tokenizer, STEPS)

    def in_chunks(item: dict[str, Any]) -> Any:
        limits = dict.fromkeys(("min_new_tokens", "max_new_tokens"), item["answer"])
        latents = 1 + item["prose"] // LONGEST_CHUNK
        return readable.generate(item["ids"], num_latent_steps=latents, chunk_threshold=0.0, **limits)

    contenders = {
        "readable, prose in the longest chunks": in_chunks,
        "explicit, prose": contender("prose", reasoning="explicit"),
        "explicit, equations": contender("equations", reasoning="explicit"),
        "6 latents": contender("answer"),
        "24 latents": contender("answer", num_latent_steps=STEPS),
        "24 latents, 3 iterations": contender("answer", num_latent_steps=STEPS, latent_iterations=3),
    }
    times = interleaved(contenders, items, args.repeats, args.device)
    return {
        "mean_tokens": {name: fmean(item[name] for item in items) for name in ("answer", "prose", "equations")},
        "seconds_per_answer": {
            name: spread([total / len(items) for total in totals]) for name, totals in times.items()
        },
        "latent_against_prose": ratio(times["explicit, prose"], times["6 latents"]),
        "latent_against_equations": ratio(times["explicit, equations"], times["6 latents"]),
        "parallel_against_sequential": ratio(times["24 latents"], times["24 latents, 3 iterations"]),
    }


@torch.no_grad()
def steps(model: LatentForCausalLM, args: Any) -> dict[str, Any]:
    """24 latent steps, against 24 steps of the bare decoder, without its head, each followed by the projection."""
    decoder, prompt = bare_backbone(model).base_model, torch.arange(3, 63, device=args.device)[None]
    primed = IncrementalDecoder(model.runner, DynamicCache(config=model.config))
    primed.feed(model.embed(prompt))
    thinker: Any = model.thinker

    def think(**options: Any) -> LatentRollout:
        reasoning = ReasoningOptions.resolve(model.config, {"num_latent_steps": STEPS, **options})
        rollout = LatentRollout(model, primed.fork(), reasoning, model.config.reply_layout("latent", STEPS))
        return rollout.think(model.embed(prompt[:, :0]))

    def ours(_: Any) -> None:
        think()

    def bare(_: Any) -> None:
        cache = primed.fork().cache
        for _ in range(STEPS):
            thinker(decoder(input_ids=prompt[:, :1], cache=cache, use_cache=True).last_hidden_state)

    def parallel(_: Any) -> None:
        rollout = think(latent_iterations=3)
        rollout.decoder.feed(rollout.latents)

    times = interleaved({"ours": ours, "bare": bare, "parallel": parallel}, [None] * 4, args.repeats, args.device)
    return {
        "latent_step_cost_against_bare": ratio(times["ours"], times["bare"]),
        "parallel_against_sequential_thinking_only": ratio(times["ours"], times["parallel"]),
    }


def main() -> None:
    parser = make_parser(__doc__, "latency", "openai-community/gpt2")
    parser.add_argument("--questions", type=int, default=8)
    args = parser.parse_args()
    model = LatentForCausalLM.from_backbone(*open_backbone(args), num_latent_steps=6)
    report(args, answers(model, args) | steps(model, args))


if __name__ == "__main__":
    main()
