"""Multiplication from random weights: a latent, a chain-only and an answer-only model, trained for the same time.

  python benchmarks/multiplication.py 4x4_test.txt 5x5_test.txt --minutes 30 --device cuda

Each file is a test set in the form of Deng et al. (arXiv 2405.14838), `a * b||chain #### product`, with reversed
digits. The training rows are generated in that form, and leave its questions out. All models train at once, each in a
process of its own, so they share the device. The learning rate falls with the clock.
"""

import argparse
import multiprocessing
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import datasets
import torch
from support.common import report
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, TrainerCallback, set_seed

from hf_latent import LatentForCausalLM, LatentTrainer, LatentTrainingArguments
from hf_latent.data.tiny import tokenizer_for
from hf_latent.evaluation import Prediction, predict, predict_controls

WARMUP_UPDATES = 50
Row = dict[str, Any]


def spell(number: int, digits: int) -> str:
    return " ".join(reversed(f"{number:0{digits}}"))


def worked_row(a: int, b: int, digits: int) -> Row:
    """A step for each partial product, and for each running sum but the first and the last."""
    steps, total = [], 0
    for place in range(digits):
        product, width = a * (b // 10**place % 10) * 10**place, digits + place + 1
        total += product
        steps.append(("+ " if place else "") + spell(product, width))
        if 0 < place < digits - 1:
            steps.append(f"( {spell(total, width)} )")
    return {
        "prompt": f"{spell(a, digits)} * {spell(b, digits)}",
        "steps": steps,
        "completion": spell(total, 2 * digits),
    }


def read_test(path: Path) -> list[Row]:
    rows = []
    for line in path.read_text().splitlines():
        a, b = (factor.replace(" ", "")[::-1] for factor in line.partition("||")[0].split("*"))
        row = worked_row(int(a), int(b), len(a))
        if line.strip() != f"{row['prompt']}||{' '.join(row['steps'])} #### {row['completion']}":
            raise ValueError(f"{path} has a row that is not in the form of the generated ones: {line}")
        rows.append(row)
    return rows


def training_rows(seeds: list[int], digits: int, excluded: frozenset[str]) -> Iterator[Row]:
    """Without end. `datasets` hands each of the data loader's workers its own `seeds`."""
    rng = random.Random(str(seeds))
    while True:
        a, b = (rng.randrange(10 ** (digits - 1), 10**digits) for _ in range(2))
        row = worked_row(a, b, digits)
        if not {row["prompt"], f"{spell(b, digits)} * {spell(a, digits)}"} & excluded:
            yield row


class Clock(TrainerCallback):
    """Ends the run after `seconds`, and gives the share of the learning rate that is left."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.start = seconds, time.monotonic()

    def time_left(self) -> float:
        return 1 - (time.monotonic() - self.start) / self.seconds

    def rate(self, update: int) -> float:
        return max(0.0, min((update + 1) / WARMUP_UPDATES, 1.0, 2 * self.time_left()))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_training_stop = self.time_left() <= 0
        # The loss terms read their schedules from the share of the updates that is done.
        state.max_steps = max(round(state.global_step / (1 - self.time_left())), state.global_step + 1)


def build_trainer(args: argparse.Namespace, kind: str, test: list[Row], folder: str) -> LatentTrainer:
    set_seed(args.seed)
    digits, tokenizer = len(test[0]["completion"].split()) // 2, tokenizer_for(test)
    shape = {"hidden_size": args.width, "intermediate_size": 3 * args.width, "num_hidden_layers": args.layers}
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=8, initializer_range=0.04, **shape, **ends)
    settings, options = {
        "latent": ({}, {"tokens_per_latent": args.tokens_per_latent}),
        "chain_only": ({"num_latent_steps": 0}, {}),
        "answer_only": ({"num_latent_steps": 0}, {"teacher_weight": 0}),
    }[kind]
    seeds = [1000 * args.seed + worker for worker in range(max(args.workers, 1))]
    stream = datasets.IterableDataset.from_generator(
        training_rows, gen_kwargs={"seeds": seeds, "digits": digits, "excluded": frozenset(r["prompt"] for r in test)}
    )
    training = LatentTrainingArguments(
        folder,
        max_steps=10**9,
        per_device_train_batch_size=args.rows,
        dataloader_num_workers=args.workers,
        use_muon=True,
        learning_rate=args.learning_rate,
        adam_beta2=0.98,
        gate_weight=0,
        use_cpu=args.device == "cpu",
        max_new_tokens=200,
        logging_steps=200,
        save_strategy="no",
        disable_tqdm=True,
        seed=args.seed,
        **options,
    )
    model = LatentForCausalLM.from_backbone(LlamaForCausalLM(config), tokenizer, cue="=>", **settings)
    return LatentTrainer(model, training, train_dataset=stream)


def train_and_score(args: argparse.Namespace, path: Path, kind: str, results: Any) -> None:
    torch.set_num_threads(1)
    test = read_test(path)
    with tempfile.TemporaryDirectory() as folder:
        trainer, clock = build_trainer(args, kind, test, folder), Clock(60 * args.minutes)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(clock)
        trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.create_optimizer(), clock.rate)
        trainer.train()

    def accuracy(predictions: list[Prediction]) -> float:
        return fmean(
            prediction.answer.strip() == row["completion"] for prediction, row in zip(predictions, test, strict=True)
        )

    model, options = trainer.model, {"batch_size": len(test), "continuous_batching": False}
    own = predict(model, test, **options)
    result = {
        "accuracy": accuracy(own),
        "updates": trainer.state.global_step,
        "latents": fmean(prediction.latents for prediction in own),
        "tokens": fmean(len(prediction.token_ids) for prediction in own),
        "losses": [
            {name: value for name, value in entry.items() if name.startswith("loss/") or name == "step"}
            for entry in trainer.state.log_history[:-1]
        ],
    }
    if kind == "latent":
        controls = predict_controls(model, test, max_new_tokens=len(test[0]["completion"]), **options)
        result |= {name: accuracy(predictions) for name, predictions in controls.items()}
    results[f"{path.stem}, {kind}"] = result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tests", nargs="+", type=Path)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--rows", type=int, default=64, help="In a batch.")
    parser.add_argument("--learning_rate", type=float, default=3e-3)
    parser.add_argument("--tokens_per_latent", type=int, default=2)
    parser.add_argument("--workers", type=int, default=2, help="Of each model's data loader.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--output", type=Path, default=Path("outputs/benchmarks/multiplication.json"))
    args, context = parser.parse_args(), multiprocessing.get_context("fork")
    with context.Manager() as manager:
        results = manager.dict()
        runs = [(path, kind) for path in args.tests for kind in ("latent", "chain_only", "answer_only")]
        processes = [context.Process(target=train_and_score, args=(args, *run, results)) for run in runs]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        args.tests = [path.name for path in args.tests]
        report(args, dict(sorted(results.items())))
    return int(any(process.exitcode for process in processes))


if __name__ == "__main__":
    raise SystemExit(main())
