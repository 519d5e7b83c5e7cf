"""Configs for dummy weights: real attention shapes, with experts small enough for one GPU."""

import json
from pathlib import Path
from typing import Any

Config = dict[str, Any]
_SHARED = {"torch_dtype": "bfloat16", "hidden_act": "silu", "max_position_embeddings": 131_072}
_LLAMA = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 32,
    "hidden_size": 4_096, "intermediate_size": 14_336, "vocab_size": 128_256,
    "num_attention_heads": 32, "num_key_value_heads": 8, "rope_theta": 500_000.0,
}  # fmt: skip
DENSE: dict[str, Config] = {
    "llama-3-8b": _LLAMA,
    "mixtral": _LLAMA | {
        "architectures": ["MixtralForCausalLM"], "model_type": "mixtral",
        "intermediate_size": 1_024, "num_local_experts": 2, "num_experts_per_tok": 2,
    },
    "deepseek-v2-lite": {
        "architectures": ["DeepseekV2ForCausalLM"], "model_type": "deepseek_v2",
        "num_hidden_layers": 27, "hidden_size": 2_048, "intermediate_size": 10_944,
        "vocab_size": 102_400, "num_attention_heads": 16, "num_key_value_heads": 16,
        "kv_lora_rank": 512, "q_lora_rank": None, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
        "v_head_dim": 128, "first_k_dense_replace": 1, "moe_intermediate_size": 1_408,
        "moe_layer_freq": 1, "n_routed_experts": 8, "n_shared_experts": 2, "num_experts_per_tok": 6,
        "n_group": 1, "topk_group": 1, "norm_topk_prob": False, "routed_scaling_factor": 1.0,
        "scoring_func": "softmax", "topk_method": "greedy", "rope_theta": 10_000,
    },
    # Its windows, its sinks and its second pool, at Llama's head shape.
    "gpt-oss": _LLAMA | {
        "architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "head_dim": 128,
        "sliding_window": 128, "intermediate_size": 1_024, "swiglu_limit": 7.0,
        "num_local_experts": 2, "num_experts_per_tok": 2,
    },
    # The 31B's attention, in the fields that SGLang derives from the published config.
    "gemma-4": {
        "architectures": ["Gemma4ForCausalLM"], "model_type": "gemma4_text",
        "num_hidden_layers": 60, "hidden_size": 5_376, "intermediate_size": 21_504,
        "vocab_size": 32_768, "hidden_size_per_layer_input": 0, "sliding_window": 1_024,
        "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 512, "v_head_dim": 512,
        "swa_num_key_value_heads": 16, "swa_head_dim": 256, "swa_v_head_dim": 256,
    },
    # Three linear-attention layers to each full one.
    "qwen3-next": _LLAMA | {
        "architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next", "head_dim": 128,
        "hidden_size": 2_048, "full_attention_interval": 4, "linear_num_key_heads": 16,
        "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 512,
    },
}  # fmt: skip
# As many heads as Kimi has under data-parallel attention.
DENSE["wide-mla"] = DENSE["deepseek-v2-lite"] | {
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
}
# Three chunked layers, which stay stock, to each full one, which is ours. It has no experts.
DENSE["llama-4"] = _LLAMA | {
    "architectures": ["Llama4ForCausalLM"], "model_type": "llama4_text", "head_dim": 128,
    "attention_chunk_size": 1_024, "use_qk_norm": False, "attn_temperature_tuning": False,
    "interleave_moe_layer_step": 1_000, "intermediate_size_mlp": 4_096, "vocab_size": 32_768,
    "pad_token_id": 0,
}  # fmt: skip
# A TP4 rank of the 397B model, with few experts. It is built from Qwen3-Next's classes, whose
# layers attend in the same way, because vLLM has Qwen3.5 only as a multimodal model.
DENSE["qwen3.5"] = DENSE["qwen3-next"] | {
    "num_hidden_layers": 60, "hidden_size": 4_096, "vocab_size": 32_768,
    "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 256,
    "linear_num_key_heads": 4, "linear_num_value_heads": 16, "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256, "num_nextn_predict_layers": 1,
}  # fmt: skip
# A TP8 rank. Its MLPs are dense, and as wide as that rank's share of a token's nine experts.
DSA: dict[str, Config] = {
    "deepseek-v3.2": {
        "architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32",
        "num_hidden_layers": 61, "hidden_size": 7_168, "vocab_size": 32_768,
        "num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 1_536,
        "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2_048,
        "intermediate_size": 2_304, "first_k_dense_replace": 61, "moe_layer_freq": 1,
        # Only the MTP layer has experts.
        "num_nextn_predict_layers": 1, "moe_intermediate_size": 256, "n_routed_experts": 32,
        "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1,
        "norm_topk_prob": True, "routed_scaling_factor": 2.5, "scoring_func": "sigmoid",
        "topk_method": "noaux_tc", "max_position_embeddings": 163_840, "rope_theta": 10_000,
        "rope_scaling": {
            "type": "yarn", "factor": 40, "original_max_position_embeddings": 4_096,
            "beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0,
        },
        "quantization_config": {
            "quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic",
            "scale_fmt": "ue8m0", "weight_block_size": [128, 128],
        },
    },
}  # fmt: skip
# A TP8 rank in bf16. Under `--stock flashinfer` it skips its indexer, and so is dense MLA. Its
# prefill keeps V3.2's narrower heads, which decode absorbs into the same 512 + 64 columns.
DENSE["glm-5"] = {
    name: value
    for name, value in DSA["deepseek-v3.2"].items()
    if name not in ("quantization_config", "rope_scaling")
} | {
    "architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa",
    "num_hidden_layers": 78, "first_k_dense_replace": 78, "hidden_size": 6_144,
    "num_attention_heads": 8, "num_key_value_heads": 8, "q_lora_rank": 2_048, "index_n_heads": 32,
    "rope_theta": 1_000_000, "max_position_embeddings": 202_752,
}  # fmt: skip
NAMED = DENSE | DSA
# vLLM reads Gemma 4's shapes from the published fields.
IN_VLLM = {
    "gemma-4": {
        "head_dim": 256, "num_key_value_heads": 16, "attention_k_eq_v": True,
        "global_head_dim": 512, "num_global_key_value_heads": 4, "v_head_dim": None,
    },
}  # fmt: skip
MTP = ("glm-5", "qwen3.5")  # These dense models draft with a layer of their own.
# So do the sparse models. These need a draft model.
EAGLE = {"llama-3-8b": {"architectures": ["LlamaForCausalLMEagle"], "num_hidden_layers": 1}}


def named_config(name: str, layers: int | None) -> Config:
    return _SHARED | NAMED[name] | ({"num_hidden_layers": layers} if layers else {})


def v4_config(heads: int, layers: int | None, true_experts: bool = False) -> Config:
    """Return V4-Flash as one rank holds it, with small experts or its share of the true ones."""
    config: Config = json.loads(Path(__file__).with_name("v4_flash_small_experts.json").read_text())
    layers = layers or 43
    if true_experts:
        config |= {"n_routed_experts": 256, "moe_intermediate_size": 2_048 * heads // 64}
    config |= {"num_attention_heads": heads, "o_groups": heads // 8, "num_hidden_layers": layers}
    return config | {"compress_ratios": [0, 0, *((4, 128)[i % 2] for i in range(layers - 2))]}
