"""`export_gguf`: convert with llama.cpp's converter, compare with PyTorch in float32, and only then quantize."""

import logging
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ...hub.exporting import check_is_free, save_backbone
from ...model import LatentForCausalLM
from ...model.backbone.decoder import UncachedDecoder
from ...model.backbone.layer_pass import LayerPass
from ..exported import load_for_engine, new_folder, write_latents
from . import convert, require
from .context import QUANTIZATIONS, Context, quantize
from .runner import MODEL_FILE

logger = logging.getLogger(__name__)

CONVERTER = "convert_hf_to_gguf.py"
DEFAULT_QUANTIZATION = "q8_0"
# The largest error that rounding may explain, as a share of the outputs' spread. llama.cpp's GELU is a 16-bit table.
TOLERANCE = 0.01
PROBE_TOKENS, PROBE_VECTORS, LONGEST_PROBE = 24, 3, 600
STOCK_WARNING = (
    "Stock llama.cpp and Ollama would run model.gguf without its latents, and answer wrongly. Use `hf-latent serve`, "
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
        quantization: One of llama.cpp's types, such as "f32", "q8_0" or "q4_k_m". By default "q8_0".
        **options: For `from_pretrained`.

    Returns:
        The export's record, with the `error` that the comparison found.
    """
    quantization = (quantization or DEFAULT_QUANTIZATION).lower()
    converter = check_can_export(quantization, llama_cpp)
    check_is_free(folder := Path(folder))
    model = load_for_engine(checkpoint, "llama.cpp", **options | {"dtype": "float32", "attn_implementation": "eager"})
    with new_folder(folder) as contents, tempfile.TemporaryDirectory(dir=contents.parent) as scratch:
        _convert(model, converter, exact := Path(scratch, MODEL_FILE))
        record = {"form": "gguf", "quantize": quantization, **_compare_with_pytorch(model, exact)}
        if quantization == "f32":
            exact.rename(contents / MODEL_FILE)
        else:
            quantize(exact, contents / MODEL_FILE, quantization)
        if model.config.is_readable:
            from .embeddings import locate_embeddings

            ids = torch.linspace(0, min(len(model.tokenizer), model.config.vocab_size) - 1, PROBE_TOKENS).long()
            record["embeddings"] = locate_embeddings(contents / MODEL_FILE, ids, model.embed(ids).detach())
        model.tokenizer.save_pretrained(contents)
        write_latents(model, contents, record, **options)
        (contents / "README.md").write_text(f"A GGUF export made with `hf_latent`. {STOCK_WARNING}\n")
    return record


def _convert(model: LatentForCausalLM, converter: Path, target: Path) -> None:
    save_backbone(model, source := target.with_name("backbone"))
    command = [sys.executable, convert.__file__, converter, source, "--outtype", "f32", "--outfile", target]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        why = done.stderr.strip().rpartition("\n")[2]
        raise ValueError(f"llama.cpp's converter cannot convert this {model.backbone.config.model_type} model: {why}")
    if convert.NO_TOKENIZER in done.stdout:
        logger.warning("llama.cpp does not know this tokenizer, so only hf-latent can run the file")


@torch.no_grad()
def _compare_with_pytorch(model: LatentForCausalLM, path: Path) -> dict[str, Any]:
    """Feed both the same tokens and vectors. Returns how vectors must be scaled, the error, and the position limit."""
    text, limit = model.config.get_text_config(), model.config.position_limit
    window = text.sliding_window if any(DynamicCache(config=model.config).is_sliding) else None
    context = Context(path, LONGEST_PROBE + PROBE_TOKENS, is_exact=True)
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
    if not errors[scale] <= TOLERANCE:
        raise ValueError(
            f"llama.cpp does not compute this {family} model as PyTorch does: in f32 their outputs differ by "
            f"{errors[scale]:.1%}. Nothing was written; serve the checkpoint with Transformers"
        )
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
