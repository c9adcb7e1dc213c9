"""Refusing, before the first update, a model that its checkpoint could not rebuild."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch

from ...model import LatentConfig, LatentForCausalLM
from ...model.backbone.lora import inject_layers
from ...model.backbone.structure import backbone_class
from ...model.checkpoint.mixin import OWN_MODULES
from ...model.checkpoint.weights import check_weights, stored_name


def check_can_be_saved(model: LatentForCausalLM) -> None:
    """Build the backbone and its adapters from the saved config alone, without weights, and compare the two."""
    trained = (name for name, weight in model.named_parameters() if weight.requires_grad)
    if lost := next((name for name in trained if name.split(".")[0] not in (*OWN_MODULES, "extra_losses")), None):
        raise ValueError(
            f"{lost} would be trained but not saved, since a checkpoint has no place for it; freeze it, or pass its "
            "module in extra_losses"
        )
    try:
        rebuilt = _shapes(_rebuild(model.config))
    except (TypeError, ValueError, AttributeError, LookupError) as error:
        raise ValueError(
            f"this model could not be loaded again after saving ({error}); use plain JSON values in its config and "
            "its LoraConfig"
        ) from error
    shapes = _shapes(model.backbone)
    if getattr(model.backbone, "is_quantized", False):
        # The base is packed, and is never saved.
        shapes, rebuilt = (
            {
                name: shape
                for name, shape in side.items()
                if f"backbone.{name}" not in model.base_names and "lora" in name
            }
            for side in (shapes, rebuilt)
        )
    misshapen = [(name, shapes[name], rebuilt[name]) for name in shapes.keys() & rebuilt.keys()]
    check_weights(
        "this model could not be loaded again after saving: its backbone",
        rebuilt.keys() - shapes.keys(),
        shapes.keys() - rebuilt.keys(),
        [entry for entry in misshapen if entry[1] != entry[2]],
    )


def _rebuild(config: LatentConfig) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        config.to_json_file(Path(folder, "config.json"))
        saved = LatentConfig.from_pretrained(folder)
    with torch.device("meta"), warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        backbone = backbone_class(saved.text_config)._from_config(saved.text_config)
        if saved.adapter_config is not None:
            inject_layers(backbone, saved.adapter_config)
    return backbone


def _shapes(backbone: Any) -> dict[str, torch.Size]:
    return {stored_name(name): tensor.shape for name, tensor in backbone.state_dict().items()}
