"""Write reasoning traces for rows that have none. Run the same command again to resume it.

  hf-latent trace questions.csv traced.jsonl --teacher HuggingFaceTB/SmolLM2-135M-Instruct
  hf-latent trace questions.csv served.jsonl --teacher my-model --endpoint http://localhost:8000/v1

The teacher writes several chains for each row. The shortest that reaches the row's answer is kept; for a row without
an answer, the shortest that agrees with the majority.
"""

import logging
from dataclasses import dataclass
from pathlib import Path

from ..data import load_prompts
from ..evaluation.scoring import load_scorer
from ..option import option
from ..terminal import say, show_table
from ..tracing import EndpointTeacher, LocalTeacher, Sampling, write_traces
from ..tracing.replies import KEPT, Teacher
from .options import LoadOptions, ReadOptions, options_set
from .parser import Parser

logger = logging.getLogger(__name__)


@dataclass
class TraceOptions:
    teacher: str | None = option(None, "A folder or Hub id; with --endpoint, the name of the model there.")
    endpoint: str | None = option(None, "The base URL of an OpenAI-style API. Your prompts are sent to it.")
    api_key_variable: str = option("OPENAI_API_KEY", "The environment variable that holds the endpoint's key.")
    retries: int = option(8, "How often to try a request again after a 429, a 5xx or a reply that broke off.")
    timeout: float = option(600.0, "The seconds that the endpoint may stay silent on one request.")
    split: str | None = option(None, "By default train, or the only split.")
    batch_size: int = option(16, "Replies that are drawn together.")
    scorer: str | None = option(None, "As for eval. Only a score of 1 counts as right.")


@dataclass
class SamplingOptions:
    samples: int = option(Sampling.samples, "Replies to draw for each row.")
    keep: int = option(Sampling.keep, "The most chains to keep for each row.")
    temperature: float = option(Sampling.temperature, "That of the sampling.")
    max_new_tokens: int = option(Sampling.max_new_tokens, "A reply that needs more is cut off, and is never kept.")
    instruction: str | None = option(None, "Follows each question. By default it asks for steps and a final answer.")
    answer_marker: str | None = option(None, "The text before the final answer, where it is none of the usual ones.")
    seed: int = option(Sampling.seed, "The same seed draws the same replies, from an endpoint if it honours one.")


def _teacher(name: str, options: TraceOptions, loading: LoadOptions) -> Teacher:
    if options.endpoint:
        return EndpointTeacher(options.endpoint, name, options.api_key_variable, options.retries, options.timeout)
    model = loading.load(name, may_be_plain=True)
    # A local path means nothing to a reader of the rows, and may be private.
    return LocalTeacher(model, Path(name).resolve().name if Path(name).is_dir() else name)


def run(argv: list[str]) -> None:
    parser = Parser("trace", __doc__, TraceOptions, SamplingOptions, ReadOptions, LoadOptions)
    parser.add_argument("source", help="Prompts, with or without answers: a file, folder, Hub id or task:NAME.")
    parser.add_argument("output", help="A .jsonl file.")
    given_args, options, asking, reading, loading = parser.parse(argv)
    if not options.teacher:
        raise ValueError("trace needs --teacher: a folder, a Hub id, or with --endpoint a model's name")
    sampling, scorer = Sampling(**options_set(asking)), load_scorer(options.scorer)
    rows = load_prompts(given_args.source, options.split, **reading.for_loading())
    if any(rows["steps"]):
        logger.warning("some rows already have steps; the output has the teacher's in their place")
    teacher = _teacher(options.teacher, options, loading)
    done = write_traces(rows, given_args.output, teacher, sampling, options.batch_size, scorer)
    show_table("The teacher's replies", ["outcome", "replies"], sorted(done.replies.items(), key=lambda pair: -pair[1]))
    say(
        f"Traced {done.traced_rows:,} of {done.rows:,} rows ({done.traced_rows / done.rows:.1%}); "
        f"{given_args.output} holds {done.replies.get(KEPT, 0):,} chains."
    )
    if not done.traced_rows:
        raise ValueError("no chain was kept; try a stronger teacher, more --samples or a higher --max_new_tokens")
