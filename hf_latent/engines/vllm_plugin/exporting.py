"""`export_vllm`: the merged backbone under the plugin's architecture, with one more token. It needs no vLLM."""

import json
from pathlib import Path
from typing import Any

import torch

from ...hub.exporting import check_is_free, new_folder, save_backbone
from ..exported import load_for_engine, write_latents
from ..settings import sampling_of
from . import ARCHITECTURES, GUARD_WEIGHT, INSTALL

USAGE = (
    f"`vllm serve` thinks in latents where hf-latent is installed beside it ({INSTALL}). Transformers would load this "
    "folder without its latents."
)


def export_vllm(checkpoint: str, folder: str | Path, **options: Any) -> None:
    """Write a folder for `vllm serve`.

    Args:
        checkpoint: A folder or Hub id.
        folder: A new or empty one.
        **options: For `from_pretrained`.
    """
    check_is_free(folder := Path(folder))
    model = load_for_engine(checkpoint, "vLLM", **options)
    config, backbone, generation = model.config, model.backbone, model.generation_config
    if not config.num_latent_steps or config.reasoning == "explicit":
        raise ValueError(f"{checkpoint} uses no latents, so vLLM needs no plugin; export it with --form backbone")
    if config.reasoning == "mixed":
        raise ValueError("vLLM's plugin cannot run reasoning='mixed'; use generate, or --form gguf")
    if (family := backbone.config.model_type) not in ARCHITECTURES:
        raise ValueError(
            f"vLLM's plugin is tested with {', '.join(ARCHITECTURES)}, and not with {family}; try --form gguf"
        )
    size, placeholder = config.vocab_size, max(config.vocab_size, len(model.tokenizer))
    with new_folder(folder) as contents:
        write_latents(model, contents, {"form": "vllm", "placeholder": placeholder}, **options)
        with torch.no_grad():
            backbone.resize_token_embeddings(placeholder + 1, mean_resizing=False)
            for end in (backbone.get_input_embeddings(), backbone.get_output_embeddings()):
                end.weight[size:] = 0
        backbone.register_buffer(GUARD_WEIGHT, torch.zeros(1))
        save_backbone(model, contents)
        stored = json.loads((contents / "config.json").read_text()) | {"architectures": [ARCHITECTURES[family]]}
        (contents / "config.json").write_text(json.dumps(stored, indent=2) + "\n")
        # vLLM reads no do_sample, and would take max_new_tokens for a cap on every request. `checks` applies that.
        defaults = {name: value for name, value in generation.to_diff_dict().items() if name != "max_new_tokens"}
        defaults |= sampling_of(generation)
        (contents / "generation_config.json").write_text(json.dumps(defaults, indent=2) + "\n")
        (contents / "README.md").write_text(f"An export for vLLM, made with `hf_latent`. {USAGE}\n")
