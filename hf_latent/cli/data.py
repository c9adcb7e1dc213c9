"""Show how a source is understood, before you train on it.

hf-latent data train.csv --test test.csv
hf-latent data openai/gsm8k --dataset_config main --model_name_or_path HuggingFaceTB/SmolLM2-135M
"""

from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig, GenerationConfig

from ..data import load_examples, load_prompts
from ..data.encoding import Encoder
from ..data.summary import PERCENTILES, as_the_model_sees, describe_examples, few_rows_notice, no_steps_notice
from ..data.tiny import TINY, tasks_for, tiny_backbone
from ..model import LatentConfig
from ..model.checkpoint.adapter_base import base_of_adapter, load_tokenizer
from ..option import option
from ..terminal import say, show_table
from ..training.arguments import CHOICES, LatentTrainingArguments
from ..training.setup.run_plan import RunPlan, plan_run
from ..training.step.method import RunRequest
from .options import ReadOptions, held_out, options_set
from .parser import Parser, Sources

DEFAULT_MODEL = "openai-community/gpt2"


@dataclass
class PreviewOptions:
    split: str | None = option(None, "By default train, or the only split.")
    test: str | None = option(None, "A test source, whose prompts are looked for among these rows.", action=Sources)
    test_split: str | None = option(None, "By default test, or the whole of a file.")
    model_name_or_path: str | None = option(None, f"Whose tokenizer and template to use; {DEFAULT_MODEL} by default.")
    prompt_format: str | None = option(None, "As for train.", choices=["text", "chat"])
    cue: str | None = option(None, "As for train.")
    num_latent_steps: int | None = option(None, "As for train.")
    latent_training: str | None = option(None, "As for train.", choices=CHOICES["latent_training"])
    tokens_per_latent: int | None = option(None, "As for train.")
    max_length: int | None = option(None, "As for train.")
    drop_last_step: bool | None = option(None, "As for train.")
    examples: int = option(2, "How many rows to show.")


def _plan(name: str, rows: Any, options: PreviewOptions) -> RunPlan:
    """The plan that training would make. No weights are read."""
    config: Any
    if name == TINY:
        backbone, tokenizer = tiny_backbone(tasks_for(rows))
        config = backbone.config
    else:
        base, hub = base_of_adapter(name, {}) or (name, {})
        config, tokenizer = AutoConfig.from_pretrained(base, trust_remote_code=False, **hub), load_tokenizer(name, {})
    chosen = options_set(options, "prompt_format", "cue", "num_latent_steps")
    if isinstance(config, LatentConfig):
        config.update(chosen | ({"cue_ids": None} if "cue" in chosen else {}))
        unset = {"num_latent_steps"} if config.num_latent_steps and config.latent_training else set()
    else:
        config, unset = LatentConfig(text_config=config, latent_training=None, **chosen), {"num_latent_steps", "cue"}
    settings = options_set(options, "latent_training", "tokens_per_latent", "max_length", "drop_last_step")
    request = RunRequest(rows, frozenset(unset - chosen.keys()))
    return plan_run(config, GenerationConfig(), tokenizer, LatentTrainingArguments(use_cpu=True, **settings), request)


def run(argv: list[str]) -> None:
    parser = Parser("data", __doc__, PreviewOptions, ReadOptions)
    parser.add_argument("source", help="A file, folder, Hub id or task:NAME.")
    given_args, options, reading = parser.parse(argv)
    rows = load_examples(given_args.source, options.split, **reading.for_loading())
    test = options.test and held_out(load_prompts, options.test, options.test_split, "test", **reading.for_loading())
    name = options.model_name_or_path or (TINY if given_args.source.startswith("task:") else DEFAULT_MODEL)
    try:
        plan = _plan(name, rows, options)
    except OSError:
        if options.model_name_or_path:
            raise
        say(f"{name} is out of reach, so the lengths are about one token per byte. Pass --model_name_or_path.")
        plan = _plan(name := TINY, rows, options)
    for notice in plan.notices:
        say(notice)
    encoder, method = Encoder(plan.tokenizer, plan.config), plan.objective.method
    summary = describe_examples(rows, encoder, test)
    lengths = summary.pop("lengths")
    if (suggested := summary["suggested_num_latent_steps"]) and plan.config.is_readable:
        # A chain is one text there, and a count would select teacher forcing.
        del summary["suggested_num_latent_steps"], lengths["steps"]
    elif suggested and options.num_latent_steps is None:
        summary["suggested_num_latent_steps"] = max(suggested, encoder.layout.num_latents or 0)
    show_table(
        given_args.source,
        ["", "found"],
        [
            (key.replace("_", " ").replace("num latent steps", "num_latent_steps"), value)
            for key, value in summary.items()
            if value is not None
        ],
    )
    show_table(
        f"Lengths, with the tokenizer of {name}",
        ["", *PERCENTILES],
        [(key, *values) for key, values in lengths.items()],
    )
    for index in range(min(options.examples, len(rows))):
        say(f"\nRow {index + 1}, as the model will see it")
        for part, text in as_the_model_sees(
            rows[index], encoder, method.drops_last_step, method.latent_targets
        ).items():
            say(f"  {part:<9}{text!r}")
    if suggested:
        most = "at most " * plan.config.is_readable
        say(f"\nTraining will use {most}{plan.config.num_latent_steps} latents. {method.note}".rstrip())
        if too_few := few_rows_notice(len(rows)):
            say(too_few)
    elif not encoder.layout.has_latents:
        say(f"\n{no_steps_notice(rows.column_names)}")
