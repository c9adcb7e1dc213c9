"""Writing a checkpoint in a form that needs less: no base model, no peft, or no remote code."""

from pathlib import Path
from typing import Any

from ..model import LatentConfig, LatentForCausalLM
from ..model.checkpoint.load import HUB_OPTIONS
from ..model.checkpoint.staging import staged
from ..model.checkpoint.upload import is_as_written
from .cards import RESULTS, describe_model, read_results, render_card, render_results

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
    hub = {name: options[name] for name in HUB_OPTIONS if name in options}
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
    run = describe_model(model, folder.name)
    if trained := read_results(checkpoint, hub):
        run = trained | {"name": folder.name, "settings": trained["settings"] | run["settings"]}
    if model.model_card is None or is_as_written(model.model_card):
        model.model_card = render_card(run)
    model.save_pretrained(folder, include_backbone=True, extra_files={RESULTS: render_results(run)})
