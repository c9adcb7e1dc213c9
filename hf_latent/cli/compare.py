"""Train a latent, a chain-only and an answer-only model on equal updates, score and time them, and say which to use.

  hf-latent compare --config recipe.yaml --test_dataset_name test.csv --output_dir runs
  hf-latent compare --config recipe.yaml --test_dataset_name test.csv --output_dir runs --latent_checkpoint out

It takes the options of `hf-latent train`. Run it again to resume. The models, comparison.json and comparison.html go
to --output_dir.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..comparison import compare
from ..comparison.comparing import COMPARED, PAGE, REPORT, TIMED_ROWS
from ..comparison.recommendation import DEFAULT_MARGIN
from ..comparison.tables import tables
from ..data import load_examples
from ..evaluation.scoring import load_scorer
from ..option import option
from ..terminal import say, show_table
from ..training import LatentTrainingArguments
from .options import SCORER_HELP, ReadOptions, held_out
from .parser import Parser, Sources, hide_rare_options, read_resume
from .train import SHOWN_OPTIONS, DataOptions, ModelOptions


@dataclass
class CompareOptions:
    test_dataset_name: list[str] | None = option(
        None, "The rows to score on: files, folders, Hub ids or task:NAME.", action=Sources
    )
    test_split: str | None = option(None, "Such as test[:500]. By default test, or the whole of a file.")
    latent_checkpoint: str | None = option(None, "Take this latent model, and train none.")
    chain_checkpoint: str | None = option(None, "Take this chain-only model, which may be a plain fine-tune.")
    answer_only_checkpoint: str | None = option(None, "Take this answer-only model, which may be a plain fine-tune.")
    margin: float = option(DEFAULT_MARGIN, "The accuracy that may be given up for speed; 0.03 is 3 points.")
    scorer: str | None = option(None, SCORER_HELP)
    timed_rows: int = option(TIMED_ROWS, "How many test rows to time, one at a time.")
    batch_size: int = option(16, "Questions per batch, for scoring.")
    quantize: str | None = option(
        None, "Measure on llama.cpp, in this type, such as q8_0. By default a given export's."
    )
    llama_cpp: str | None = option(None, "The folder of llama.cpp's converter, for the models that are no export yet.")


def run(argv: list[str]) -> None:
    parser = Parser("compare", __doc__, CompareOptions, ModelOptions, DataOptions, ReadOptions, LatentTrainingArguments)
    hide_rare_options(parser, argv, SHOWN_OPTIONS)
    _, options, model, data, reading, args = parser.parse(argv)
    if not options.test_dataset_name:
        raise ValueError("compare needs --test_dataset_name: rows that no model was trained on")
    read_resume(args)
    with args.main_process_first(desc="reading the data"):
        load = partial(held_out, load_examples, preferred="test")
        test = reading.load(load, options.test_dataset_name, options.test_split)
        train, held = data.load(reading, args.seed) if data.dataset_name else (None, None)
    report = compare(
        model.model_name_or_path,
        args,
        train,
        test,
        eval_dataset=held,
        peft_config=model.peft_config(),
        model_options=model.for_opening(args),
        checkpoints={kind: path for kind in COMPARED if (path := getattr(options, f"{kind}_checkpoint"))},
        margin=options.margin,
        scorer=load_scorer(options.scorer),
        timed_rows=options.timed_rows,
        batch_size=options.batch_size,
        quantize=options.quantize,
        llama_cpp=options.llama_cpp,
        data_description=data.describe() if data.dataset_name else None,
    )
    if report is None:
        return
    for table in tables(report):
        show_table(*table)
    say(f"Timed on {report['engine']}; {report['hardware']}.")
    say(f"The page is {Path(args.output_dir, PAGE)}, beside {REPORT}.")
    dial = [report["dial"]["reason"]] if "dial" in report else []
    for line in (report["controls"]["text"], *report["notes"], "", *dial, report["reason"]):
        say(line)
