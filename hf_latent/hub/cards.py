"""The model card and `results.json` of a run. Every figure in them was logged by that run."""

import functools
import json
import os
import platform
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import ModelCard, ModelCardData
from huggingface_hub.repocard_data import EvalResult
from jinja2 import Environment, StrictUndefined, Template

from ..model import LatentConfig, LatentForCausalLM
from ..model.checkpoint.code import ENTRY_FILE, shipped_code
from ..model.checkpoint.staging import staged
from ..model.checkpoint.upload import CARD, stamp, write_card
from ..model.checkpoint.weights import find_file
from ..model.configuration_latent import FORMAT_VERSION
from ..version import __version__

RESULTS = "results.json"
UNNAMED_ROWS = "held-out rows"
LICENCE, HUB = ("license", "license_name", "license_link"), "https://huggingface.co"
PLACEHOLDER = "A question like those that it was trained on"
MODEL_SETTINGS = (
    "reasoning",
    "num_latent_steps",
    "latent_training",
    "chunk_threshold",
    "tokens_per_latent",
    "latent_iterations",
    "cue",
    "plain_replies",
    "exit_layers",
    "exit_map",
    "latent_exits",
    "exit_vocab_size",
    "pmps_options",
)


def hardware(device: torch.device | str = "cpu", threads: int | None = None) -> str:
    if torch.device(device).type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return (
        f"{found[1] if found else platform.machine()}, {threads or torch.get_num_threads()} of {os.cpu_count()} cores"
    )


@functools.cache
def _licence(base: str, revision: str | None, token: str | None) -> dict[str, str]:
    try:
        path = find_file(base, CARD, {"revision": revision, "token": token})
        stated = ModelCard.load(path, ignore_metadata_errors=True).data.to_dict() if path else {}
    except Exception:  # A card must never be the reason that a checkpoint is not saved.
        return {}
    link = stated.get("license_link")
    if isinstance(link, str) and "://" not in link:
        # It names a file of the base's own repo.
        stated["license_link"] = None if Path(base).is_absolute() else f"{HUB}/{base}/blob/{revision or 'main'}/{link}"
    return {name: stated[name] for name in LICENCE if stated.get(name)}


def describe_model(model: LatentForCausalLM, name: str, token: str | None = None) -> dict[str, Any]:
    config = model.config
    base = config.base_model_name_or_path
    is_local = base is not None and Path(base).is_absolute()
    return {
        "name": name,
        # A local path means nothing to a reader, and may be private.
        "base_model": Path(base).name if is_local else base,
        "base_is_on_hub": base is not None and not is_local,
        **{"license": None} | (_licence(base, config.base_revision, token) if base else {}),
        "model_type": config.text_config.model_type,
        "is_chat": config.prompt_format == "chat",
        "settings": {key: getattr(config, key) for key in MODEL_SETTINGS} | {"lora": config.adapter_config},
        **_calibrated(config),
        "data": {},
        "metrics": {},
        "versions": {
            "hf_latent": __version__,
            "transformers": transformers.__version__,
            "torch": str(torch.__version__),
        },
    }


def read_results(checkpoint: str | Path, hub: dict[str, Any] | None = None) -> dict[str, Any]:
    """The `results.json` of a folder or a Hub repo; empty if it has none."""
    path = find_file(str(checkpoint), RESULTS, hub or {})
    return json.loads(Path(path).read_text(encoding="utf-8")) if path else {}


def render_results(run: dict[str, Any]) -> str:
    return json.dumps(run, indent=2) + "\n"


def write_results(folder: Path, run: dict[str, Any]) -> None:
    """Write `results.json`, and the card unless someone has edited it."""
    with staged(folder) as scratch:
        (scratch / RESULTS).write_text(render_results(run))
        write_card(scratch, folder, render_card(run).encode())


def store_calibration(folder: Path, calibrations: list[Any], familiar: dict[str, Any] | None) -> LatentConfig:
    """Put them in a local checkpoint's config and card. The weights are not touched."""
    config = LatentConfig.from_pretrained(folder)
    for calibration in calibrations:
        calibration.apply(config)
    config.format_version, config.familiar = FORMAT_VERSION, familiar
    with staged(folder) as scratch:
        config.to_json_file(scratch / "config.json")
        # Older code would refuse this format.
        for name, text in shipped_code().items() if (folder / ENTRY_FILE).exists() else ():
            (scratch / name).write_text(text, encoding="utf-8")
    if (run := read_results(folder)) and (folder / CARD).exists():
        write_results(folder, run | _calibrated(config))
    return config


def _calibrated(config: LatentConfig) -> dict[str, Any]:
    return {"calibration": config.calibration, "error_bound": config.error_bound, "flags": config.familiar is not None}


def _text(value: Any) -> str:
    """Any value as literal Markdown text on one line."""
    text = f"{value:.4g}" if isinstance(value, float) else " ".join(str(value).split())
    return re.sub(r"[^\w .,:/=%×'(){}+-]|(?<![^\W_])_", lambda found: f"&#{ord(found[0])};", text)


def _python(text: str) -> str:
    return '"' + text.encode("unicode_escape").decode().replace('"', r"\"").replace("`", r"\x60") + '"'


def _dataset_id(held_out: str) -> str:
    """The Hub refuses a whole push if a result's data set is not written like an id. The split is left out."""
    source = re.sub(r" \S+$", "", held_out) if held_out != UNNAMED_ROWS else held_out
    if re.fullmatch(r"(?:[\w-]+/)?[\w.-]+", source, re.ASCII):
        return source
    return re.sub(r"[^\w.-]+", "-", source, flags=re.ASCII)


@functools.cache
def _template() -> Template:
    environment = Environment(undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"text": _text, "python": _python}
    return environment.from_string(Path(__file__).with_name("card.md.jinja").read_text(encoding="utf-8"))


def render_card(run: dict[str, Any]) -> str:
    accuracy, held_out = run["metrics"].get("eval_accuracy"), run["data"].get("held_out") or UNNAMED_ROWS
    metadata = ModelCardData(
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=["hf_latent", "latent-reasoning", "custom_code"],
        base_model=run["base_model"] if run["base_is_on_hub"] else None,
        license=run["license"],
        license_name=run.get("license_name"),
        license_link=run.get("license_link"),
        datasets=[run["data"]["name"]] if run["data"].get("is_on_hub") else None,
        model_name=run["name"],
        eval_results=None
        if accuracy is None
        else [EvalResult("text-generation", _dataset_id(held_out), held_out, "accuracy", accuracy)],
    )
    unstated = {"notes": [], "holds_code": True, "error_bound": None, "flags": False, "license_name": None}
    values = unstated | run | {"example_question": run.get("example_question") or PLACEHOLDER}
    return stamp(_template().render(metadata=metadata.to_yaml(), **values).encode()).decode()
