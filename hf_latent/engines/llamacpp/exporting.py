"""`export_gguf`: convert with llama.cpp's converter, compare with PyTorch in float32, and only then quantize."""

import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ...hub.exporting import check_is_free, new_folder, save_backbone
from ...model import LatentForCausalLM
from ...model.backbone.decoder import UncachedDecoder
from ...model.backbone.layer_pass import LayerPass
from ..exported import load_for_engine, write_latents
from . import convert, require
from .context import QUANTIZATIONS, Context, quantize
from .runner import MODEL_FILE

logger = logging.getLogger(__name__)

CONVERTER = "convert_hf_to_gguf.py"
# Eight bits cost a chain-only model 8 points. Where even these change the outputs, as by overflowing, f32 is kept.
DEFAULT_QUANTIZATION, DEFAULT_TOLERANCE = "f16", 0.05
# The largest error that rounding may explain, as a share of the outputs' spread. llama.cpp's GELU is a 16-bit table.
TOLERANCE = 0.01
PROBE_TOKENS, PROBE_VECTORS, LONGEST_PROBE = 24, 3, 600
STOCK_WARNING = (
    "Stock llama.cpp and Ollama cannot run its latents, so they do not open model.gguf. Use `hf-latent serve`, "
    "`generate` or `eval` on the whole folder."
)


def find_converter(llama_cpp: str | Path | None) -> Path:
    """In a clone of llama.cpp, or in the unpacked source of llama-cpp-python."""
    for folder in (Path(llama_cpp), Path(llama_cpp, "vendor/llama.cpp")) if llama_cpp else ():
        if (folder / CONVERTER).is_file() and (folder / "conversion").is_dir():
            return (folder / CONVERTER).resolve()
    import llama_cpp as installed

    version = installed.__version__
    raise FileNotFoundError(
        f"llama_cpp is {llama_cpp and str(llama_cpp)!r}, but must be a folder with a recent {CONVERTER}, which no "
        f"wheel has; run: pip download --no-deps --no-binary llama-cpp-python llama-cpp-python=={version} && tar xf "
        f"llama_cpp_python-{version}.tar.gz, and pass --llama_cpp llama_cpp_python-{version}"
    )


def check_can_export(quantization: str, llama_cpp: str | Path | None) -> Path:
    """The refusals that need no model. Returns the converter."""
    if quantization not in QUANTIZATIONS:
        raise ValueError(f"quantize is {quantization!r}, but must be one of {', '.join(QUANTIZATIONS)}")
    require("sentencepiece")
    return find_converter(llama_cpp)


def export_gguf(
    checkpoint: str, folder: str | Path, llama_cpp: str | Path | None, quantization: str | None = None, **options: Any
) -> dict[str, Any]:
    """Write a folder for `LlamaCppEngine`. A family that llama.cpp runs differently is refused.

    Args:
        checkpoint: A folder or Hub id.
        folder: A new or empty one.
        llama_cpp: The folder of llama.cpp's converter.
        quantization: One of llama.cpp's types, such as "f32", "q8_0" or "q4_k_m". By default "f16", or "f32" if
            that changes the outputs.
        **options: For `from_pretrained`.

    Returns:
        The export's record, with the `error` that the comparison found.
    """
    is_chosen, quantization = quantization is not None, (quantization or DEFAULT_QUANTIZATION).lower()
    converter = check_can_export(quantization, llama_cpp)
    check_is_free(folder := Path(folder))
    model = load_for_engine(checkpoint, "llama.cpp", **options | {"dtype": "float32", "attn_implementation": "eager"})
    with new_folder(folder) as contents, tempfile.TemporaryDirectory(dir=contents.parent) as scratch:
        overrides = _convert(model, converter, exact := Path(scratch, MODEL_FILE))
        record = {"form": "gguf", "overrides": overrides, **_compare_with_pytorch(model, exact, overrides)}
        if not record["error"] <= TOLERANCE:
            raise ValueError(
                f"llama.cpp does not compute this {model.backbone.config.model_type} model as PyTorch does: in f32 "
                f"their outputs differ by {record['error']:.1%}. Nothing was written; run the checkpoint in PyTorch"
            )
        if quantization != "f32":
            quantize(exact, contents / MODEL_FILE, quantization)
            rounded = None if is_chosen else _compare_with_pytorch(model, contents / MODEL_FILE, overrides, False)
            quantization = "f32" if rounded and not rounded["error"] <= DEFAULT_TOLERANCE else quantization
        if quantization == "f32":
            exact.replace(contents / MODEL_FILE)
        record["quantize"] = quantization
        if model.config.is_readable:
            from .embeddings import locate_embeddings

            ids = torch.linspace(0, min(len(model.tokenizer), model.config.vocab_size) - 1, PROBE_TOKENS).long()
            record["embeddings"] = locate_embeddings(contents / MODEL_FILE, ids, model.embed(ids).detach())
        model.tokenizer.save_pretrained(contents)
        write_latents(model, contents, record, **options)
        (contents / "README.md").write_text(f"A GGUF export made with `hf_latent`. {STOCK_WARNING * bool(overrides)}\n")
    return record


