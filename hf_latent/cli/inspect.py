"""Show what a checkpoint's latents and exits do, here and as one self-contained HTML page.

hf-latent inspect out "3 + 5 * 2 ?" "4 - 1 ?"
hf-latent inspect out --dataset_name test.jsonl --max_rows 3 --output page.html
"""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from ..data import load_prompts
from ..engines.pytorch import TorchEngine
from ..evaluation import is_correct
from ..evaluation.inspection import Inspection, inspect
from ..hub.cards import read_results
from ..option import option
from ..terminal import say
from .options import GenerateOptions, LoadOptions, ReadOptions, held_out, options_set, with_system
from .parser import Parser, Sources

JUDGED_ROWS = 200
UNTESTED = "Whether the latents matter is untested; give --dataset_name some held-out rows with answers."


@dataclass
class InspectOptions:
    dataset_name: str | None = option(
        None,
        "Take questions from this file, folder or Hub id, and test on it whether the latents matter.",
        action=Sources,
    )
    split: str | None = option(None, "By default test, or the whole of a file.")
    max_rows: int = option(4, "How many of its rows to show.")
    system: str | None = option(None, "A system message to put before each question.")
    output: str = option("outputs/inspect.html", "Where the page goes.")


def show(inspection: Inspection) -> None:
    for question in inspection.questions:
        say(question.prompt)
        for step, thought in enumerate(question.thoughts, 1):
            say(f"  z{step}: {repr(thought) if thought else '(the cue)'}")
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
    for line in filter(None, [*inspection.warnings, inspection.verdict]):
        say(line)


def _verdict(engine: TorchEngine, rows: list[dict[str, Any]]) -> str:
    """On the `rows` that have answers, or else that of the training run."""
    if engine.kind != "latent":
        return ""
    answered = [row for row in rows if row.get("completion") is not None]
    if len({str(row["prompt"]) for row in answered}) > 1:
        return engine.judge_latents(answered, is_correct)["text"]
    return f"After training: {engine.run['verdict']['text']}" if "verdict" in engine.run else UNTESTED


def run(argv: list[str]) -> None:
    parser = Parser("inspect", __doc__, InspectOptions, GenerateOptions, ReadOptions, LoadOptions)
    parser.add_argument("checkpoint", help="A folder or Hub id.")
    parser.add_argument("questions", nargs="*", help="Questions, as text.")
    given_args, options, generating, reading, loading = parser.parse(argv)
    if files := [
        text for text in given_args.questions if len(text) < 200 and Path(text).suffix and Path(text).is_file()
    ]:
        raise ValueError(f"{files[0]} is a file, not a question; pass it as --dataset_name")
    held = []
    if options.dataset_name:
        source = held_out(load_prompts, options.dataset_name, options.split, "test", **reading.for_loading())
        held = [with_system(row, options.system) for row in islice(source, max(options.max_rows, JUDGED_ROWS))]
    rows = [with_system({"prompt": text}, options.system) for text in given_args.questions] + held[: options.max_rows]
    if not rows:
        raise ValueError("inspect needs questions after the checkpoint, or --dataset_name")
    model, hub = loading.load(given_args.checkpoint), options_set(loading, "revision", "subfolder")
    inspection = inspect(model, rows, **options_set(generating))
    inspection.verdict = _verdict(TorchEngine(model, read_results(given_args.checkpoint, hub)), held)
    page = Path(options.output)
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(inspection.to_html(given_args.checkpoint), encoding="utf-8", errors="replace")
    show(inspection)
    say(f"The page is {page}")
