"""Writing a checkpoint in a form that needs less: no base model, no peft, or no remote code."""

import shutil
from pathlib import Path
from typing import Any

from ..model import LatentConfig, LatentForCausalLM
from ..model.saving import staged
from .cards import RESULTS, describe_model, render_card

FORMS = ("self-contained", "backbone")


def check_is_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} already exists and is not empty; choose another folder")


def export(
    checkpoint: str, folder: str | Path, form: str = "self-contained", merge: bool = True, **options: Any
) -> None:
    """`options` go to `from_pretrained`. A QLoRA checkpoint is exported on its unquantized base."""
    if form not in FORMS or (form == "backbone" and not merge):
        raise ValueError(f"form is {form!r}, but must be one of {FORMS}, and a plain backbone is always merged")
    check_is_free(folder := Path(folder))
    hub = {name: options[name] for name in ("revision", "subfolder", "token") if name in options}
    config = LatentConfig.from_pretrained(checkpoint, **hub)
    if vars(config.text_config).pop("quantization_config", None) is not None:
        options["config"] = config
    if merge and config.adapter_config is not None:
        # 16 bits would round small updates away.
        options.setdefault("dtype", "float32")
    model = LatentForCausalLM.from_pretrained(checkpoint, **options)
    if merge:
        model.merge_adapters()
    if form == "backbone":
        with staged(folder) as scratch:
            model.backbone.save_pretrained(scratch)
            if model.tokenizer is not None:
                model.tokenizer.save_pretrained(scratch)
        return
    results = Path(checkpoint) / RESULTS
    model.model_card = model.model_card or render_card(describe_model(model, folder.name))
    model.save_pretrained(folder, include_backbone=True)
    if results.exists():
        shutil.copyfile(results, folder / RESULTS)
