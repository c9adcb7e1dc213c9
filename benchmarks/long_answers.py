"""A whole long answer from latents, with and without drafts, beside the chain-only model's plain decoding.

  python benchmarks/long_answers.py --model outputs/refunds --chain outputs/refunds-chain

Both are checkpoints, or both GGUF exports. Each answer is timed with the whole of its prompt, at batch 1.
"""

from functools import partial
from statistics import fmean

from support.common import make_parser, ratio, report, spread

from hf_latent import load_examples
from hf_latent.engines.opening import gguf_quantization, open_engine
from hf_latent.evaluation import is_correct
from hf_latent.evaluation.timing import predict_in_turns

PLAIN = "chain only"


def main() -> None:
    parser = make_parser(__doc__, "long_answers", "outputs/refunds")
    parser.set_defaults(data="task:refunds")
    parser.add_argument("--chain", default="outputs/refunds-chain")
    parser.add_argument("--questions", type=int, default=20)
    parser.add_argument("--drafts", type=int, default=6)
    args = parser.parse_args()
    latent, chain = (open_engine(name, device_map=args.device, dtype=args.dtype) for name in (args.model, args.chain))
    rows, off = list(load_examples(args.data, f"test[:{args.questions}]")), 0 if gguf_quantization(args.model) else None
    contenders = {
        name + suffix: partial(engine.predict, prompt_lookup_num_tokens=count)
        for name, engine in ((PLAIN, chain), ("latent", latent))
        for suffix, count in (("", off), (", with drafts", args.drafts))
    }
    rounds = [predict_in_turns(contenders, rows) for _ in range(args.repeats)]
    seconds = {name: [fmean(one.seconds for one in found[name]) for found in rounds] for name in contenders}
    tokens = {name: [one.token_ids for one in found] for name, found in rounds[0].items()}
    results = {
        name: {
            "accuracy": fmean(is_correct(one.answer, row["completion"]) for one, row in zip(found, rows, strict=True)),
            "latents": fmean(one.latents for one in found),
            "tokens": fmean(map(len, tokens[name])),
            "same tokens as without drafts": tokens[name] == tokens[name.partition(",")[0]],
            "seconds": spread(seconds[name]),
            "speed": ratio(seconds[PLAIN], seconds[name]),
        }
        for name, found in rounds[0].items()
    }
    report(args, results | {"engine": latent.runs_on})


if __name__ == "__main__":
    main()
