"""Tokens per second with exits off, skipped and verified, beside the bare backbone's stock `generate`.

  python benchmarks/decode.py --model outputs/exits-smollm2

LoRA is merged everywhere. For each GSM8K test question, every contender writes as many tokens as exits off does.
Agreement is on free-running text: the share of its tokens that full depth would also choose after the same prefix.
That of skipping is measured on more questions than are timed, in batches, which change no row's result.
"""

import copy
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

import torch
from common import gsm8k, interleaved, make_parser, ratio, report, spread

from hf_latent import LatentForCausalLM
from hf_latent.evaluation import predict
from hf_latent.evaluation.summary import costs
from hf_latent.model.backbone import decoder_layers

LIMITS = ("min_new_tokens", "max_new_tokens")
Modes = dict[str, dict[str, Any]]


def bare_backbone(model: LatentForCausalLM) -> Any:
    """The backbone with no hooks. It shares the weights, so that neither is luckier in memory."""
    bare = copy.deepcopy(model.backbone, {id(weight): weight for weight in model.parameters()})
    for layer in decoder_layers(bare):
        del layer.forward
    return bare


@torch.no_grad()
def quality(model: LatentForCausalLM, questions: list[str], batch_size: int, **options: Any) -> dict[str, Any]:
    predictions = predict(model, questions, batch_size, **options)
    agreement, distinct = [], []
    for question, one in zip(questions, predictions, strict=True):
        tokens = one.token_ids
        ids = torch.tensor([model.tokenizer(question).input_ids + tokens], device=model.device)
        logits = model(ids[:, :-1], logits_to_keep=len(tokens)).logits[:, -len(tokens) :]
        agreement += (logits.argmax(-1) == ids[:, -len(tokens) :])[0].tolist()
        grams = [tuple(tokens[start : start + 8]) for start in range(max(1, len(tokens) - 7))]
        distinct.append(len(set(grams)) / len(grams))
    return {
        "tokens": len(agreement),
        "agreement": fmean(agreement),
        "mean_depth": costs(predictions)["depth"],
        "distinct_8grams": fmean(distinct),
    }


def measure(model: LatentForCausalLM, questions: list[str], batch_size: int, modes: Modes, args: Any) -> dict[str, Any]:
    lengths = [len(one.token_ids) for one in predict(model, questions, max_new_tokens=args.tokens, **modes["off"])]
    encode = partial(model.tokenizer, return_tensors="pt", padding=True)
    batches = [
        {**encode(questions[part]).to(args.device), **dict.fromkeys(LIMITS, round(fmean(lengths[part])))}
        for part in (slice(start, start + batch_size) for start in range(0, len(questions), batch_size))
    ]
    tokens = sum(len(batch["input_ids"]) * batch["max_new_tokens"] for batch in batches)

    def contender(target: Any, **options: Any) -> Callable[..., Any]:
        return lambda batch: target.generate(**batch, do_sample=False, **options)

    ours = {name: contender(model, **mode) for name, mode in modes.items() if batch_size == 1 or name != "verified"}
    contenders, results = {"bare": contender(bare_backbone(model)), **ours}, {}
    if layer := (model.config.exit_layers[-1] + 1 if args.assistant_layer is None else args.assistant_layer):
        assisted = contender(bare_backbone(model), assistant_early_exit=layer)
        try:
            assisted(batches[0])
            contenders["assistant_early_exit"] = assisted
        except Exception as error:
            results["assistant_early_exit"] = {"does_not_run": f"{type(error).__name__}: {error}"}
    times = interleaved(contenders, batches, args.repeats, args.device)
    for name, totals in times.items():
        results[name] = {
            "tokens_per_second": spread([tokens / total for total in totals]),
            "speed_against_off": ratio(times["off"], totals),
        }
    return results


def main() -> None:
    parser = make_parser(__doc__, "decode", "outputs/exits-smollm2")
    parser.add_argument("--questions", type=int, default=8)
    parser.add_argument("--agreement_questions", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=128, help="The most tokens of one answer.")
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--skip_threshold", type=float, default=0.7)
    parser.add_argument("--draft_threshold", type=float, default=0.6)
    parser.add_argument("--assistant_layer", type=int, help="By default the last exit; 0 leaves it out.")
    parser.add_argument("--exit_layers", type=int, nargs="+", help="Use only these of the trained exits.")
    args = parser.parse_args()
    # Merged in fp32, so that the weights are rounded only once.
    model = LatentForCausalLM.from_pretrained(args.model, dtype="float32", device_map=args.device).merge_adapters()
    model.config.exit_layers = args.exit_layers or model.config.exit_layers
    for weight in (*model.backbone.parameters(), *model.exit_maps.parameters()):
        weight.data = weight.data.to(getattr(torch, args.dtype))
    questions = [row["prompt"] for row in gsm8k(args.data, f"test[:{max(args.questions, args.agreement_questions)}]")]
    thresholds = {"off": None, "skip": args.skip_threshold, "verified": args.draft_threshold}
    modes = {
        name: {"reasoning": "explicit", "early_exit": name, "exit_threshold": value}
        for name, value in thresholds.items()
    }
    timed = questions[: args.questions]
    results = {f"batch {size}": measure(model, timed, size, modes, args) for size in args.batch_sizes}
    samples = {"off": (timed, 32), "skip": (questions[: args.agreement_questions], 32), "verified": (timed, 1)}
    results["text"] = {
        name: quality(model, *samples[name], max_new_tokens=args.tokens, **modes[name]) for name in modes
    }
    results["text"]["skip, on the timed questions"] = quality(
        model, timed, 32, max_new_tokens=args.tokens, **modes["skip"]
    )
    report(args, results)


if __name__ == "__main__":
    main()
