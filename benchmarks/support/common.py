"""What the benchmarks share: their options, interleaved timing, and the JSON that they write."""

import argparse
import copy
import json
import random
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from hf_latent import LatentForCausalLM, load_examples
from hf_latent.cli.options import DTYPES
from hf_latent.data.encoding import Encoder
from hf_latent.data.tiny import tiny_tokenizer
from hf_latent.hub.cards import hardware
from support.shapes import SHAPES

# glibc then keeps freed memory. Otherwise large allocations are slow, which flatters whoever makes the fewest.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "30000000000"}
GSM8K, GENERATED = "openai/gsm8k", "generated"


def make_parser(description: str | None, name: str, model: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=model, help=f"A model, or a shape with random weights: {', '.join(SHAPES)}.")
    parser.add_argument("--data", default=GSM8K, help=f"GSM8K, as its Hub id or a folder; or {GENERATED}.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=DTYPES)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path(f"outputs/benchmarks/{name}.json"))
    return parser


def benchmark_rows(source: str, split: str, count: int, **options: Any) -> list[dict[str, Any]]:
    """The first rows of GSM8K, or rows of digits with about the lengths of its questions, steps and answers."""
    if source != GENERATED:
        config = "main" if source == GSM8K and not Path(source).exists() else None
        return list(load_examples(source, f"{split}[:{count}]", config=config, **options))
    rng = random.Random(split)

    def digits(fewest: int, most: int) -> str:
        return " ".join(rng.choices("0123456", k=rng.randint(fewest, most)))

    return [
        {
            "prompt": digits(25, 90),
            "steps": [digits(12, 32) for _ in range(rng.randint(2, 5))],
            "completion": digits(1, 2),
        }
        for _ in range(count)
    ]


def open_backbone(args: argparse.Namespace) -> tuple[Any, Any]:
    """The causal LM that `--model` names, and its tokenizer."""
    if args.model not in SHAPES:
        backbone = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype, device_map=args.device)
        return backbone, AutoTokenizer.from_pretrained(args.model)
    config = AutoConfig.for_model(**SHAPES[args.model], bos_token_id=0, eos_token_id=1, pad_token_id=None)
    with torch.device(args.device):
        return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, args.dtype)).eval(), tiny_tokenizer()


def written_ids(model: LatentForCausalLM, rows: list[dict[str, Any]]) -> list[dict[str, list[int]]]:
    """Each row's prompt, chain, cue and answer with its EOS, as training encodes them."""
    encoder = Encoder(model.tokenizer, model.config)
    ids = encoder({name: [row[name] for row in rows] for name in ("prompt", "steps", "completion")})
    chains = [[token for piece in encoder.chain_ids(steps) for token in piece] for steps in ids["step_ids"]]
    return [
        {"prompt": prompt, "chain": chain, "cue": encoder.cue_ids, "answer": [*answer, model.tokenizer.eos_token_id]}
        for prompt, chain, answer in zip(ids["prompt_ids"], chains, ids["answer_ids"], strict=True)
    ]


def merged_model(args: argparse.Namespace) -> LatentForCausalLM:
    """The checkpoint with its LoRA merged in fp32, so that the weights are rounded only once. Or a random shape."""
    if args.model in SHAPES:
        size = min(4096, SHAPES[args.model].get("vocab_size", 4096))
        model = LatentForCausalLM.from_backbone(*open_backbone(args), num_latent_steps=0, exit_vocab_size=size)
        model.exit_vocab.ranking = torch.arange(model.config.vocab_size, device=args.device)
        return model
    model = LatentForCausalLM.from_pretrained(args.model, dtype="float32", device_map=args.device).merge_adapters()
    for weight in (*model.backbone.parameters(), *model.exit_maps.parameters()):
        weight.data = weight.data.to(getattr(torch, args.dtype))
    return model


def untrained_readable(backbone: Any, tokenizer: Any, latents: int) -> LatentForCausalLM:
    """It takes all its `latents`, of 16 tokens each at a `chunk_threshold` of 0. Its decoder has no free slot."""
    model = LatentForCausalLM.from_backbone(backbone, tokenizer, latent_training="readable", num_latent_steps=latents)
    assert model.codec is not None
    model.codec.vocabulary.copy_(torch.arange(len(model.codec.vocabulary)))
    return model


def bare_backbone(model: LatentForCausalLM) -> Any:
    """The backbone with no hooks. It shares the weights, so that neither is luckier in memory."""
    runner = copy.deepcopy(model.runner, {id(weight): weight for weight in model.parameters()})
    for module in runner.backbone.modules():
        vars(module).pop("forward", None)
    return runner.backbone


def seconds(work: Callable[[], Any], device: str) -> float:
    wait = torch.accelerator.synchronize if device != "cpu" else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def interleaved(
    contenders: dict[str, Callable[[Any], Any]], items: list[Any], repeats: int, device: str
) -> dict[str, list[float]]:
    """Each contender's total seconds in each repeat. They take turns on every item, so that drift hits all alike."""
    totals: dict[str, list[float]] = defaultdict(lambda: [0.0] * repeats)
    for work in contenders.values():
        work(items[0])
    for repeat in range(repeats):
        for item in items:
            for name, work in contenders.items():
                totals[name][repeat] += seconds(lambda work=work, item=item: work(item), device)  # type: ignore[misc]
    return totals


def spread(values: list[float]) -> dict[str, float]:
    return {"median": median(values), "min": min(values), "max": max(values)}


def ratio(slow: list[float], fast: list[float]) -> dict[str, float]:
    """Taken within each repeat."""
    return spread([a / b for a, b in zip(slow, fast, strict=True)])


def report(args: argparse.Namespace, results: dict[str, Any]) -> None:
    settings = {name: value for name, value in vars(args).items() if name not in ("output", "data")}
    versions = {"torch": str(torch.__version__), "transformers": transformers.__version__}
    whole = {"hardware": hardware(args.device), "versions": versions, "settings": settings, "results": results}
    text = json.dumps(json.loads(json.dumps(whole), parse_float=lambda number: float(f"{float(number):.4g}")), indent=2)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(text + "\n")
    print(text)
