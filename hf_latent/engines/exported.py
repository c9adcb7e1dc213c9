"""What an export for another engine holds beside its backbone: the subfolder `latents/`, and how to read it back.

    latents/export.json             the form, and what the export found out about the engine
    latents/config.json             the `LatentConfig`
    latents/generation_config.json
    latents/model.safetensors       `codec.*`, or `thinker.*` and `halt_head.*`, as in a checkpoint
    latents/results.json            that of the training run, if it has one

An extra tensor would stop a GGUF file from loading, so these stand apart.
"""

import json
import logging
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import nn
from transformers import GenerationConfig

from ..hub.cards import RESULTS, read_results, render_results
from ..hub.exporting import load_for_export
from ..model import LatentConfig, LatentForCausalLM
from ..model.checkpoint.load import hub_options
from ..model.checkpoint.weights import copy_weights, find_file, read_weights
from ..model.configuration_latent import FORMAT_VERSION
from ..model.latents.modules import HaltHead, LatentProjector, set_state_scalers
from ..model.readable.codec import ChunkCodec
from .settings import check_settings_carry_over

logger = logging.getLogger(__name__)

SUBFOLDER, RECORD = "latents", "export.json"
EXPORT_VERSION = 2


def read_record(source: str | Path, hub: dict[str, Any] | None = None) -> dict[str, Any] | None:
    """The export.json of a folder or Hub id; None if it is no export."""
    if (path := find_file(str(source), f"{SUBFOLDER}/{RECORD}", hub or {})) is None:
        return None
    record = json.loads(Path(path).read_text(encoding="utf-8"))
    if record["version"] > EXPORT_VERSION:
        raise ValueError(f"{source} is an export of version {record['version']}, which is too new; upgrade hf_latent")
    return record


class ExportedLatents(nn.Module):
    """The configs and the modules that make and halt an export's latents, in float32."""

    def __init__(self, source: str | Path, hub: dict[str, Any] | None = None) -> None:
        super().__init__()
        hub = (hub or {}) | {"subfolder": SUBFOLDER}
        self.config: LatentConfig = LatentConfig.from_pretrained(source, **hub)
        self.generation_config = GenerationConfig.from_pretrained(source, **hub)
        self.run, weights = read_results(source, hub), read_weights(str(source), hub)
        self.thinker: LatentProjector | None = None
        self.halt_head: HaltHead | None = None
        self.codec: ChunkCodec | None = None
        if self.config.is_readable:
            size = len(weights.get("codec.token_scaler.mean", ())) or self.config.hidden_size
            self.codec = ChunkCodec(size, self.config.vocab_size)
        elif self.config.num_latent_steps:
            size = len(weights.get("thinker.start", ())) or self.config.hidden_size
            self.thinker, self.halt_head = LatentProjector(size, 1.0, self.config.latent_projection), HaltHead(size)
            set_state_scalers(self.thinker, self.halt_head, self.config.scales_states)
        copy_weights(f"{source}/{SUBFOLDER}", weights, self.state_dict())
        self.requires_grad_(False)


def load_for_engine(checkpoint: str, engine: str, **options: Any) -> LatentForCausalLM:
    """The merged model, without the exits that `engine` cannot take. Halting and `auto` stay as they were set."""
    model = load_for_export(checkpoint, **options)
    config = model.config
    if model.tokenizer is None:
        raise ValueError(f"{checkpoint} has no tokenizer; load it, call model.set_tokenizer(tokenizer), and save it")
    if config.latent_iterations is not None:
        raise ValueError(f"{engine} takes latents one by one, but {checkpoint} has latent_iterations; use generate")
    check_settings_carry_over(model.generation_config, engine)
    if config.early_exit != "off" or config.latent_exit_threshold is not None:
        logger.warning("%s runs every layer, so the export leaves this checkpoint's exits off", engine)
        config.early_exit, config.latent_exit_threshold, config.calibration = "off", None, None
    if config.error_bound is not None:
        logger.warning("the bound on errors was measured in PyTorch; fewer bits may change which answers are unsure")
    return model


def write_latents(model: LatentForCausalLM, folder: Path, record: dict[str, Any], **options: Any) -> None:
    """`options` are those that `model` was loaded with."""
    (subfolder := folder / SUBFOLDER).mkdir(exist_ok=True)
    config = model.config
    config.format_version, config.base_model_name_or_path, config.text_config.name_or_path = FORMAT_VERSION, None, ""
    config.to_json_file(subfolder / "config.json")
    model.generation_config.save_pretrained(subfolder)
    weights = {
        name: w for name, w in model.state_dict().items() if name.startswith(("thinker.", "halt_head.", "codec."))
    }
    weights = {name: w.float() if w.is_floating_point() else w for name, w in weights.items()}
    (subfolder / "model.safetensors").write_bytes(save(weights))
    if run := read_results(model.name_or_path, hub_options(options)):
        (subfolder / RESULTS).write_text(render_results(run))
    (subfolder / RECORD).write_text(json.dumps({"version": EXPORT_VERSION} | record, indent=2) + "\n")
