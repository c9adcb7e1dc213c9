"""Tokens per second with exits off, skipped and verified, beside the bare backbone's stock `generate`.

  python benchmarks/decode.py --model outputs/exits-smollm2

LoRA is merged everywhere. It times the first GSM8K test questions whose answer, with exits off, ends by itself: a
repetition loop would flatter the exits. No contender may write more tokens than that answer has, or in a batch than
the shortest has, and none is forced to go on.
Agreement is on free-running text: the share of its tokens that full depth would also choose after the same prefix.
That of skipping is also measured on more questions than are timed, in batches, which change no row's result.
"""

from collections import defaultdict
from functools import partial
from statistics import fmean, median_low
from typing import Any

import torch
from common import bare_backbone, benchmark_rows, interleaved, make_parser, merged_model, ratio, report, spread

from hf_latent import LatentForCausalLM
from hf_latent.evaluation import predict

Modes = dict[str, dict[str, Any]]
# A question, the tokens that answered it, and their depths.
Text = tuple[str, list[int], list[int]]


@torch.no_grad()
def quality(model: LatentForCausalLM, texts: list[Text]) -> dict[str, Any]:
    if not texts:
        return {"answers": 0}
    agreement, distinct = [], []
    for question, tokens, _ in texts:
        ids = torch.tensor([model.tokenizer(question).input_ids + tokens], device=model.device)
        logits = model(ids[:, :-1], logits_to_keep=len(tokens)).logits[:, -len(tokens) :]
        agreement += (logits.argmax(-1) == ids[:, -len(tokens) :])[0].tolist()
        grams = [tuple(tokens[start : start + 8]) for start in range(max(1, len(tokens) - 7))]
        distinct.append(len(set(grams)) / len(grams))
    return {
        "answers": len(texts),
        "tokens": len(agreement),
        "agreement": fmean(agreement),
        "mean_depth": fmean(depth for _, _, depths in texts for depth in depths),
        "distinct_8grams": fmean(distinct),
    }


def measure(
    model: LatentForCausalLM, lengths: dict[str, int], batch_size: int, modes: Modes, args: Any
) -> dict[str, Any]:
    questions, bare = list(lengths), bare_backbone(model)
    groups = [tuple(questions[start : start + batch_size]) for start in range(0, len(questions), batch_size)]
    batches = {
        group: model.tokenizer(list(group), return_tensors="pt", padding=True).to(args.device) for group in groups
    }
    written: dict[str, dict[str, Text]] = defaultdict(dict)

    def run(name: str, target: Any, options: dict[str, Any], group: tuple[str, ...]) -> None:
        limit = min(lengths[question] for question in group)
        output = target.generate(**batches[group], max_new_tokens=limit, return_dict_in_generate=True, **options)
        tokens = output.sequences[:, batches[group]["input_ids"].shape[1] :]
        depths = output.get("exit_depths", torch.full_like(tokens, len(model.exit_gates)))
        for question, ids, used in zip(group, tokens.tolist(), depths.tolist(), strict=True):
            end = ids.index(eos) + 1 if (eos := model.tokenizer.eos_token_id) in ids else len(ids)
            written[name][question] = question, ids[:end], used[:end]

    contenders = {"bare": partial(run, "bare", bare, {})}
    contenders |= {
        name: partial(run, name, model, mode) for name, mode in modes.items() if batch_size == 1 or name != "verified"
    }
    results: dict[str, Any] = {}
    for layer in args.assistant_layers:
        name = f"assistant_early_exit={layer}"
        # A copy of its own, because a failure leaves the config changed.
        assisted = partial(run, name, bare_backbone(model), {"assistant_early_exit": layer})
        try:
            assisted(groups[0])
            contenders[name] = assisted
        except Exception as error:
            results[name] = {"does_not_run": f"{type(error).__name__}: {error}"}
    times = interleaved(contenders, groups, args.repeats, args.device)
    paces = {
        name: [total / sum(len(ids) for _, ids, _ in written[name].values()) for total in totals]
        for name, totals in times.items()
    }
    for name, pace in paces.items():
        results[name] = {
            "tokens_per_second": spread([1 / seconds for seconds in pace]),
            "speed_against_off": ratio(paces["off"], pace),
            "equal_to_off": sum(ids == written["off"][question][1] for question, ids, _ in written[name].values()),
        }
        results[name] |= quality(model, list(written[name].values())) if name in modes else {}
    return results


def main() -> None:
    parser = make_parser(__doc__, "decode", "outputs/exits-smollm2")
    parser.add_argument("--questions", type=int, default=16)
    parser.add_argument("--agreement_questions", type=int, default=96)
    parser.add_argument("--tokens", type=int, default=160, help="The most tokens of one answer.")
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--skip_threshold", type=float, default=0.85)
    parser.add_argument("--skip_min_probability", type=float, default=0.5)
    parser.add_argument("--draft_threshold", type=float, default=0.3)
    parser.add_argument("--assistant_layers", type=int, nargs="*", help="By default the middle exit; empty for none.")
    parser.add_argument("--exit_layers", type=int, nargs="+", help="Use only these of the trained exits.")
    args = parser.parse_args()
    model = merged_model(args)
    model.generation_config.do_sample, model.config.skip_min_probability = False, args.skip_min_probability
    model.config.exit_layers = args.exit_layers or model.config.exit_layers
    if args.assistant_layers is None:
        args.assistant_layers = [median_low(model.config.exit_layers) + 1]
    questions = [
        row["prompt"] for row in benchmark_rows(args.data, "test", max(args.questions, args.agreement_questions))
    ]
    thresholds = {"off": None, "skip": args.skip_threshold, "verified": args.draft_threshold}
    modes = {
        name: {"reasoning": "explicit", "early_exit": name, "exit_threshold": value}
        for name, value in thresholds.items()
    }
    answers, results = {}, {}
    for name in ("off", "skip"):
        predictions = predict(model, questions, 32, max_new_tokens=args.tokens, **modes[name])
        answers[name] = sorted(zip(questions, predictions, strict=True), key=lambda pair: pair[1].cut_off)
        results[f"untimed, {name}"] = {
            kind: quality(
                model, [(q, one.token_ids, one.exit_depths) for q, one in answers[name] if one.cut_off == cut]
            )
            for kind, cut in (("ended", False), ("cut_off", True))
        }
    lengths = {question: len(one.token_ids) for question, one in answers["off"][: args.questions]}
    results["timed_answers_that_never_end"] = sum(one.cut_off for _, one in answers["off"][: args.questions])
    results |= {f"batch {size}": measure(model, lengths, size, modes, args) for size in args.batch_sizes}
    report(args, results)


if __name__ == "__main__":
    main()
