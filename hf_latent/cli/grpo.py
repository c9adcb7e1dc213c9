"""Teach a model with readable latents from rewards. The rows need only questions and answers.

  hf-latent grpo --model_name_or_path out --dataset_name train.csv --output_dir rewarded
  hf-latent grpo --model_name_or_path out --dataset_name train.csv --output_dir terse --latent_cost 0.01

It also takes the options of transformers.TrainingArguments; --help-all lists them.
"""

from dataclasses import dataclass
from functools import partial

from ..data import load_prompts
from ..evaluation.scoring.scorers import import_function
from ..model import LatentForCausalLM
from ..option import option
from ..training import LatentGRPOConfig, LatentGRPOTrainer
from .options import ReadOptions, describe_sources, held_out, options_set
from .parser import Parser, Sources, hide_rare_options, read_resume
from .train_exits import SourceOptions, train_and_save


@dataclass
class RewardOptions(SourceOptions):
    model_name_or_path: str | None = option(None, "A checkpoint with readable latents.")
    eval_dataset_name: list[str] | None = option(None, "Held-out rows; else some training rows are.", action=Sources)
    reward_funcs: list[str] | None = option(None, "Each as module:function. By default the answer is scored.")


def run(argv: list[str]) -> None:
    parser = Parser("grpo", __doc__, RewardOptions, ReadOptions, LatentGRPOConfig)
    hide_rare_options(parser, argv, "learning_rate logging_steps eval_strategy eval_steps")
    _, source, reading, args = parser.parse(argv)
    if not (source.model_name_or_path and source.dataset_name):
        raise ValueError("grpo needs --model_name_or_path and --dataset_name, or a --config that has them")
    read_resume(args)
    funcs = [import_function(name, "reward function", "module:function") for name in source.reward_funcs or ()]
    with args.main_process_first(desc="reading the data"):
        rows = reading.load(load_prompts, source.dataset_name, source.dataset_train_split)
        load = partial(held_out, load_prompts, preferred="validation")
        held = source.eval_dataset_name and reading.load(load, source.eval_dataset_name, None)
    model = LatentForCausalLM.from_pretrained(source.model_name_or_path, **options_set(source, "dtype"))
    trainer = LatentGRPOTrainer(model, funcs, args, rows, held)
    trainer.data_summary |= describe_sources(source.dataset_name)
    train_and_save(trainer, f"Next: hf-latent eval {source.model_name_or_path} {args.output_dir} TEST_FILE")
