"""Tiny configs of the causal LMs in Transformers, which keep what is particular to each family."""

import dataclasses
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

LAYERS = 4
# Each applies to a family whose config has that field.
SIZES = {
    **dict.fromkeys(["hidden_size", "n_embd", "d_model", "word_embed_proj_dim", "embedding_size"], 32),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers"], LAYERS),
    **dict.fromkeys(["num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"], 4),
    **dict.fromkeys(["max_position_embeddings", "n_positions", "max_seq_len"], 128),
    **dict.fromkeys(["intermediate_size", "intermediate_size_mlp", "ffn_dim", "ffn_hidden_size", "dff"], 48),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"], 16),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "moe_k", "moe_topk", "index_n_heads", "linear_num_key_heads"], 2),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace", "mamba_n_groups"], 1),
    **dict.fromkeys(["head_dim", "global_head_dim", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "mamba_d_state", "mamba_chunk_size"], 8),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "index_head_dim"], 16),
    **dict.fromkeys(["sliding_window", "attention_chunk_size", "window_size", "rotary_dim"], 4),
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], 320),
    "num_key_value_heads": 2,
    "linear_num_value_heads": 4,
    "mamba_n_heads": 4,
    "hidden_size_per_layer_input": 8,
    "index_topk": 64,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
LATENT_ATTENTION = {"num_key_value_heads": 4}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 1, 1]}}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "num_heads": 4, "intermediate_size": 32, "out_hidden_size": 32}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
CHANGES: dict[str, dict[str, Any]] = {
    **dict.fromkeys(["deepseek_v2", "deepseek_v3", "deepseek_v32", "glm_moe_dsa", "glm4_moe_lite"], LATENT_ATTENTION),
    **{name: {"layer_types": ["conv", "full_attention"] * 2, "num_dense_layers": 1} for name in ("lfm2", "lfm2_moe")},
    "minicpm3": LATENT_ATTENTION,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"] * 2},
    # Its attention is not scaled, so larger weights magnify rounding past the checks' tolerance.
    "gemma4_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "initializer_range": 0.02,
    },
    "gemma3n_text": {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 0},
    "falcon_h1": {"mamba_d_ssm": 32},
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "minimax": {"block_size": 4},
    "dots1": {"n_shared_experts": 1},
}
# The text model, what it changes, and the vision tower.
MULTIMODAL: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "mistral3": ("mistral", {}, VISION | {"model_type": "pixtral", "head_dim": 8, "image_size": 28, "patch_size": 14}),
    "gemma3": ("gemma3_text", {}, VISION | {"image_size": 28, "patch_size": 14}),
    "qwen2_vl": ("qwen2_vl_text", MROPE, {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 4}),
    "qwen2_5_vl": ("qwen2_5_vl_text", MROPE, QWEN_VISION),
    "qwen3_vl": ("qwen3_vl_text", MROPE, QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "qwen3_5": ("qwen3_5_text", {}, QWEN_VISION),
}
TEXT = """
afmoe apertus arcee bamba biogpt bitnet bloom codegen cohere cohere2 ctrl cwm deepseek_v2 deepseek_v3 deepseek_v32
diffllama dots1 ernie4_5 ernie4_5_moe exaone4 falcon falcon_h1 falcon_mamba flex_olmo gemma gemma2 gemma3_text
gemma3n_text gemma4_text glm glm4 glm4_moe glm4_moe_lite glm_moe_dsa gpt2 gpt_bigcode gpt_neo gpt_neox gpt_oss gptj
granite granitemoe granitemoehybrid granitemoeshared helium hunyuan_v1_dense jais2 jamba lfm2 lfm2_moe llama llama4_text
mamba minimax minimax_m2 ministral ministral3 mistral mixtral mpt nanochat nemotron olmo olmo2 olmo3 olmoe opt persimmon
phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next seed_oss smollm3 stablelm
starcoder2 vaultgemma xglm
"""
FAMILIES = sorted([*TEXT.split(), *MULTIMODAL])


def _options(family: str) -> dict[str, Any]:
    known = {field.name for field in dataclasses.fields(CONFIG_MAPPING[family])}
    return {name: value for name, value in SIZES.items() if name in known} | CHANGES.get(family, {})


def tiny_config(family: str) -> PreTrainedConfig:
    if family not in MULTIMODAL:
        return CONFIG_MAPPING[family](**_options(family))
    text, changes, vision = MULTIMODAL[family]
    return CONFIG_MAPPING[family](
        text_config={"model_type": text} | _options(text) | changes, vision_config=dict(vision)
    )
