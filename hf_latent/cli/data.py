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
from ..training import LatentTrainingArguments
from ..training.setup.run_plan import RunRequest, plan_run
from .options import ReadOptions, held_out, options_set
from .parser import Parser, Sources
from .terminal import say, show_table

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
    latent_training: str | None = option(None, "As for train.", choices=["teacher_forced", "unrolled"])
    tokens_per_latent: int | None = option(None, "As for train.")
    max_length: int | None = option(None, "As for train.")
    drop_last_step: bool | None = option(None, "As for train.")
    examples: int = option(2, "How many rows to show.")


def _encoder(name: str, rows: Any, options: PreviewOptions) -> tuple[Encoder, int | None]:
    """The encoder that training would build, and with teacher forcing its `tokens_per_latent`. No weights are read."""
    config: Any
    if name == TINY:
        backbone, tokenizer = tiny_backbone(tasks_for(rows))
        config = backbone.config
    else:
        base, hub = base_of_adapter(name, {}) or (name, {})
        config, tokenizer = AutoConfig.from_pretrained(base, trust_remote_code=False, **hub), load_tokenizer(name, {})
    chosen, is_new = (
        options_set(options, "prompt_format", "cue", "num_latent_steps"),
        not isinstance(config, LatentConfig),
    )
    if is_new:
        config = LatentConfig(text_config=config, latent_training=None, **chosen)
    else:
        config.update(chosen | ({"cue_ids": None} if "cue" in chosen else {}))
    settings = options_set(options, "latent_training", "tokens_per_latent", "max_length", "drop_last_step")
    has_trained_latents = config.num_latent_steps and config.latent_training
    unset = {"num_latent_steps", "cue"} if is_new else {"num_latent_steps"} if has_trained_latents else set()
    request = RunRequest(rows, frozenset(unset - chosen.keys()))
    plan = plan_run(config, GenerationConfig(), tokenizer, LatentTrainingArguments(use_cpu=True, **settings), request)
    config.update(plan.config_changes)
    for notice in plan.notices:
        say(notice)
    is_forced = config.num_latent_steps and plan.settings["latent_training"] == "teacher_forced"
    return Encoder(plan.tokenizer, config), plan.settings["tokens_per_latent"] if is_forced else None


def run(argv: list[str]) -> None:
    parser = Parser("data", __doc__, PreviewOptions, ReadOptions)
    parser.add_argument("source", help="A file, folder, Hub id or task:NAME.")
    given_args, options, reading = parser.parse(argv)
    rows = load_examples(given_args.source, options.split, **reading.for_loading())
    test = options.test and held_out(load_prompts, options.test, options.test_split, "test", **reading.for_loading())
    name = options.model_name_or_path or (TINY if given_args.source.startswith("task:") else DEFAULT_MODEL)
    try:
        encoder, tokens_per_latent = _encoder(name, rows, options)
    except OSError:
        if options.model_name_or_path:
            raise
        say(f"{name} is out of reach, so the lengths are about one token per byte. Pass --model_name_or_path.")
        encoder, tokens_per_latent = _encoder(name := TINY, rows, options)
    summary = describe_examples(rows, encoder, test)
    lengths = summary.pop("lengths")
    if tokens_per_latent and options.num_latent_steps is None:
        summary["suggested_num_latent_steps"] = encoder.layout.num_latents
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
    drops_last = encoder.layout.has_latents and not tokens_per_latent and options.drop_last_step is not False
    for index in range(min(options.examples, len(rows))):
        say(f"\nRow {index + 1}, as the model will see it")
        for part, text in as_the_model_sees(rows[index], encoder, drops_last, tokens_per_latent).items():
            say(f"  {part:<9}{text!r}")
    if summary["suggested_num_latent_steps"]:
        note = " The teacher's chain leaves out the last step, which gives the answer away." if drops_last else ""
        if tokens_per_latent:
            note = f" They are teacher-forced, with {tokens_per_latent=}, and a shorter chain takes fewer."
        say(f"\nTraining will use {encoder.layout.num_latents or 0} latents.{note}")
        if notice := few_rows_notice(len(rows)):
            say(notice)
    elif not encoder.layout.has_latents:
        say(f"\n{no_steps_notice(rows.column_names)}")
