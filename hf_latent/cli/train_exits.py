"""Train exits that draft tokens for a model which stays as it is. It then writes the same text, faster.

  hf-latent train-exits --model_name_or_path HuggingFaceTB/SmolLM2-135M --dataset_name train.csv --output_dir fast
  hf-latent train-exits --config recipes/frozen/exits-smollm2-instruct.yaml --dataset_train_split "train[:32]"

The rows need only a prompt, like those that the model will get. It also takes the options of
transformers.TrainingArguments; --help-all lists them.
"""

from dataclasses import dataclass

from ..data import load_prompts
from ..option import option
from ..terminal import say
from ..training.base_trainer import BaseTrainer
from ..training.exit_trainer import ExitTrainer, ExitTrainingArguments, open_frozen
from .options import DTYPES, ReadOptions, describe_sources, options_set
from .parser import Parser, Sources, hide_rare_options, read_resume
from .train import train_or_exit

OWN_DEFAULTS = "learning_rate warmup_steps weight_decay num_train_epochs logging_steps"


@dataclass
class SourceOptions:
    model_name_or_path: str | None = option(None, "A causal LM, or a latent checkpoint.")
    dtype: str | None = option(None, "The base weights' type.", choices=DTYPES)
    dataset_name: list[str] | None = option(None, "Prompts: files, folders, Hub ids or task:NAME.", action=Sources)
    dataset_train_split: str | None = option(None, "The split to take them from, such as train[:1000].")


def build_trainer(argv: list[str]) -> ExitTrainer:
    parser = Parser("train-exits", __doc__, SourceOptions, ReadOptions, ExitTrainingArguments)
    hide_rare_options(parser, argv, OWN_DEFAULTS)
    _, source, reading, args = parser.parse(argv)
    if not (source.model_name_or_path and source.dataset_name):
        raise ValueError("train-exits needs --model_name_or_path and --dataset_name, or a --config that has them")
    read_resume(args)
    with args.main_process_first(desc="reading the data"):
        rows = reading.load(load_prompts, source.dataset_name, source.dataset_train_split)
    trainer = ExitTrainer(open_frozen(source.model_name_or_path, **options_set(source, "dtype")), args, rows)
    trainer.data_summary |= describe_sources(source.dataset_name)
    return trainer


def train_and_save(trainer: BaseTrainer, next_step: str) -> None:
    train_or_exit(trainer)
    trainer.save_model()
    if trainer.is_world_process_zero():
        say(f"Saved to {trainer.args.output_dir}. {next_step}")
    trainer.accelerator.end_training()


def run(argv: list[str]) -> None:
    train_and_save(build_trainer(argv), "It has verified exits on. prompt_lookup_num_tokens=6 may add to them.")
