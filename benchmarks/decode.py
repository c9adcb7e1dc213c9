"""Tokens per second with exits off, skipped and verified, beside the bare backbone's stock `generate`.

  python benchmarks/decode.py --model outputs/exits-smollm2

LoRA is merged everywhere. It times the first GSM8K test questions whose answer, with exits off, ends by itself: a
repetition loop would flatter the exits. Every contender writes as many tokens as exits off does.
Agreement is on free-running text: the share of its tokens that full depth would also choose after the same prefix.
That of skipping is also measured on more questions than are timed, in batches, which change no row's result.
"""

from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

import torch
from common import bare_backbone, gsm8k, interleaved, make_parser, merged_model, ratio, report, spread

from hf_latent import LatentForCausalLM
from hf_latent.evaluation import predict

LIMITS = ("min_new_tokens", "max_new_tokens")
Modes = dict[str, dict[str, Any]]
# A question, the tokens that answered it, and their depths.
Text = tuple[str, list[int], list[int]]


@torch.no_grad()
def quality(model: LatentForCausalLM, texts: list[Text], may_end: bool = True) -> dict[str, Any]:
    if not texts:
        return {"answers": 0}
    agreement, distinct = [], []
    for question, tokens, _ in texts:
        ids = torch.tensor([model.tokenizer(question).input_ids + tokens], device=model.device)
        logits = model(ids[:, :-1], logits_to_keep=len(tokens)).logits[:, -len(tokens) :]
        if not may_end:
            logits[..., model.generation_config.eos_token_id] = -torch.inf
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
    questions, encode = list(lengths), partial(model.tokenizer, return_tensors="pt", padding=True)
    groups = [tuple(questions[start : start + batch_size]) for start in range(0, len(questions), batch_size)]
    limits = {group: round(fmean(lengths[question] for question in group)) for group in groups}
    batches = {
        group: {**encode(list(group)).to(args.device), **dict.fromkeys(LIMITS, n)} for group, n in limits.items()
    }
    tokens = sum(len(group) * limit for group, limit in limits.items())
    written: dict[str, dict[str, Text]] = {}

    def contender(name: str, target: Any, **options: Any) -> dict[str, Callable[..., Any]]:
        def run(group: tuple[str, ...]) -> None:
            output = target.generate(**batches[group], do_sample=False, return_dict_in_generate=True, **options)
            if target is model:
                rows = output.sequences[:, -output.exit_depths.shape[1] :].tolist(), output.exit_depths.tolist()
                written.setdefault(name, {}).update({text[0]: text for text in zip(group, *rows, strict=True)})

        return {name: run}

    contenders, results = contender("bare", bare_backbone(model)), {}
    for name, mode in modes.items():
        contenders |= contender(name, model, **mode) if batch_size == 1 or name != "verified" else {}
    if layer := (model.config.exit_layers[-1] + 1 if args.assistant_layer is None else args.assistant_layer):
        assisted = contender("assistant_early_exit", bare_backbone(model), assistant_early_exit=layer)
        try:
            assisted["assistant_early_exit"](groups[0])
            contenders |= assisted
        except Exception as error:
            results["assistant_early_exit"] = {"does_not_run": f"{type(error).__name__}: {error}"}
    times = interleaved(contenders, groups, args.repeats, args.device)
    for name, totals in times.items():
        results[name] = {
            "tokens_per_second": spread([tokens / total for total in totals]),
            "speed_against_off": ratio(times["off"], totals),
        }
    for name, texts in written.items():
        same = sum(text[1] == written["off"][question][1] for question, text in texts.items())
        results[name]["text"] = quality(model, list(texts.values()), may_end=False) | {"equal_to_off": same}
    return results


def main() -> None:
    parser = make_parser(__doc__, "decode", "outputs/exits-smollm2")
    parser.add_argument("--questions", type=int, default=16)
    parser.add_argument("--agreement_questions", type=int, default=96)
    parser.add_argument("--tokens", type=int, default=128, help="The most tokens of one answer.")
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--skip_threshold", type=float, default=0.8)
    parser.add_argument("--draft_threshold", type=float, default=0.3)
    parser.add_argument("--assistant_layer", type=int, help="By default the last exit; 0 leaves it out.")
    parser.add_argument("--exit_layers", type=int, nargs="+", help="Use only these of the trained exits.")
    args = parser.parse_args()
    model = merged_model(args)
    model.config.exit_layers = args.exit_layers or model.config.exit_layers
    questions = [row["prompt"] for row in gsm8k(args.data, f"test[:{max(args.questions, args.agreement_questions)}]")]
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
    results |= {f"batch {size}": measure(model, lengths, size, modes, args) for size in args.batch_sizes}
    report(args, results)


if __name__ == "__main__":
    main()
