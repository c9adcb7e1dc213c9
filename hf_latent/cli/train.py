"""Train a model on rows of question, steps and answer.

  hf-latent train --model_name_or_path distilbert/distilgpt2 --dataset_name train.jsonl --use_peft --output_dir out
  hf-latent train --config recipes/demo.yaml --max_steps 20
  accelerate launch --config_file recipes/accelerate/ddp.yaml -m hf_latent train --config recipe.yaml

The baselines are settings:
  answer only      --num_latent_steps 0 --teacher_weight 0
  explicit chain   --num_latent_steps 0
  plain CODI       --latent_training unrolled --pmps_weight 0 --step_target_weight 0

It also takes the options of transformers.TrainingArguments; --help-all lists them.
"""

import json
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from peft import LoraConfig
from transformers import BitsAndBytesConfig, set_seed

from ..data import load_examples, split_examples
from ..data.summary import few_rows_notice
from ..hub.checkpoint_folders import checkpoint_to_resume, last_checkpoint
from ..model import LatentConfig
from ..option import option
from ..terminal import say
from ..training import LatentTrainer, LatentTrainingArguments
from ..training.base_trainer import BaseTrainer
from ..training.setup.defaults import LORA_ALPHA, LORA_RANK
from ..training.setup.model import open_model
from .options import DTYPES, ReadOptions, as_entry, describe_sources, held_out, options_set
from .parser import Parser, Sources, hide_rare_options, read_resume

SHOWN_OPTIONS = "activation_checkpointing eval_strategy eval_steps"


@dataclass
class ModelOptions:
    model_name_or_path: str | None = option(None, "A causal LM, a PEFT adapter, a checkpoint of ours, or `tiny`.")
    model_revision: str | None = option(None, "Its branch, tag or commit.")
    dtype: str | None = option(None, "The base weights' type; float32 by default.", choices=DTYPES)
    attn_implementation: str | None = option(None, "Such as sdpa or eager.")
    load_in_4bit: bool = option(False, "Quantize the base with bitsandbytes (QLoRA).")
    num_latent_steps: int | None = option(
        None, "The most latents, by default fitted to the chains. A count selects teacher forcing, and 0 a plain LM."
    )
    latent_iterations: int | None = option(None, "Refine all latents together this many times, not one by one.")
    latent_projection: bool | None = option(None, "If false, a latent is the last hidden state itself, as in Coconut.")
    projection_gain: float | None = option(None, "The projection's first scale; that of the embeddings by default.")
    step_joiner: str | None = option(None, "What stands between written steps.", choices=["line", "space"])
    cue: str | None = option(None, "The text before the answer; `The answer is:` by default.")
    prompt_format: str | None = option(None, "chat puts bare questions in the chat template.", choices=["text", "chat"])
    plain_replies: bool | None = option(None, "Chats without steps are ordinary replies. By default if there are any.")
    exit_layers: list[int] | None = option(None, "The layers, from 0, after which a token may exit.")
    latent_exits: bool | None = option(None, "Also train exits inside the latent steps, for calibrate to turn on.")
    exit_vocab_size: int | None = option(None, "Exits choose from only this many frequent tokens, which is faster.")
    exit_threshold: float | None = option(
        None, "The confidence at which the skip term lets a token exit; 0.85 by default."
    )
    pmps_options: str | None = option(None, "PMPSLatentSupervisor's options, as JSON.")
    use_peft: bool | None = option(None, "Train LoRA adapters, not every weight.")
    lora_r: int | None = option(None, f"LoRA's rank; {LORA_RANK} by default.")
    lora_alpha: int | None = option(None, f"LoRA's scale; {LORA_ALPHA} by default.")
    lora_dropout: float | None = option(None, "LoRA's dropout; 0 by default.")
    lora_target_modules: list[str] | None = option(None, "By default every linear layer.")

    def for_opening(self, args: LatentTrainingArguments) -> dict[str, Any]:
        options = options_set(
            self,
            "dtype",
            "attn_implementation",
            "num_latent_steps",
            "latent_iterations",
            "latent_projection",
            "projection_gain",
            "step_joiner",
            "cue",
            "prompt_format",
            "plain_replies",
            "exit_layers",
            "latent_exits",
            "exit_vocab_size",
            "exit_threshold",
        )
        options |= {"revision": self.model_revision} if self.model_revision else {}
        options |= {"token": args.hub_token} if args.hub_token else {}
        if self.pmps_options:
            try:
                options["pmps_options"] = json.loads(self.pmps_options)
            except ValueError as error:
                raise ValueError(f"pmps_options is {self.pmps_options!r}, which is not JSON") from error
        if self.load_in_4bit:
            quantization = BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=self.dtype
            )
            options |= {"quantization_config": quantization, "device_map": args.device}
        return options

    def peft_config(self, resumed: Path | None = None) -> LoraConfig | None:
        """A `resumed` checkpoint's rank and scale take the place of the defaults."""
        chosen = options_set(self, "lora_r", "lora_alpha", "lora_dropout", "lora_target_modules")
        if chosen and self.use_peft is None:
            raise ValueError(f"{', '.join(chosen)} has no effect without use_peft; add --use_peft")
        if not self.use_peft:
            return None
        targets = chosen.pop("lora_target_modules", None) or ["all-linear"]
        settings = {"r": LORA_RANK, "lora_alpha": LORA_ALPHA}
        if resumed is not None and (stored := LatentConfig.from_pretrained(resumed).adapter_config):
            settings = {name: stored[name] for name in settings}
        settings |= {name.replace("lora_r", "r"): value for name, value in chosen.items()}
        return LoraConfig(target_modules="all-linear" if targets == ["all-linear"] else targets, **settings)


