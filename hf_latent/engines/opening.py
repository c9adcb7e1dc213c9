"""From a folder or a Hub id to the `Engine` that runs it."""

from pathlib import Path
from typing import Any

import torch
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from ..evaluation.plain_model import Way
from ..hub.cards import read_results
from ..hub.checkpoint_folders import last_checkpoint
from ..model import LatentConfig
from ..model.checkpoint.load import hub_options, is_latent_checkpoint
from ..model.checkpoint.staging import readable_folder
from .base import Engine, kind_of
from .exported import RECORD, SUBFOLDER, read_record
from .pytorch import PlainEngine, TorchEngine, load_merged, load_plain

MARKS_OF_A_MODEL = (CONFIG_NAME, ADAPTER_CONFIG_NAME, f"{SUBFOLDER}/{RECORD}")


def check_exists(checkpoint: str, subfolder: str | None = None) -> None:
    """A missing folder would otherwise be asked of the Hub, and reported as a network error."""
    could_be_on_hub = checkpoint.count("/") == 1 and not checkpoint.startswith((".", "/"))
    if not could_be_on_hub and not Path(checkpoint).is_dir():
        raise FileNotFoundError(f"there is no folder {checkpoint}; a Hub id would look like owner/name")
    if not subfolder and not holds_a_model(checkpoint) and (last := last_checkpoint(checkpoint)):
        raise ValueError(
            f"{checkpoint} holds an unfinished run; finish it with --resume_from_checkpoint last, or name a checkpoint "
            f"of it, such as {last}"
        )


def holds_a_model(path: str) -> bool:
    if not Path(path).is_dir():
        return False
    return any((readable_folder(Path(path)) / name).exists() for name in MARKS_OF_A_MODEL)


def best_device() -> str:
    return str(torch.accelerator.current_accelerator(check_available=True) or "cpu")


def check_is_no_export(checkpoint: str, **options: Any) -> None:
    check_exists(checkpoint, options.get("subfolder"))
    if record := read_record(checkpoint, hub_options(options)):
        raise ValueError(
            f"{checkpoint} is a {record['form']} export, but this needs the checkpoint that it was made from"
        )


def gguf_quantization(checkpoint: str, **options: Any) -> str | None:
    """That of a GGUF export; None for anything else."""
    check_exists(checkpoint, options.get("subfolder"))
    return (read_record(checkpoint, hub_options(options)) or {}).get("quantize")


def peek_kind(checkpoint: str, **options: Any) -> str:
    """The `kind` that `open_engine` would give, without reading any weights."""
    hub = hub_options(options)
    if gguf_quantization(checkpoint, **hub):
        return kind_of(LatentConfig.from_pretrained(checkpoint, **hub | {"subfolder": SUBFOLDER}))
    check_is_no_export(checkpoint, **hub)
    is_ours = is_latent_checkpoint(checkpoint, hub)
    if is_ours is None:
        raise ValueError(f"{checkpoint} is not an hf_latent checkpoint or a causal LM: it holds no config.json")
    source = readable_folder(Path(checkpoint)) if Path(checkpoint).is_dir() else checkpoint
    return kind_of(LatentConfig.from_pretrained(source, **hub)) if is_ours else "plain"


def open_engine(checkpoint: str, plain_way: Way = "explicit", prompt_format: str = "chat", **options: Any) -> Engine:
    """`options` go to `from_pretrained`. `plain_way` and `prompt_format` are for a model that is not ours.

    A GGUF export has its own precision, and runs on llama.cpp's GPU if the `device_map` is not the CPU.
    """
    kind, hub, options = peek_kind(checkpoint, **options), hub_options(options), {"device_map": best_device()} | options
    if gguf_quantization(checkpoint, **hub):
        from .llamacpp.runner import LlamaCppEngine

        return LlamaCppEngine(checkpoint, gpu_layers=0 if options["device_map"] == "cpu" else -1, **hub)
    if not is_latent_checkpoint(checkpoint, hub):
        return PlainEngine(load_plain(checkpoint, prompt_format, **options), plain_way)
    model = load_merged(checkpoint, **options)
    return PlainEngine(model, plain_way) if kind == "plain" else TorchEngine(model, read_results(checkpoint, hub))
