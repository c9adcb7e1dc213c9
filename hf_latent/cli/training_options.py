"""What the two training verbs share in their handling of `TrainingArguments`."""

import argparse
import dataclasses

from transformers import TrainingArguments

from .parser import Parser

COMMON_OPTIONS = (
    "output_dir per_device_train_batch_size gradient_accumulation_steps learning_rate num_train_epochs max_steps "
    "bf16 save_steps logging_steps resume_from_checkpoint push_to_hub hub_model_id seed report_to"
)


def hide_rare_options(parser: Parser, argv: list[str], also_shown: str) -> None:
    parser.add_argument("--help-all", action="help", help="Also list every option of TrainingArguments.")
    if "--help-all" not in argv:
        shown = {*COMMON_OPTIONS.split(), *also_shown.split()}
        rare = {item.name for item in dataclasses.fields(TrainingArguments)} - shown
        for action in parser._actions:
            action.help = argparse.SUPPRESS if action.dest in rare else action.help


def read_resume(args: TrainingArguments) -> None:
    """On the command line, `resume_from_checkpoint` is text that may mean true or false."""
    words = {"true": True, "last": True, "false": None}
    args.resume_from_checkpoint = words.get(str(args.resume_from_checkpoint).lower(), args.resume_from_checkpoint)
