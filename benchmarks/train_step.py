"""Seconds and peak memory of one training step, or its passes, operations and device waits, on the same GSM8K rows.

  python benchmarks/train_step.py
  python benchmarks/train_step.py --model llama-16-layers --only "ours, default" "stock LoRA" --count_only

The contenders named "ours" are unrolled, and "teacher-forced" is an update on the latents; see also update_cost.py.
"readable" merges nothing, its dearest case. "GRPO" also samples its rows, of 32 latents and 8 tokens of answer.
Each contender has its own process. A step is forward, backward and AdamW, with LoRA of rank 128 on every linear layer
and the model's own dropout. Every contender gets whole chains. Memory is the process's peak on a CPU, and the
allocator's peak on a GPU. The counts leave the optimizer out, and are of the step as a GPU takes it.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from peft import LoraConfig, get_peft_model
from support.codi_schedule import codi_loss, written_batch
from support.common import (
    ALLOCATOR,
    benchmark_rows,
    make_parser,
    open_backbone,
    report,
    seconds,
    spread,
    untrained_readable,
    written_ids,
)
from support.step_counts import count
from transformers import Trainer, TrainingArguments

from hf_latent import LatentForCausalLM, LatentGRPOConfig, LatentGRPOTrainer, LatentTrainer, LatentTrainingArguments
from hf_latent.data.tiny import tiny_backbone
from hf_latent.model.backbone.structure import decoder_layers
from hf_latent.training.step.head_loss import CHUNK_LOGITS

FOUR_TERMS = dict.fromkeys(("step_target_weight", "gate_weight", "decisiveness_weight", "halt_weight"), 0)
EVERY_TERM = {"exit_weight": 1}
# What is trained, its causal LM, and a call that leaves the gradients.
Step = tuple[torch.nn.Module, Any, Callable[[], Any]]


def _lora() -> LoraConfig:
    return LoraConfig(r=128, lora_alpha=32, target_modules="all-linear")


def _model(args: Any, latents: int = 6) -> LatentForCausalLM:
    return LatentForCausalLM.from_backbone(*open_backbone(args), num_latent_steps=latents)


def _rows(args: Any) -> list[dict[str, Any]]:
    return benchmark_rows(args.data, "train", args.rows)


def _settings(args: Any) -> dict[str, Any]:
    precision = {"bf16": args.dtype == "bfloat16", "fp16": args.dtype == "float16"}
    return {"output_dir": args.scratch, "use_cpu": args.device == "cpu", **precision}


def _ours(
    args: Any, model: LatentForCausalLM, rows: list[dict[str, Any]], options: dict[str, Any], packs: bool = True
) -> Step:
    fixed = {"drop_last_step": False, "max_length": 8192, "disable_dropout": False}
    options = {"latent_training": "unrolled"} | options
    trainer = LatentTrainer(
        model, LatentTrainingArguments(**_settings(args), **fixed, **options), None, rows, peft_config=_lora()
    )
    trainer.objective.leaves_out_padding &= packs
    batch = trainer._prepare_inputs(trainer.data_collator(list(trainer.train_dataset)))
    return model, model.backbone, lambda: trainer.update_log.read_back(trainer.training_step(model, batch), 1, False)


def _compiling(args: Any) -> dict[str, Any]:
    return {"torch_compile": True, "torch_compile_mode": "reduce-overhead" if args.device != "cpu" else None}


def _codi(args: Any) -> Step:
    model = _model(args)
    model.add_adapters(_lora())
    rows, thinker = written_ids(model, _rows(args)), model.thinker
    assert thinker is not None
    return model, model.backbone, lambda: codi_loss(model.backbone, thinker, 6, rows, args.device).backward()


def _stock(args: Any) -> Step:
    batch, backbone = written_batch(written_ids(_model(args), _rows(args)), args.device), open_backbone(args)[0]
    model = get_peft_model(backbone, _lora())
    trainer = Trainer(model, TrainingArguments(**_settings(args)))
    trainer.current_gradient_accumulation_steps = 1
    return model, backbone, lambda: trainer.training_step(model, batch)


def _grpo(args: Any) -> Step:
    model, items = untrained_readable(*open_backbone(args), latents=32), torch.arange(args.rows)
    options = {"per_device_train_batch_size": args.rows, "num_generations": 2, "max_completion_length": 8}
    settings = LatentGRPOConfig(**_settings(args), **options, max_held_out_rows=0)
    trainer = LatentGRPOTrainer(model, None, settings, _rows(args), peft_config=_lora())
    trainer.current_gradient_accumulation_steps = 1

    def backward() -> None:
        # An untrained model's replies are all cut off, which would leave none with an advantage to score.
        (batch,), tokens = trainer.get_batch_samples(iter([items]), 1, args.device)
        trainer.training_step(model, {"rollouts": [replace(one, advantage=1.0) for one in batch["rollouts"]]}, tokens)

    return model, model.backbone, backward


def _long_chain(args: Any, tokens: int) -> Step:
    """A small Llama with a 150,000-token vocabulary. Full logits for 4,000 tokens would take 2.4 GB."""
    tiny = tiny_backbone(
        vocab_size=150_000, hidden_size=256, intermediate_size=768, num_hidden_layers=4, max_position_embeddings=8192
    )
    row = {"prompt": "3 + 5 ?", "steps": ["3 + 5 = 1 3 + 5 ="] * (tokens // 10), "completion": "1"}
    return _ours(args, LatentForCausalLM.from_backbone(*tiny), [row], EVERY_TERM)


CONTENDERS: dict[str, Callable[[Any], Step]] = {
    "ours": lambda args: _ours(args, _model(args), _rows(args), FOUR_TERMS),
    "ours, default": lambda args: _ours(args, _model(args), _rows(args), {}),
    "teacher-forced": lambda args: _ours(args, _model(args), _rows(args), {"latent_training": "teacher_forced"}),
    "readable": lambda args: _ours(args, _model(args), _rows(args), {"latent_training": "readable"}),
    "GRPO": _grpo,
    "ours, compiled": lambda args: _ours(args, _model(args), _rows(args), _compiling(args)),
    "ours, padding in linear layers": lambda args: _ours(args, _model(args), _rows(args), FOUR_TERMS, packs=False),
    "ours, every term": lambda args: _ours(args, _model(args), _rows(args), EVERY_TERM),
    "ours, 24 latents": lambda args: _ours(args, _model(args, 24), _rows(args), FOUR_TERMS),
    "CODI's schedule": _codi,
    "stock LoRA": _stock,
    "400-token chain": lambda args: _long_chain(args, 400),
    "4,000-token chain": lambda args: _long_chain(args, 4000),
}
RATIOS = [
    ("CODI's schedule", "ours"),
    ("stock LoRA", "ours"),
    ("stock LoRA", "ours, default"),
    ("stock LoRA", "teacher-forced"),
    ("stock LoRA", "readable"),
    ("CODI's schedule", "ours, compiled"),
    ("stock LoRA", "ours, compiled"),
    ("ours, padding in linear layers", "ours"),
    ("ours, 24 latents", "ours"),
    ("4,000-token chain", "400-token chain"),
]


def _peak_gb(device: str) -> float:
    if device != "cpu":
        return torch.accelerator.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def run_one(args: Any) -> dict[str, Any]:
    if not args.count_only:
        return _timed(args)
    model, backbone, backward = CONTENDERS[args.run](args)
    with mock.patch.dict(CHUNK_LOGITS, cpu=CHUNK_LOGITS["other"]):
        if is_compiled := args.run == "ours, compiled":
            backward()
            model.zero_grad()
        return count(backward, next(decoder_layers(backbone)[0].children()), is_compiled)


def _timed(args: Any) -> dict[str, Any]:
    model, _, backward = CONTENDERS[args.run](args)
    optimizer = torch.optim.AdamW(
        [weight for weight in model.train().parameters() if weight.requires_grad], lr=1e-5, fused=True
    )
    before = _peak_gb(args.device)

    def step() -> None:
        with torch.autocast(
            torch.device(args.device).type, getattr(torch, args.dtype), enabled=args.dtype != "float32"
        ):
            backward()
        optimizer.step()
        optimizer.zero_grad()

    # CUDA graphs are recorded on a later call than the first.
    warm_up = 3 if args.run == "ours, compiled" else 1
    times = [seconds(step, args.device) for _ in range(warm_up + args.repeats)][warm_up:]
    return {"seconds": spread(times), "peak_gb": _peak_gb(args.device), "peak_gb_before_the_first_step": before}


def main() -> None:
    parser = make_parser(__doc__, "train_step", "openai-community/gpt2")
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--only", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS))
    parser.add_argument("--count_only", action="store_true", help="Count, and time nothing.")
    parser.add_argument("--run", choices=list(CONTENDERS), help="Run one contender in this process.")
    args = parser.parse_args()
    if args.run:
        with tempfile.TemporaryDirectory() as args.scratch:
            results = run_one(args)
        del args.scratch, args.only
        report(args, results)
        return
    results = {}
    for name in args.only:
        with tempfile.NamedTemporaryFile("r") as file:
            command = [sys.executable, *sys.argv, "--run", name, "--output", file.name]
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True, env=os.environ | ALLOCATOR)
            results[name] = json.load(file)["results"]
    ratios = {
        f"{a} / {b}": {
            "seconds": results[a]["seconds"]["median"] / results[b]["seconds"]["median"],
            "memory": results[a]["peak_gb"] / results[b]["peak_gb"],
        }
        for a, b in RATIOS
        if a in results and b in results and not args.count_only
    }
    if args.count_only and (stock := results.get("stock LoRA")):
        ratios["operations / stock LoRA's"] = {
            name: one["operations"] / stock["operations"] for name, one in results.items()
        }
    report(args, results | {"ratios": ratios})


if __name__ == "__main__":
    main()
