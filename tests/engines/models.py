"""Tiny models in shapes that both engines take, and the rows that some of them learn."""

import sys
from pathlib import Path

import torch

from hf_latent import LatentForCausalLM

from ..helpers import QUESTIONS, backbone, generate, scramble, tokenizer, with_split_flags

LLAMA_CPP = Path(sys.prefix, "llama.cpp")
VLLM_PYTHON = Path(sys.prefix, "vllm/bin/python")
ROWS = [
    {"prompt": "1 + 1 ?", "steps": ["1 + 1 = 2"], "completion": "2 3 4 5"},
    {"prompt": "3 + 1 * 2 ?", "steps": ["3 + 1 = 4", "4 * 2 = 1"], "completion": "1 6 0 6"},
]
CHATS = [{"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "a b é"}]}]
SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
SHAPES = {
    "gpt2": {"n_inner": None, "intermediate_size": None},
    "gpt_neox": {"intermediate_size": 256},
    "mistral": {"sliding_window": None},
    "qwen2": {"num_key_value_heads": 1},
    "qwen3": {"head_dim": 32},
    "gemma2": {"head_dim": 32, "query_pre_attn_scalar": 32, "num_key_value_heads": 1, "sliding_window": 4},
}


def engine_backbone(family, **overrides):
    shape = SHAPE | {"initializer_range": 0.1} | SHAPES.get(family, {}) | overrides
    return backbone(family, **{name: value for name, value in shape.items() if name != "intermediate_size" or value})


@torch.no_grad()
def halting_model(family, **base):
    """Untrained, with latents that sway its answers, and a head that halts on some of QUESTIONS before the last."""
    options = {"num_latent_steps": 4, "projection_gain": 1.0, "scales_states": True}
    model = LatentForCausalLM.from_backbone(engine_backbone(family, **base), tokenizer(), **options)
    scramble(model.halt_head, std=0.2)
    model.thinker.scaler.mean.normal_(std=0.1)
    logits = model.halt_head(generate(model, QUESTIONS, tokens=1).latent_states)
    second, third = logits[:, :-1].amax(1).sort().values[1:3]
    model.halt_head.ready.bias -= (second + third) / 2
    model.config.halt_threshold = model.config.trained_halt_threshold = 0.5
    model.generation_config.max_new_tokens = 5
    return with_split_flags(model)
