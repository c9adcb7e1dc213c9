"""Writing a checkpoint in a form that needs less: no base model, no peft, or no remote code."""

import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..model import LatentConfig, LatentForCausalLM
from ..model.checkpoint.load import hub_options
from ..model.checkpoint.upload import is_as_written
from .cards import RESULTS, describe_model, read_results, render_card, render_results

FORMS = ("self-contained", "backbone")
SCRATCH, LOCK = ".export-", "hf_latent.lock"


def check_is_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} already exists and is not empty; choose another folder")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A scratch folder that becomes `folder` if all goes well, so that a failed export leaves nothing behind.

    SIGTERM is such a failure. What a harder kill leaves, the next export beside it removes.
    """
    check_is_free(folder)
    (parent := folder.resolve().parent).mkdir(parents=True, exist_ok=True)
    for lock in parent.glob(f"{SCRATCH}*/{LOCK}"):
        with suppress(OSError), FileLock(lock, timeout=0):
            shutil.rmtree(lock.parent)
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, before)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=SCRATCH, dir=parent)))
        stack.enter_context(FileLock(scratch / LOCK))
        (contents := scratch / "contents").mkdir()
        yield contents
        contents.replace(folder.resolve())


def load_for_export(checkpoint: str, merge: bool = True, **options: Any) -> LatentForCausalLM:
    """`options` go to `from_pretrained`. A QLoRA checkpoint is loaded on its unquantized base."""
    config = LatentConfig.from_pretrained(checkpoint, **hub_options(options))
    if vars(config.text_config).pop("quantization_config", None) is not None:
        options["config"] = config
    if merge and config.adapter_config is not None:
        # 16 bits would round small updates away.
        options.setdefault("dtype", "float32")
    model = LatentForCausalLM.from_pretrained(checkpoint, **options)
    return model.merge_adapters() if merge else model


def save_backbone(model: LatentForCausalLM, folder: Path) -> None:
    model.backbone.save_pretrained(folder)
    if model.tokenizer is not None:
        model.tokenizer.save_pretrained(folder)


def export(
    checkpoint: str, folder: str | Path, form: str = "self-contained", merge: bool = True, **options: Any
) -> None:
    """`options` go to `from_pretrained`."""
    if form not in FORMS or (form == "backbone" and not merge):
        raise ValueError(f"form is {form!r}, but must be one of {FORMS}, and a plain backbone is always merged")
    check_is_free(folder := Path(folder))
    model = load_for_export(checkpoint, merge, **options)
    if form == "backbone":
        with new_folder(folder) as scratch:
            save_backbone(model, scratch)
        return
    run = describe_model(model, folder.name)
    if trained := read_results(checkpoint, hub_options(options)):
        run = trained | {"name": folder.name, "settings": trained["settings"] | run["settings"]}
    if model.model_card is None or is_as_written(model.model_card):
        model.model_card = render_card(run).encode()
    with new_folder(folder) as scratch:
        model.save_pretrained(scratch, include_backbone=True, extra_files={RESULTS: render_results(run)})
