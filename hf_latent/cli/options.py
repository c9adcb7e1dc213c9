"""The options that several verbs share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..model import LatentForCausalLM
from ..model.backbone.lora import merge_obstacle
from ..model.checkpoint.load import is_latent_checkpoint
from ..training.arguments import option

DTYPES = ["float32", "bfloat16", "float16"]


def options_set(options: Any, *names: str) -> dict[str, Any]:
    """Those of `names`, or of all its fields, that were set."""
    return {name: value for name in names or vars(options) if (value := getattr(options, name)) is not None}


def check_exists(checkpoint: str) -> None:
    """A missing folder would otherwise be asked of the Hub, and reported as a network error."""
    could_be_on_hub = checkpoint.count("/") == 1 and not checkpoint.startswith((".", "/"))
    if not could_be_on_hub and not Path(checkpoint).is_dir():
        raise FileNotFoundError(f"there is no folder {checkpoint}; a Hub id would look like owner/name")


def with_system(row: dict[str, Any], system: str | None) -> dict[str, Any]:
    """`row` with a system message before its prompt, in place of any that it had."""
    if system is None:
        return row
    prompt = row["prompt"]
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return row | {"prompt": [{"role": "system", "content": system}, *(t for t in turns if t["role"] != "system")]}


def describe_source(source: str) -> dict[str, Any]:
    """For a model card, without local paths."""
    is_local = Path(source).exists()
    return {
        "name": Path(source).name if is_local else source,
        "is_on_hub": not (is_local or source.startswith("task:")),
    }


def held_out(load: Any, source: str, split: str | None, preferred: str, **options: Any) -> Any:
    """Without a split: the `preferred` one, else the only one of a file. Never `train` from among several."""
    path = Path(source).expanduser()
    is_single = path.is_file() or (path / "state.json").exists()
    return load(source, split or (None if is_single else preferred), **options)


@dataclass
class ReadOptions:
    dataset_config: str | None = option(None, "The config of a Hub dataset, such as main for openai/gsm8k.")
    prompt_column: str | None = option(None, "The question's column, where it is not recognised.")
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

    def for_loading(self) -> dict[str, Any]:
        return {name.removeprefix("dataset_"): value for name, value in options_set(self).items() if value}


@dataclass
class LoadOptions:
    device: str | None = option(None, "cpu, cuda, mps, or auto to spread the model out. By default the best one.")
    dtype: str | None = option(None, "By default the checkpoint's own.", choices=DTYPES)
    revision: str | None = option(None, "A branch, tag or commit of a Hub checkpoint.")
    subfolder: str | None = option(None, "The checkpoint's folder within the repo.")

    def _options(self, checkpoint: str) -> dict[str, Any]:
        check_exists(checkpoint)
        device = self.device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
        return {"device_map": str(device), **options_set(self, "dtype", "revision", "subfolder")}

    def is_plain(self, checkpoint: str) -> bool:
        check_exists(checkpoint)
        return is_latent_checkpoint(checkpoint, options_set(self, "revision", "subfolder")) is False

    def load_plain(self, name: str) -> Any:
        """A causal LM without latents. It gets its questions in its own chat template, if it has one."""
        return LatentForCausalLM.from_backbone(name, num_latent_steps=0, prompt_format="chat", **self._options(name))

    def load(self, checkpoint: str) -> Any:
        return LatentForCausalLM.from_pretrained(checkpoint, **self._options(checkpoint))

    def load_fast(self, checkpoint: str) -> Any:
        """With the adapters merged, where that rounds nothing away."""
        model = self.load(checkpoint)
        is_exact = model.backbone.dtype == torch.float32 and not merge_obstacle(model.backbone)
        return model.merge_adapters() if is_exact else model


@dataclass
class GenerateOptions:
    max_new_tokens: int | None = option(None, "The most tokens to write. By default the checkpoint's own limit.")
    min_confidence: float | None = option(None, "With auto, a row whose confidence is below this writes its chain.")
    num_latent_steps: int | None = option(None, "How many latents to use. By default as many as were trained.")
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
