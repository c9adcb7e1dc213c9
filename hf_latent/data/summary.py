"""What a dataset holds, in the terms that decide how to train on it."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from statistics import fmean
from typing import Any, TypeVar

import numpy as np

from .encoding import Encoder, Steps, tokenize
from .holdout import prompt_key
from .reading.columns import OWN_COLUMNS, listing
from .sentences import training_steps
from .tasks import generate_rows

Row = TypeVar("Row")
FEW_ROWS = 2000
PERCENTILES = {"min": 0, "median": 50, "95%": 95, "max": 100}
# Unrolled training takes one pass per latent, and no published run that worked used more.
MOST_SUGGESTED_LATENTS = 24
COUNTED_ROWS, COUNTED_STREAM_ROWS = 20_000, 1000


def no_steps_notice(columns: Iterable[str]) -> str:
    unused = [name for name in columns if name not in OWN_COLUMNS]
    remedy = f" If one of the unused columns {listing(unused)} holds them, name it with steps_column." if unused else ""
    return f"No row has steps, so nothing teaches the latents what to think.{remedy}"


def sample_rows(examples: Any, size: int = COUNTED_ROWS) -> list[dict[str, Any]]:
    """The rows that settings are chosen from: `spread` over a Dataset, or the start of a stream."""
    if not hasattr(examples, "__len__"):
        return list(islice(examples, COUNTED_STREAM_ROWS))
    columns = examples[:] if len(examples) <= size else examples[spread(range(len(examples)), size)]
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def sample_evenly(examples: Any, count: int) -> list[dict[str, Any]]:
    """At most `count`, also of a stream."""
    return spread(sample_rows(examples, count), count)


def spread(rows: Sequence[Row], count: int) -> list[Row]:
    """At most `count`: one at random from each equal stretch, since a file may be sorted, or cycle through kinds."""
    count, rng = min(count, len(rows)), random.Random(0)
    return [rows[rng.randrange(index * len(rows) // count, (index + 1) * len(rows) // count)] for index in range(count)]


def extreme_rows(examples: Any, texts: Iterable[str], count: int) -> list[dict[str, Any]]:
    """What a sample could miss: `count` each of the longest chains, of most steps, and with each of `texts`."""
    if not hasattr(examples, "__len__"):
        return []
    import pyarrow.compute as pc

    chains = pc.binary_join(steps := examples.with_format("arrow")["steps"][:], "\n")
    found = [pc.top_k_unstable(pc.binary_length(chains), count)]
    found += [pc.top_k_unstable(pc.list_value_length(steps), count)]
    found += [pc.indices_nonzero(pc.match_substring(chains, text))[:count] for text in texts]
    return list(examples.select(sorted({index for indices in found for index in indices.to_pylist()})))


def share_with_steps(examples: Any) -> float:
    """Over every row, or the start of a stream."""
    if not hasattr(examples, "__len__"):
        return fmean([bool(row["steps"]) for row in sample_rows(examples)] or [0])
    import pyarrow.compute as pc

    return pc.mean(pc.greater(pc.list_value_length(examples.with_format("arrow")["steps"][:]), 0)).as_py() or 0.0


def latent_count_for(examples: Any) -> int:
    """For unrolled training, a latent for each step of 95% of the rows that have steps; 0 if none has."""
    counts = [len(training_steps(row["steps"])) for row in sample_rows(examples) if row["steps"]]
    return min(int(np.percentile(counts, 95, method="higher")), MOST_SUGGESTED_LATENTS) if counts else 0


def describe_examples(examples: Any, encoder: Encoder, test: Any = None) -> dict[str, Any]:
    """Counts, lengths in tokens, duplicates, the overlap with `test`, and a number of latents to start from."""
    sizes: dict[str, list[int]] = defaultdict(list)
    answers: dict[str, set[str]] = defaultdict(set)
    for row in tokenize(examples, encoder):
        answers[prompt_key(row["prompt"])].add(row["completion"])
        sizes["prompt tokens"].append(len(row["prompt_ids"]))
        sizes["chain tokens"].append(sum(map(len, row["step_ids"])))
        sizes["answer tokens"].append(len(row["answer_ids"]))
        sizes["positions in training"].append(row["length"])
        sizes["steps"].append(len(row["step_ids"]))
    steps = [count for count in sizes["steps"] if count]
    return {
        "shape": examples.info.description,
        "rows": len(examples),
        "rows_without_steps": len(examples) - len(steps),
        "repeated_prompts": len(examples) - len(answers),
        "prompts_with_conflicting_answers": sum(len(given) > 1 for given in answers.values()),
        "test_prompts_also_here": None
        if test is None
        else sum(prompt_key(prompt) in answers for prompt in test["prompt"]),
        "suggested_num_latent_steps": latent_count_for(examples),
        "lengths": {
            name: np.percentile(values, list(PERCENTILES.values()), method="higher").tolist()
            for name, values in sizes.items()
        },
    }


def as_the_model_sees(
    row: dict[str, Any], encoder: Encoder, drop_last_step: bool = False, latent_targets: Callable[[Steps], Steps] = list
) -> dict[str, str]:
    """A row's ids, decoded again, for each way of answering. `steps` are what the latents are taught, one each."""
    encoded = {name: values[0] for name, values in encoder({name: [value] for name, value in row.items()}).items()}
    decode = encoder.tokenizer.decode
    prompt, answer = decode(encoded["prompt_ids"] + encoder.think_open_ids), encoded["answer_ids"]
    fed = decode([*(encoder.cue_ids if encoder.layout.cue_is_fed else ()), *answer])
    steps = encoded["step_ids"]
    chain = decode([token for piece in encoder.chain_ids(steps[:-1] if drop_last_step else steps) for token in piece])
    written = chain + decode(encoder.cue_ids + answer) if steps else fed
    return {
        "prompt": prompt,
        "steps": " | ".join(map(decode, latent_targets(steps))) or "(none)",
        "explicit": f"{written}[end]" if steps or encoder.plain_replies else "(no steps)",
        "latent": f"[latents]{fed}[end]",
    }


def generated_question(examples: Any) -> str | list[dict[str, str]] | None:
    """One that is held out of the generated task which the rows came from, if they did."""
    name = (examples is not None and examples.info.dataset_name) or ""
    return generate_rows(name.removeprefix("task:"), "test", 1)[0]["prompt"] if name.startswith("task:") else None


def few_rows_notice(rows: int | None) -> str | None:
    """For a run that trains latents. A stream's rows are not counted."""
    if rows is None or rows >= FEW_ROWS:
        return None
    return f"{rows:,} rows may be too few to learn from: most tasks need thousands."