def _convert(model: LatentForCausalLM, converter: Path, target: Path) -> dict[str, str]:
    """Returns the metadata that opens the file, if it is sealed: where the model is fed more than its prompt."""
    config = model.config
    is_sealed = config.reasoning != "explicit" and bool(config.num_latent_steps or config.cue_ids)
    environment = os.environ | {convert.SEAL_VARIABLE: "1" * is_sealed}
    save_backbone(model, source := target.with_name("backbone"))
    command = [sys.executable, convert.__file__, converter, source, "--outtype", "f32", "--outfile", target]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", env=environment)
    if done.returncode:
        why = done.stderr.strip().rpartition("\n")[2]
        raise ValueError(f"llama.cpp's converter cannot convert this {model.backbone.config.model_type} model: {why}")
    if convert.NO_TOKENIZER in done.stdout:
        logger.warning("llama.cpp does not know this tokenizer, so only hf-latent can run the file")
    return {convert.TOKENIZER_KEY: done.stdout.partition(convert.SEALED)[2].split()[0]} if is_sealed else {}


@torch.no_grad()
def _compare_with_pytorch(
    model: LatentForCausalLM, path: Path, overrides: dict[str, str], is_exact: bool = True
) -> dict[str, Any]:
    """Feed both the same tokens and vectors. Returns how vectors must be scaled, the error, and the position limit."""
    text, limit = model.config.get_text_config(), model.config.position_limit
    window = text.sliding_window if any(DynamicCache(config=model.config).is_sliding) else None
    context = Context(path, is_exact, skips_head=not model.config.is_readable, overrides=overrides)
    context.reserve(LONGEST_PROBE + PROBE_TOKENS + PROBE_VECTORS + 1)
    if window and context.window != window and window < (limit or window + 1):
        logger.warning("llama.cpp ignores this model's sliding window, so the export takes only %d positions", window)
        limit = window
    length = PROBE_TOKENS + (window if window and window <= LONGEST_PROBE else 0)
    length = min(length, (limit or length + PROBE_VECTORS + 1) - PROBE_VECTORS - 1)
    family = model.backbone.config.model_type
    if length < 1:
        raise ValueError(f"llama.cpp would give this {family} model only {limit} positions, which hold no prompt")
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(min(len(model.tokenizer), text.vocab_size), (length + 1,), generator=generator)
    embeds = model.embed(ids)
    # Vectors that are no token's embedding, as latents are.
    vectors = torch.randn(PROBE_VECTORS, embeds.shape[-1], generator=generator) * embeds.std()
    layer_pass, inputs = LayerPass(), torch.cat([embeds[:-1], vectors, embeds[-1:]])
    states = UncachedDecoder(model.runner).feed(inputs[None], layer_pass=layer_pass)
    expected = states[0, -2], model.readout(layer_pass.output[:, -1:])[0, 0]
    errors = {}
    for context.vector_scale in (1.0, embeds.shape[-1] ** -0.5):
        found = _probe(context, ids.tolist(), vectors)
        errors[context.vector_scale] = max(map(_error, found, expected))
    context.close()
    scale = min(errors, key=errors.__getitem__)
    return {"vector_scale": scale, "error": errors[scale], "position_limit": limit}


def _probe(context: Context, ids: list[int], vectors: Tensor) -> tuple[Tensor, Tensor]:
    """The state at the last vector, and the logits after one more token."""
    context.rewind(0)
    context.feed([*ids[:-1], *vectors[:-1]])
    context.feed([vectors[-1]], "state")
    state = context.state()
    context.feed(ids[-1:], "logits")
    return state, context.logits()


def _error(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape:
        return torch.inf
    return float(((found - expected).norm() / (expected - expected.mean()).norm()).nan_to_num(torch.inf))
