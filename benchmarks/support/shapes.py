"""Configs of well-known models, and two small ones, for timings that need no download."""

from typing import Any


def _llama_like(layers: int, width: int, inner: int, heads: int, groups: int, vocab: int) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "vocab_size": vocab}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": groups, "tie_word_embeddings": True}


SHAPES: dict[str, dict[str, Any]] = {
    "gpt2-shape": {"model_type": "gpt2"},
    "llama-3.2-1b-shape": {"model_type": "llama", **_llama_like(16, 2048, 8192, 32, 8, 128_256)},
    "qwen3-0.6b-shape": {"model_type": "qwen3", "head_dim": 128, **_llama_like(28, 1024, 3072, 16, 8, 151_936)},
    "qwen3-1.7b-shape": {"model_type": "qwen3", "head_dim": 128, **_llama_like(28, 2048, 6144, 16, 8, 151_936)},
    # The layers and the vocabulary of Llama-3.2-1B, which are what its counts depend on, at a width for a CPU.
    "llama-16-layers": {"model_type": "llama", **_llama_like(16, 64, 128, 4, 1, 128_256)},
    "toy": {"model_type": "llama", **_llama_like(2, 32, 64, 4, 2, 512)},
}