@dataclass
class DataOptions:
    dataset_name: list[str] | None = option(
        None, "Files, folders, Hub ids or task:NAME, which are mixed. `hf-latent data` previews one.", action=Sources
    )
    dataset_train_split: str | None = option(None, "The split to train on, such as train or train[:1000].")
    dataset_streaming: bool = option(False, "Stream the training rows. Needs --max_steps.")
    dataset_test_split: str | None = option(None, "The split to evaluate on during training and at its end.")
    eval_dataset_name: list[str] | None = option(
        None, "Or held-out rows from here: a file, or by default its validation split.", action=Sources
    )
    validation_size: float | None = option(None, "Or hold this many rows, or this share, out of the training rows.")

    def load(self, reading: ReadOptions, seed: int) -> tuple[Any, Any]:
        train = reading.load(
            load_examples, self.dataset_name or [], self.dataset_train_split, streaming=self.dataset_streaming
        )
        has_own_rows = self.eval_dataset_name or self.dataset_test_split
        if self.validation_size and (has_own_rows or self.dataset_streaming):
            raise ValueError(
                "validation_size cannot go with dataset_streaming, dataset_test_split or eval_dataset_name"
            )
        if size := self.validation_size:
            return split_examples(train, int(size) if size >= 1 else size, seed)
        if not has_own_rows:
            return train, None
        # A training source's own split is its training rows.
        sources: Sequence[Any] = self.eval_dataset_name or [
            as_entry(source) | {"split": self.dataset_test_split} for source in self.dataset_name or []
        ]
        load = partial(held_out, load_examples, preferred="validation")
        return train, reading.load(load, sources, self.dataset_test_split)

    def describe(self) -> dict[str, Any]:
        """For the model card, without local paths."""
        evaluated = describe_sources(self.eval_dataset_name or self.dataset_name or [])["name"]
        is_evaluated = self.validation_size or self.eval_dataset_name or self.dataset_test_split
        held = f"{evaluated} {self.dataset_test_split or ''}".strip() if is_evaluated else None
        return describe_sources(self.dataset_name or []) | {"held_out": held}


def parse(argv: list[str]) -> tuple[Any, ...]:
    parser = Parser("train", __doc__, ModelOptions, DataOptions, ReadOptions, LatentTrainingArguments)
    hide_rare_options(parser, argv, SHOWN_OPTIONS)
    return parser.parse(argv)[1:]


def build_trainer(argv: list[str]) -> LatentTrainer:
    model, data, reading, args = parse(argv)
    if not (model.model_name_or_path and data.dataset_name):
        raise ValueError("train needs --model_name_or_path and --dataset_name, or a --config that has them")
    read_resume(args)
    peft_config = model.peft_config(checkpoint_to_resume(args.output_dir, args.resume_from_checkpoint))
    with args.main_process_first(desc="reading the data"):
        train, held = data.load(reading, args.seed)
    set_seed(args.seed)
    opened = open_model(model.model_name_or_path, examples=train, **model.for_opening(args))
    if model.num_latent_steps is None and not opened.config.num_latent_steps and args.process_index == 0:
        say(f"{model.model_name_or_path} has no latents, and trains on without any. --num_latent_steps adds them.")
    trainer = LatentTrainer(opened, args, train_dataset=train, eval_dataset=held, peft_config=peft_config)
    trainer.data_summary |= data.describe()
    return trainer


def train_or_exit(trainer: BaseTrainer) -> None:
    try:
        trainer.train()
    except KeyboardInterrupt:
        saved = last_checkpoint(trainer.args.output_dir)
        remedy = f"add --resume_from_checkpoint last to go on from {saved}" if saved else "no checkpoint was saved yet"
        raise KeyboardInterrupt(remedy) from None
    if trainer.was_preempted:
        raise SystemExit(128 + signal.SIGTERM)


def run(argv: list[str]) -> None:
    trainer = build_trainer(argv)
    if trainer.is_world_process_zero():
        rows, latents = trainer.data_summary["rows"], trainer.model.config.num_latent_steps
        source = "a stream" if rows is None else f"{rows:,} rows"
        way = trainer.objective.method.name.replace("_", "-")
        latents_used = "readable latents" if trainer.model.config.is_readable else f"{latents} latents, {way}"
        say(f"Training on {source} with {latents_used}. Loss terms: {', '.join(trainer.objective.weights)}")
        if latents and (notice := few_rows_notice(rows)):
            say(notice)
    train_or_exit(trainer)
    if trainer.eval_dataset is not None:
        # Saved first, so that a failed evaluation loses nothing, and again for the results on the card.
        trainer.save_model(_internal_call=True)
        trainer.evaluate()
    trainer.save_model()
    if trainer.is_world_process_zero():
        say(f"Saved to {trainer.args.output_dir}. Next: hf-latent eval {trainer.args.output_dir} TEST_FILE")
    trainer.accelerator.end_training()
