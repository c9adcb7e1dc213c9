"""What each kind of step costs on llama.cpp, beside a pass that gives no output.

  python benchmarks/llama_cpp_steps.py --model small --data task:arithmetic      # a GGUF export

A whole latent step is the engine's own thinking, with our modules, less its prompt and cue, over its latents.
"""

from collections.abc import Callable
from typing import Any

from support.common import interleaved, make_parser, ratio, report, spread

from hf_latent import load_examples
from hf_latent.engines.llamacpp.runner import LlamaCppEngine

DRAFTS = 3


def main() -> None:
    parser = make_parser(__doc__, "llama_cpp_steps", "small")
    parser.add_argument("--questions", type=int, default=20)
    args = parser.parse_args()
    engine, rows = LlamaCppEngine(args.model), list(load_examples(args.data, f"test[:{args.questions}]"))
    context, items = engine.context, []
    for prompt in engine.encoder.prompt_ids(rows):
        list(engine.think(reply := engine.plan(prompt)))
        items.append((prompt, reply.latents))

    def passes(step: Callable[[Any], None] | None) -> Callable[[Any], None]:
        """The prompt, the pass that the first latent is made from, a `step` for each latent, and the closing slots."""

        def work(item: Any) -> None:
            (prompt, latents), closing = item, engine.config.reply_layout().after_latents
            context.rewind(0)
            context.feed(prompt[:-1] if engine.config.is_readable else prompt)
            context.feed(latents[:1], "state")
            for latent in latents if step else ():
                step(latent)
            if not engine.config.is_readable:
                context.feed(latents[:1] * len(closing), "logits")

        return work

    contenders = {
        "around": passes(None),
        "no output": passes(lambda latent: context.feed([latent])),
        "a state": passes(lambda latent: context.feed([latent], "state")),
        "a token": passes(lambda _: context.feed([5], "logits")),
        f"a token and {DRAFTS} drafts": passes(lambda _: context.feed([5] * (1 + DRAFTS), "logits", 1 + DRAFTS)),
        "a whole latent step": lambda item: list(engine.think(engine.plan(item[0]))),
    }
    totals, count = interleaved(contenders, items, args.repeats, "cpu"), sum(len(latents) for _, latents in items)
    around = totals.pop("around")
    steps = {
        name: [(own - rest) / count for own, rest in zip(each, around, strict=True)] for name, each in totals.items()
    }
    results = {
        name: {"seconds": spread(each), "/ no output": ratio(each, steps["no output"])} for name, each in steps.items()
    }
    results["a whole latent step"]["/ a token"] = ratio(steps["a whole latent step"], steps["a token"])
    report(args, results | {"engine": engine.runs_on, "latents": engine.config.latent_training})


if __name__ == "__main__":
    main()
