"""Writing a checkpoint: its weights, config, tokenizer and this code. A failed save leaves the old files whole."""

import copy
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import save_torch_state_dict
from torch import Tensor
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import get_relative_import_files

from .publishing import REPLACED_FILES, write_card
from .weights import fingerprint


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files move into `folder` only once all of them have been written."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="_saving-", dir=folder) as name:
        yield Path(name)
        files = sorted(path.relative_to(name) for path in Path(name).rglob("*") if path.is_file())
        for file in files:
            (folder / file).parent.mkdir(exist_ok=True)
            (name / file).replace(folder / file)


def choose_form(model: PreTrainedModel, base: dict[str, Tensor], include_backbone: bool | None) -> bool:
    """Whether to include the backbone. The small form is refused when it would lose something."""
    config = model.config
    if getattr(model.backbone, "is_quantized", False):
        if include_backbone or config.base_model_name_or_path is None:
            raise ValueError("a quantized base cannot be included; save the small form, and export that")
        return False
    if include_backbone or (include_backbone is None and not model.base_is_on_hub):
        return True
    if config.base_model_name_or_path is None:
        raise ValueError("this backbone has no name or path to be loaded from again; pass include_backbone=True")
    changed = fingerprint(base.values()) != model.base_fingerprint()
    if changed and include_backbone is False:
        raise ValueError(
            f"the backbone's weights differ from those of {config.base_model_name_or_path}, and the small form "
            "would lose that; pass include_backbone=True"
        )
    return changed


def write_checkpoint(
    model: PreTrainedModel, folder: Path, weights: dict[str, Tensor], includes_backbone: bool, max_shard_size: int | str
) -> None:
    model.config.check()
    config = copy.deepcopy(model.config)
    config.includes_backbone = includes_backbone
    # Training may have raised the weights to fp32 since they were loaded.
    config.dtype = config.text_config.dtype = model.backbone.dtype
    with staged(folder) as scratch:
        save_torch_state_dict(weights, scratch, max_shard_size=max_shard_size, metadata={"format": "pt"})
        config.to_json_file(scratch / "config.json")
        for shard in scratch.glob("*.safetensors"):
            # safetensors writes files that only their owner can read.
            shutil.copymode(scratch / "config.json", shard)
        model.generation_config.save_pretrained(scratch)
        if model.tokenizer is not None:
            model.tokenizer.save_pretrained(scratch)
        entry = Path(__file__).with_name("modeling_latent.py")
        for file in (entry, *map(Path, get_relative_import_files(entry))):
            shutil.copyfile(file, scratch / file.name)
        written = {path.name for path in scratch.iterdir()}
    for path in folder.iterdir():
        if any(map(path.match, REPLACED_FILES)) and path.name not in written:
            path.unlink()
    if model.model_card is not None:
        write_card(folder, model.model_card)
