"""Tokens per second with exits off, skipped and verified, beside the bare backbone's stock `generate`.

  python benchmarks/decode.py --model outputs/exits-smollm2 --dtype bfloat16

LoRA is merged everywhere. Every contender writes the same number of tokens for the same GSM8K test questions.
Agreement is on free-running text: the share of its tokens that full depth would also choose after the same prefix.
"""

import copy
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

import torch
from common import gsm8k, interleaved, make_parser, ratio, report, spread

from hf_latent import LatentForCausalLM
from hf_latent.model.backbone import decoder_layers


def bare_backbone(model: LatentForCausalLM) -> Any:
    """The backbone with no hooks. It shares the weights, so that neither is luckier in memory."""
    bare = copy.deepcopy(model.backbone, {id(weight): weight for weight in model.parameters()})
    for layer in decoder_layers(bare):
        del layer.forward
    return bare


@torch.no_grad()
def quality(model: LatentForCausalLM, generate: Callable[..., Any], batches: list[Any]) -> dict[str, Any]:
    agreement, depths, distinct, texts = [], [], [], []
    for batch in batches:
        output = generate(batch, return_dict_in_generate=True)
        width = batch["input_ids"].shape[1]
        for ids, mask, row_depths in zip(output.sequences, batch["attention_mask"], output.exit_depths, strict=True):
            tokens = ids[width:].tolist()
            logits = model(ids[None, width - int(mask.sum()) : -1]).logits[0, -len(tokens) :]
            logits[:, model.generation_config.eos_token_id] = -torch.inf
            agreement += (logits.argmax(-1) == ids[width:]).tolist()
            depths += row_depths.tolist()
            grams = [tuple(tokens[start : start + 8]) for start in range(len(tokens) - 7)]
            distinct.append(len(set(grams)) / max(1, len(grams)))
            texts.append(model.tokenizer.decode(tokens))
    return {
        "agreement": fmean(agreement),
        "mean_depth": fmean(depths),
        "distinct_8grams": fmean(distinct),
        "first_text": texts[0],
    }


def measure(model: LatentForCausalLM, questions: list[str], batch_size: int, args: Any) -> dict[str, Any]:
    encode = partial(model.tokenizer, return_tensors="pt", padding=True)
    batches = [encode(questions[i : i + batch_size]).to(args.device) for i in range(0, len(questions), batch_size)]
    fixed = {"min_new_tokens": args.tokens, "max_new_tokens": args.tokens, "do_sample": False}

    def contender(target: Any, **options: Any) -> Callable[..., Any]:
        return lambda batch, **more: target.generate(**batch, **fixed, **options, **more)

    ours = {
        "off": contender(model, reasoning="explicit", early_exit="off"),
        "skip": contender(model, reasoning="explicit", early_exit="skip", exit_threshold=args.skip_threshold),
        "verified": contender(model, reasoning="explicit", early_exit="verified", exit_threshold=args.draft_threshold),
    }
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
            "tokens_per_second": spread([len(questions) * args.tokens / total for total in totals]),
            "speed_against_off": ratio(times["off"], totals),
            **(quality(model, ours[name], batches) if name in ours else {}),
        }
    return results


def main() -> None:
    parser = make_parser(__doc__, "decode", "outputs/exits-smollm2")
    parser.add_argument("--questions", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=48)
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
    questions = [row["prompt"] for row in gsm8k(args.data, f"test[:{args.questions}]")]
    report(args, {f"batch {size}": measure(model, questions, size, args) for size in args.batch_sizes})


if __name__ == "__main__":
    main()
