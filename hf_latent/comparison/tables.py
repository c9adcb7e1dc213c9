"""A comparison's figures as tables of text, which the terminal and the page both show."""

from collections.abc import Mapping
from typing import Any

from ..engines.base import KINDS
from ..evaluation.paired import Difference
from ..evaluation.scoring.breakdown import Table, breakdown_tables
from ..training.runtime.progress import duration

COLUMNS = ["model", "accuracy", "95% interval", "median ms", "p95 ms", "speed", "latents", "tokens", "passes", "lookup"]


def milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.{0 if seconds >= 0.1 else 1}f}"


def tables(report: Mapping[str, Any]) -> list[Table]:
    models = {KINDS[kind]: model for kind, model in report["models"].items()}
    answers = [
        [
            name,
            f"{model['accuracy']:.1%}",
            "{:.1%}–{:.1%}".format(*model["interval"]),
            milliseconds(model["latency"]["median"]),
            milliseconds(model["latency"]["p95"]),
            f"{model['speed']:.1f}×",
            *(f"{model[key]:.1f}" for key in ("latents", "written_tokens", "passes")),
            str(model["timed_with"].get("prompt_lookup_num_tokens", "default")),
        ]
        for name, model in models.items()
    ]
    differences = [
        [f"{KINDS[entry['model']]} − {KINDS[entry['minus']]}", str(Difference.of(entry))]
        for entry in report["differences"]
    ]
    training = [[name, *_training_cells(model["training"]), model["checkpoint"]] for name, model in models.items()]
    return [
        Table(
            f"{report['rows']:,} test rows, of which {report['timed_rows']:,} were timed one at a time",
            COLUMNS,
            answers,
        ),
        *([_dial_table(report["dial"])] if "dial" in report else []),
        Table("Paired differences in accuracy", ["models", "difference (95% interval)"], differences),
        *breakdown_tables(models),
        Table("Training", ["model", "updates", "rows each", "time", "hardware", "checkpoint"], training),
    ]


def _dial_table(dial: Mapping[str, Any]) -> Table:
    rows = [
        [
            f"{point['chunk_threshold']:g}" + " (its own)" * (point["chunk_threshold"] == dial["own"]),
            f"{point['accuracy']:.1%}",
            "{:.1%}–{:.1%}".format(*point["interval"]),
            milliseconds(point["latency"]["median"]),
            f"{point['speed']:.1f}×",
            *(f"{point.get(key, 0):.1f}" for key in ("latents", "tokens_per_latent")),
        ]
        for point in dial["points"]
    ]
    columns = ["chunk_threshold", "accuracy", "95% interval", "median ms", "speed", "latents", "tokens a latent"]
    return Table("The latent model's dial", columns, rows)


def _training_cells(training: Mapping[str, Any]) -> list[str]:
    seconds = training["seconds"]
    cells = training["updates"], training["rows_per_update"], seconds and duration(seconds), training["hardware"]
    return ["unknown" if cell is None else str(cell) for cell in cells]
