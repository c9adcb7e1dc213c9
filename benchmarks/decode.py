"""Tokens per second with exits and prompt lookup, beside the bare backbone's stock `generate` and its peers.

  python benchmarks/decode.py --model outputs/exits-smollm2-instruct

LoRA is merged everywhere. It times whole answers to the first GSM8K test questions, whether they end or not. Text that
loops flatters any drafter, so it is also reported apart. The peers take one row at a time: Transformers' prompt lookup,
and that of `economize` if it is installed. Only a model with linear maps is also timed skipping; its agreement is the
share of its tokens that full depth would also choose after the same text.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from statistics import fmean
from typing import Any

import torch
from support.common import bare_backbone, benchmark_rows, make_parser, merged_model, ratio, report, seconds
from torch import Tensor

from hf_latent import LatentForCausalLM
from hf_latent.data.encoding import Encoder

STOCK = "stock"
# An answer loops if fewer than this share of its 8-grams are distinct.
LOOPING_BELOW = 0.8
Batch = dict[str, Tensor]


def loops(tokens: list[int]) -> bool:
    grams = [tuple(tokens[start : start + 8]) for start in range(max(1, len(tokens) - 7))]
    return len(set(grams)) < LOOPING_BELOW * len(grams)


def contenders(model: LatentForCausalLM, batch_size: int, args: Any) -> dict[str, Callable[..., Any]]:
    bare = bare_backbone(model)
    ours = partial(model.generate, reasoning="explicit", return_dict_in_generate=True)
    verified = partial(ours, early_exit="verified", exit_threshold=args.draft_threshold)
    found = {
        "off": partial(ours, early_exit="off"),
        "lookup": partial(ours, early_exit="off", prompt_lookup_num_tokens=args.lookup_tokens),
        "verified": verified,
        "verified with lookup": partial(verified, prompt_lookup_num_tokens=args.lookup_tokens),
    }
    if model.config.exit_map == "linear":
        skipping = {"exit_threshold": args.skip_threshold, "skip_min_probability": args.skip_min_probability}
        found["skip"] = partial(ours, early_exit="skip", **skipping)
    for tokens in args.peer_tokens if batch_size == 1 else ():
        found[f"stock lookup, {tokens} tokens"] = partial(bare.generate, prompt_lookup_num_tokens=tokens)
        if find_spec("economize"):
            economize, lookup = import_module("economize"), import_module("economize.techniques.lookup")
            decoding = economize.DecodeConfig(cycle_length=tokens + 1)
            peer = economize.apply(bare_backbone(model), lookup.LookupConfig(), decoding=decoding)
            found[f"economize lookup, {tokens} tokens"] = peer.generate
    return {STOCK: bare.generate} | {name: one for name, one in found.items() if name in (args.only or found)}


@torch.no_grad()
def agreement(model: LatentForCausalLM, prompts: list[list[int]], answers: list[list[int]]) -> float:
    agrees = []
    for prompt, answer in zip(prompts, answers, strict=True):
        ids = torch.tensor([prompt + answer], device=model.device)
        logits = model(ids[:, :-1], logits_to_keep=len(answer)).logits[:, -len(answer) :]
        agrees += (logits.argmax(-1) == ids[:, -len(answer) :])[0].tolist()
    return fmean(agrees)


def measure(model: LatentForCausalLM, prompts: list[list[int]], batch_size: int, args: Any) -> dict[str, Any]:
    """The contenders take turns on every batch, so that drift hits all alike."""
    starts, eos = range(0, len(prompts), batch_size), model.tokenizer.eos_token_id
    batches = [model.tokenizer.pad({"input_ids": prompts[i : i + batch_size]}, return_tensors="pt") for i in starts]
    # By contender: each row's tokens and their depths, and its seconds in each repeat.
    answers: dict[str, dict[int, list[int]]] = defaultdict(dict)
    depths: dict[str, dict[int, list[int]]] = defaultdict(dict)
    times: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    racing = contenders(model, batch_size, args)

    def run(name: str, start: int, batch: Batch, tokens: int) -> None:
        output = racing[name](**batch.to(args.device), max_new_tokens=tokens, do_sample=False)
        written = getattr(output, "sequences", output)[:, batch["input_ids"].shape[1] :]
        layers = getattr(output, "exit_depths", torch.full_like(written, model.runner.depth))
        for row, (ids, used) in enumerate(zip(written.tolist(), layers.tolist(), strict=True), start):
            end = ids.index(eos) + 1 if eos in ids else len(ids)
            answers[name][row], depths[name][row] = ids[:end], used[:end]

    refusals = {}
    for name in list(racing):
        try:
            run(name, 0, batches[0], 4)
        except Exception as error:  # A peer may not fit this model, or this version of Transformers.
            if not name.startswith("economize"):
                raise
            refusals[name] = {"not_run": repr(error)}
            del racing[name]
    for start, batch in list(zip(starts, batches, strict=True)) * args.repeats:
        for name in racing:
            taken = seconds(partial(run, name, start, batch, args.tokens), args.device)
            for row in range(start, start + len(batch["input_ids"])):
                times[name][row].append(taken / len(batch["input_ids"]))

    def pace(name: str, rows: list[int]) -> list[float]:
        tokens = sum(len(answers[name][row]) for row in rows)
        return [sum(repeat) / tokens for repeat in zip(*(times[name][row] for row in rows), strict=True)]

    groups = {"all": list(answers[STOCK])}
    for kind, is_looping in (("no loop", False), ("looping", True)) if batch_size == 1 else ():
        groups[kind] = [row for row, tokens in answers[STOCK].items() if loops(tokens) == is_looping]
    results: dict[str, Any] = {"answers": {kind: len(rows) for kind, rows in groups.items()}}
    results["answers"]["cut off"] = sum(tokens[-1] != eos for tokens in answers[STOCK].values())
    for name in racing:
        used = [depth for row in depths[name].values() for depth in row]
        results[name] = {
            "tokens_per_second": 1 / fmean(pace(name, groups["all"])),
            "speed": {kind: ratio(pace(STOCK, rows), pace(name, rows)) for kind, rows in groups.items() if rows},
            "equal_to_stock": sum(answers[name][row] == tokens for row, tokens in answers[STOCK].items()),
            "left_early": fmean(depth < model.runner.depth for depth in used),
        }
    if "skip" in racing:
        results["skip"]["agreement"] = agreement(model, prompts, list(answers["skip"].values()))
    return results | refusals


def main() -> None:
    parser = make_parser(__doc__, "decode", "outputs/exits-smollm2-instruct")
    parser.add_argument("--questions", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=160, help="The most tokens of one answer.")
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[1, 4, 8, 16])
    parser.add_argument("--draft_threshold", type=float, help="By default 0.3 for linear maps, and else the model's.")
    parser.add_argument("--lookup_tokens", type=int, default=6)
    parser.add_argument("--peer_tokens", type=int, nargs="*", default=[2, 5, 10], help="The peers' drafts a round.")
    parser.add_argument("--skip_threshold", type=float, default=0.85)
    parser.add_argument("--skip_min_probability", type=float, default=0.5)
    parser.add_argument("--exit_layers", type=int, nargs="+", help="Use only these of the trained exits.")
    parser.add_argument("--only", nargs="+", help="Only these contenders, beside stock.")
    args = parser.parse_args()
    model = merged_model(args)
    model.config.exit_layers = args.exit_layers or model.config.exit_layers
    if args.draft_threshold is None:
        args.draft_threshold = 0.3 if model.config.exit_map == "linear" else model.config.exit_threshold
    prompts = Encoder(model.tokenizer, model.config).prompt_ids(benchmark_rows(args.data, "test", args.questions))
    report(args, {f"batch {size}": measure(model, prompts, size, args) for size in args.batch_sizes})


if __name__ == "__main__":
    main()
