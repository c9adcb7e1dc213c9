"""Answer questions with a checkpoint.

hf-latent generate out "Tom has 3 bags of 4 pens. How many pens is that?"
hf-latent generate out "3 + 5 * 2 ?" --reasoning explicit
hf-latent generate out --batch_size 16 < questions.txt

Answers go to standard output, and their thoughts, confidence and flags to standard error.
"""

import sys
from dataclasses import dataclass
from itertools import islice

from ..engines.opening import gguf_quantization
from ..engines.pytorch import TorchEngine
from ..evaluation import Prediction
from ..model.configuration_latent import CHOICES
from ..option import option
from ..terminal import as_plain_text, say, say_if_nothing_is_familiar, show_thoughts
from .options import GenerateOptions, LoadOptions, options_set, with_system
from .parser import Parser


@dataclass
class AnswerOptions:
    reasoning: str | None = option(
        None, "explicit writes the steps out, and auto does where it is unsure.", choices=CHOICES["reasoning"]
    )
    temperature: float | None = option(None, "Sample at this temperature. By default the likeliest token is taken.")
    system: str | None = option(None, "A system message to put before each question.")
    batch_size: int = option(1, "Questions per batch. A batch's answers are printed when it is full.")


def run(argv: list[str]) -> None:
    parser = Parser("generate", __doc__, AnswerOptions, GenerateOptions, LoadOptions)
    parser.add_argument("checkpoint", help="A folder or Hub id: a checkpoint, or a GGUF export.")
    parser.add_argument("questions", nargs="*", help="By default, one per line of standard input.")
    given_args, options, generating, loading = parser.parse(argv)
    if options.batch_size < 1:
        raise ValueError(f"batch_size is {options.batch_size}, but must be 1 or more")
    is_export = gguf_quantization(given_args.checkpoint, **loading.for_loading())
    engine = loading.open(given_args.checkpoint) if is_export else TorchEngine(loading.load(given_args.checkpoint))
    generation = options_set(generating) | options_set(options, "reasoning")
    generation |= {"do_sample": True, "temperature": options.temperature} if options.temperature else {}
    if not given_args.questions and sys.stdin.isatty():
        print("Type a question on each line. Ctrl-D ends.", file=sys.stderr)
    questions = iter(given_args.questions or filter(None, map(str.strip, sys.stdin)))
    writes_steps = generation.get("reasoning", engine.config.reasoning) != "latent"
    say_if_nothing_is_familiar(engine.config)
    while rows := [with_system({"prompt": text}, options.system) for text in islice(questions, options.batch_size)]:
        for prediction in engine.predict(rows, len(rows), **generation):
            if prediction.thoughts:
                print(as_plain_text(f"thoughts: {show_thoughts(prediction.thoughts)}"), file=sys.stderr, flush=True)
            say(prediction.text.strip() if writes_steps else prediction.answer)
            print(_doubts(prediction), file=sys.stderr, flush=True)


def _doubts(prediction: Prediction) -> str:
    lines = [f"confidence: {prediction.confidence:.3g}" + ", unsure" * bool(prediction.unsure)]
    if prediction.unfamiliar:
        lines.append(f"unfamiliar, so do not trust this answer: {prediction.unfamiliar_reason}")
    if prediction.cut_off:
        lines.append(
            f"(cut off before its end; raise --max_new_tokens{' or --num_latent_steps' * bool(prediction.latents)})"
        )
    return "\n".join(lines)
