"""What an update costs beside stock LoRA on the written chain: time, operations and peak memory.

  python benchmarks/update_cost.py
  python benchmarks/update_cost.py --only operations memory
  python benchmarks/update_cost.py --latent_training readable --only time memory

Both train LoRA of rank 32 on every linear layer, without dropout, on the same rows. Ours has the default terms. Each
figure covers eight updates, of which teacher forcing gives one to the written chain. Readable latents are new, so they
merge nothing, which is their dearest case. Time includes each one's default optimizer, and operations leave it out.
Memory is how far a fresh process grows, on a small Llama, on Linux. Most of what ours saves is the full logits.
"""

import argparse
import multiprocessing
import os
import random
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from peft import LoraConfig, get_peft_model
from support.codi_schedule import written_batch
from support.common import interleaved, make_parser, open_backbone, ratio, report, spread, written_ids
from support.step_counts import count
from transformers import Trainer, TrainingArguments

from hf_latent import LatentForCausalLM, LatentTrainer, LatentTrainingArguments
from hf_latent.data.tasks import generate_rows
from hf_latent.data.tiny import tiny_backbone
from hf_latent.model.backbone.structure import decoder_layers
from hf_latent.training.methods.teacher_forcing.method import DEFAULTS
from hf_latent.training.step.dropout import dropout_rates
from hf_latent.training.step.head_loss import CHUNK_LOGITS

ROUND = DEFAULTS["written_chain_interval"]
SMALL_LLAMA = {"vocab_size": 32_000, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
Rows = list[dict[str, Any]]


def unpadded_rows(rows: int, steps: int) -> Rows:
    """Of equal length, with 5 tokens a step."""
    digit = partial(random.Random(0).choice, "0123456")
    return [
        {
            "prompt": f"{digit()} + {digit()} * {digit()} - {digit()} ?",
            "steps": [f"{digit()} + {digit()} = {digit()}" for _ in range(steps)],
            "completion": digit(),
        }
        for _ in range(rows)
    ]


class Contender:
    """A trainer with one batch, whose updates are taken by hand. Its `name` is a `latent_training`, or "stock"."""

    def __init__(self, name: str, open_base: Callable[[], tuple[Any, Any]], rows: Rows, device: str) -> None:
        lora, (backbone, tokenizer) = LoraConfig(r=32, lora_alpha=32, target_modules="all-linear"), open_base()
        self.scratch, self.first_block = tempfile.TemporaryDirectory(), next(decoder_layers(backbone)[0].children())
        settings = {"output_dir": self.scratch.name, "use_cpu": device == "cpu", "learning_rate": 1e-5}
        if name != "stock":
            args = LatentTrainingArguments(**settings, latent_training=name, max_length=2**20, eval_generation_rows=0)
            self.trainer = LatentTrainer(backbone, args, None, rows, None, tokenizer, peft_config=lora)
            self.batch = self.trainer.data_collator(list(self.trainer.train_dataset))
        else:
            self.batch = written_batch(written_ids(LatentForCausalLM.from_backbone(*open_base()), rows), device)
            for module, attribute in dropout_rates(backbone):
                setattr(module, attribute, 0.0)
            self.trainer = Trainer(get_peft_model(backbone, lora), TrainingArguments(**settings))
        self.trainer.current_gradient_accumulation_steps = 1
        self.trainer.create_optimizer()

    def backward(self, step: int) -> None:
        trainer = self.trainer
        trainer.state.global_step, trainer.state.max_steps = step, ROUND
        trainer.training_step(trainer.model, dict(self.batch))

    def update(self, step: int) -> None:
        self.backward(step)
        self.trainer.optimizer.step()
        self.trainer.optimizer.zero_grad()


def both(args: argparse.Namespace, rows: Rows) -> dict[str, Contender]:
    ways = {"ours": args.latent_training, "stock": "stock"}
    return {name: Contender(way, partial(open_backbone, args), rows, args.device) for name, way in ways.items()}


def measure_time(args: argparse.Namespace) -> dict[str, Any]:
    results = {}
    cases = {
        "3 steps, unpadded": unpadded_rows(args.rows, 3),
        "arithmetic": generate_rows("arithmetic", size=args.rows),
    }
    for case, rows in cases.items():
        updates = {name: contender.update for name, contender in both(args, rows).items()}
        totals = interleaved(updates, list(range(ROUND)), args.repeats, args.device)
        results[case] = {name: spread([total / ROUND for total in rounds]) for name, rounds in totals.items()}
        results[case]["ours / stock"] = ratio(totals["ours"], totals["stock"])
    return results


def measure_operations(args: argparse.Namespace) -> dict[str, Any]:
    results = {}
    for latents in (6, 60):
        ours, stock = both(args, unpadded_rows(2, latents)).values()
        updates = {"ours, latents": (ours, 0), "ours, written chain": (ours, 1), "stock": (stock, 0)}
        counts = {}
        for name, (contender, step) in updates.items():
            contender.trainer.model.zero_grad()
            with mock.patch.dict(CHUNK_LOGITS, cpu=CHUNK_LOGITS["other"]):
                counts[name] = count(partial(contender.backward, step), contender.first_block)
        most = max(found["operations"] for name, found in counts.items() if name != "stock")
        results[f"{latents} latents"] = counts | {"most of ours / stock": most / counts["stock"]["operations"]}
    return results


def _gigabytes(field: str) -> float:
    """From Linux's status of this process. `ru_maxrss` would start at the peak of the parent."""
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def _peak_growth(name: str, tokens: int) -> dict[str, float]:
    """In GB, after the first update and after the second. Teacher forcing writes the chain in the second."""
    open_base = partial(tiny_backbone, **SMALL_LLAMA, max_position_embeddings=2 * tokens)
    # With its line break, a step has 6 tokens.
    contender, peaks = Contender(name, open_base, unpadded_rows(1, tokens // 6), "cpu"), {}
    before = _gigabytes("VmRSS")
    for step, key in enumerate(("first update", "both updates")):
        contender.update(step)
        peaks[key] = _gigabytes("VmHWM") - before
    return peaks


def measure_memory(args: argparse.Namespace) -> dict[str, Any]:
    cases = [(name, tokens) for tokens in (800, 8000) for name in (args.latent_training, "stock")]
    # glibc then hands freed tensors back at once, so that the peak is what was in use.
    allocator = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_MMAP_MAX_": "65536"}
    with (
        mock.patch.dict(os.environ, allocator),
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        peaks = pool.starmap(_peak_growth, cases, chunksize=1)
    names = (f"{'stock' if name == 'stock' else 'ours'}, {tokens} tokens" for name, tokens in cases)
    return dict(zip(names, peaks, strict=True))


MEASURES = {"time": measure_time, "operations": measure_operations, "memory": measure_memory}


def main() -> None:
    parser = make_parser(__doc__, "update_cost", "distilbert/distilgpt2")
    parser.add_argument("--latent_training", choices=["teacher_forced", "readable"], default="teacher_forced")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--only", nargs="+", choices=list(MEASURES), default=list(MEASURES))
    options = parser.parse_args()
    torch.manual_seed(0)
    report(options, {name: MEASURES[name](options) for name in options.only})


if __name__ == "__main__":
    main()
