"""Writing a checkpoint in a form that needs less: no base model, no peft, or no remote code."""

from pathlib import Path
from typing import Any

from ..model import LatentConfig, LatentForCausalLM
from ..model.checkpoint.load import hub_options
from ..model.checkpoint.staging import staged
from ..model.checkpoint.upload import is_as_written
from .cards import RESULTS, describe_model, read_results, render_card, render_results

FORMS = ("self-contained", "backbone")


def check_is_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} already exists and is not empty; choose another folder")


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
        with staged(folder) as scratch:
            save_backbone(model, scratch)
        return
    run = describe_model(model, folder.name)
    if trained := read_results(checkpoint, hub_options(options)):
        run = trained | {"name": folder.name, "settings": trained["settings"] | run["settings"]}
    if model.model_card is None or is_as_written(model.model_card):
        model.model_card = render_card(run).encode()
    model.save_pretrained(folder, include_backbone=True, extra_files={RESULTS: render_results(run)})
