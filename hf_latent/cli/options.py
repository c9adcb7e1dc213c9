"""The options that several verbs share."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.mixing import join_sources
from ..engines.base import Engine
from ..engines.opening import best_device, check_is_no_export, open_engine
from ..engines.pytorch import load_merged, load_plain
from ..model import LatentForCausalLM
from ..model.checkpoint.load import is_latent_checkpoint
from ..option import option

DTYPES = ["float32", "bfloat16", "float16"]
SCORER_HELP = "label, f1, or module:function from an answer and its reference to a score from 0 to 1."


def options_set(options: Any, *names: str) -> dict[str, Any]:
    """Those of `names`, or of all its fields, that were set."""
    return {name: value for name in names or vars(options) if (value := getattr(options, name)) is not None}


def with_system(row: dict[str, Any], system: str | None) -> dict[str, Any]:
    """`row` with a system message before its prompt, in place of any that it had."""
    if system is None:
        return row
    prompt = row["prompt"]
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return row | {"prompt": [{"role": "system", "content": system}, *(t for t in turns if t["role"] != "system")]}


def describe_sources(entries: Sequence[str]) -> dict[str, Any]:
    """For a model card, without local paths."""
    sources = [as_entry(entry)["dataset_name"] for entry in entries]
    paths = [Path(source).expanduser() for source in sources]
    names = [path.absolute().name if path.exists() else source for source, path in zip(sources, paths, strict=True)]
    is_on_hub = len(sources) == 1 and not (paths[0].exists() or sources[0].startswith("task:"))
    return {"name": " + ".join(names), "is_on_hub": is_on_hub}


def as_entry(source: Any) -> dict[str, Any]:
    """A source is a name. In a recipe it may be a mapping with settings of its own, which the parser gives as JSON."""
    entry = source
    if isinstance(source, str):
        entry = json.loads(source) if source.startswith('{"') else {"dataset_name": source}
    known = {"name", "dataset_name", "split", *(field.name for field in dataclasses.fields(ReadOptions))}
    if not isinstance(entry, dict) or "dataset_name" not in entry or entry.keys() - known:
        raise ValueError(f"a set is {entry!r}, but needs dataset_name, and may have only {', '.join(sorted(known))}")
    return entry


def held_out(load: Any, source: str, split: str | None, preferred: str, **options: Any) -> Any:
    """Without a split: the `preferred` one, else the only one of a file. Never `train` from among several."""
    path = Path(source).expanduser()
    is_single = path.is_file() or (path / "state.json").exists()
    return load(source, split or (None if is_single else preferred), **options)


@dataclass
class ReadOptions:
    dataset_config: str | None = option(None, "The config of a Hub dataset, such as main for openai/gsm8k.")
    prompt_column: str | None = option(None, "The question's column: a name, a dotted path, or an index.")
    steps_column: str | None = option(None, "The reasoning's column.")
    completion_column: str | None = option(None, "The answer's column.")
    steps: str = option(
        "prose", "Keep the steps' prose, or only their <<...>> equations.", choices=["prose", "equations"]
    )
    step_separator: str | None = option(None, "Split a trace on this text, not on blank lines or lines.")
    prompt_template: str | None = option(None, "Make the prompt from columns, as in '{Body} {Question}'.")
    completion: str = option("final", "A worked reply's final answer, or the whole reply.", choices=["final", "whole"])
    on_bad_rows: str = option(
        "error", "Stop at a row that cannot be read, or count it and go on.", choices=["error", "skip"]
    )
    answer_index: str = option(
        "auto", "Whether a number beside choices is an index.", choices=["auto", "from_0", "from_1", "never"]
    )
    encoding: str | None = option(None, "That of text files without a byte-order mark, such as cp1252; else UTF-8.")
    marked_rows: str = option(
        "error", "For replies that a key such as `rejected` may mark as no target.", choices=["error", "skip", "keep"]
    )

    def for_loading(self) -> dict[str, Any]:
        return {name.removeprefix("dataset_"): value for name, value in options_set(self).items() if value}

    def load(self, load: Callable[..., Any], sources: Sequence[Any], split: str | None, **options: Any) -> Any:
        """The rows of all `sources` as one set. A source's own split and reading options take precedence."""
        parts = []
        for entry in map(as_entry, sources):
            own = dataclasses.replace(self, **{key: entry[key] for key in vars(self) if key in entry})
            parts.append(load(entry["dataset_name"], entry.get("split", split), **options, **own.for_loading()))
        return join_sources(parts)


@dataclass
class LoadOptions:
    device: str | None = option(None, "cpu, cuda, mps, or auto to spread the model out. By default the best one.")
    dtype: str | None = option(None, "By default the checkpoint's own.", choices=DTYPES)
    revision: str | None = option(None, "A branch, tag or commit of a Hub checkpoint.")
    subfolder: str | None = option(None, "The checkpoint's folder within the repo.")

    def for_loading(self) -> dict[str, Any]:
        return {"device_map": self.device or best_device(), **options_set(self, "dtype", "revision", "subfolder")}

    def open(self, checkpoint: str) -> Engine:
        return open_engine(checkpoint, **self.for_loading())

    def load(self, checkpoint: str, may_be_plain: bool = False) -> LatentForCausalLM:
        """For the verbs that need the PyTorch model itself."""
        check_is_no_export(checkpoint, **self.for_loading())
        is_plain = (
            may_be_plain and is_latent_checkpoint(checkpoint, options_set(self, "revision", "subfolder")) is False
        )
        return (load_plain if is_plain else load_merged)(checkpoint, **self.for_loading())


@dataclass
class GenerateOptions:
    max_new_tokens: int | None = option(None, "The most tokens to write. By default the checkpoint's own limit.")
    min_confidence: float | None = option(None, "With auto, an answer with less confidence gives way to the chain.")
    num_latent_steps: int | None = option(None, "How many latents to use. By default as many as were trained.")
    chunk_threshold: float | None = option(
        None, "A readable latent takes another token while its confidence is above this; 1 goes token by token."
    )
    early_exit: str | None = option(None, "By default as calibrated, or off.", choices=["off", "skip", "verified"])
    exit_threshold: float | None = option(None, "A token exits when a gate's confidence is above this.")
    skip_min_probability: float | None = option(None, "A token skips only if its exit's top choice is this likely.")
    latent_exit_threshold: float | None = option(
        None, "A latent exits when its gate's confidence is above this; 1 never."
    )
    prompt_lookup_num_tokens: int | None = option(None, "Draft up to this many tokens from the text so far.")
    halt_threshold: float | None = option(
        None, "Thinking stops when the halting head's confidence is above this; 1 never stops."
    )
