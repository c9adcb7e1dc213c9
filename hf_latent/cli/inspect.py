"""Show what a checkpoint's latents and exits do, here and as one self-contained HTML page.

hf-latent inspect out "3 + 5 * 2 ?" "4 - 1 ?"
hf-latent inspect out --dataset_name test.jsonl --max_rows 3 --output page.html
"""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ..data import load_prompts
from ..evaluation.inspection import Inspection, inspect
from ..training.arguments import option
from .options import GenerateOptions, LoadOptions, ReadOptions, held_out, options_set, with_system
from .parser import Parser
from .terminal import say


@dataclass
class InspectOptions:
    dataset_name: str | None = option(None, "Take questions, with their steps, from this file, folder or Hub id.")
    split: str | None = option(None, "By default test, or the whole of a file.")
    max_rows: int = option(4, "How many of its rows to show.")
    system: str | None = option(None, "A system message to put before each question.")
    output: str = option("outputs/inspect.html", "Where the page goes.")


def show(inspection: Inspection) -> None:
    for question in inspection.questions:
        say(question.prompt)
        for step, top in enumerate(question.latents[: question.latents_used], 1):
            halted = "  <- halted" if step == question.latents_used < len(question.latents) else ""
            layers = question.latent_depths[step - 1]
            left = f" (left after {layers} layers)" if layers < inspection.depth else ""
            say(
                f"  z{step}{left}: "
                + "  ".join(f"{text.strip() or text!r} {share:.0%}" for text, share in top[:3])
                + halted
            )
        say(f"  answer: {question.answer}" + (f"  (reference {question.reference})" if question.reference else ""))
        say(f"  layers per token, of {inspection.depth}: {' '.join(str(depth) for _, depth in question.tokens)}\n")
    for warning in inspection.warnings:
        say(warning)


def run(argv: list[str]) -> None:
    parser = Parser("inspect", __doc__, InspectOptions, GenerateOptions, ReadOptions, LoadOptions)
    parser.add_argument("checkpoint", help="A folder or Hub id.")
    parser.add_argument("questions", nargs="*", help="Questions, as text.")
    given_args, options, generating, reading, loading = parser.parse(argv)
    if files := [
        text for text in given_args.questions if len(text) < 200 and Path(text).suffix and Path(text).is_file()
    ]:
        raise ValueError(f"{files[0]} is a file, not a question; pass it as --dataset_name")
    rows = [{"prompt": question} for question in given_args.questions]
    if options.dataset_name:
        rows += islice(
            held_out(load_prompts, options.dataset_name, options.split, "test", **reading.for_loading()),
            options.max_rows,
        )
    if not rows:
        raise ValueError("inspect needs questions after the checkpoint, or --dataset_name")
    rows = [with_system(row, options.system) for row in rows]
    inspection = inspect(loading.load_fast(given_args.checkpoint), rows, **options_set(generating))
    page = Path(options.output)
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(inspection.to_html(given_args.checkpoint), encoding="utf-8", errors="replace")
    show(inspection)
    say(f"The page is {page}")
