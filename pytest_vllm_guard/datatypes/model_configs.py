"""Describes a small model of each kind. Heads have real sizes, since those choose the kernels."""

from __future__ import annotations

from typing import Any

Config = dict[str, Any]


def model(architecture: str, model_type: str, **changes: Any) -> Config:
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "torch_dtype": "bfloat16",
        "vocab_size": 4096,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "max_position_embeddings": 4096,
        "hidden_size": 1024,
        "intermediate_size": 2048,
        "hidden_act": "silu",
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        **changes,
    }


_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 512, "norm_topk_prob": True}
LLAMA = model("LlamaForCausalLM", "llama")
MOE = model("Qwen3MoeForCausalLM", "qwen3_moe", head_dim=128, num_experts=16, **_EXPERTS)
MLA = model(
    "DeepseekV3ForCausalLM",
    "deepseek_v3",
    num_attention_heads=16,
    num_key_value_heads=16,
    q_lora_rank=1536,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    first_k_dense_replace=1,
    moe_layer_freq=1,
    n_routed_experts=16,
    n_shared_experts=1,
    n_group=1,
    topk_group=1,
    topk_method="noaux_tc",
    scoring_func="sigmoid",
    routed_scaling_factor=2.5,
    num_nextn_predict_layers=1,
    **_EXPERTS,
)
_INDEXER = {"index_head_dim": 128, "index_n_heads": 64, "index_topk": 2048}
SPARSE_MLA = (
    MLA | _INDEXER | {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"}
)
COMPRESSED_MLA = model(
    "DeepseekV4ForCausalLM",
    "deepseek_v4",
    num_attention_heads=16,
    num_key_value_heads=1,
    head_dim=512,
    qk_rope_head_dim=64,
    q_lora_rank=1536,
    o_groups=1,
    o_lora_rank=128,
    sliding_window=128,
    compress_ratios=[128, 4],
    compress_rope_theta=160000,
    n_routed_experts=16,
    n_shared_experts=1,
    topk_method="noaux_tc",
    scoring_func="sqrtsoftplus",
    routed_scaling_factor=2.5,
    swiglu_limit=10.0,
    num_hash_layers=0,
    hc_mult=4,
    hc_eps=1e-6,
    hc_sinkhorn_iters=20,
    **_INDEXER,
    **_EXPERTS,
)
HYBRID_GDN = model(
    "Qwen3NextForCausalLM",
    "qwen3_next",
    num_hidden_layers=4,
    full_attention_interval=4,
    head_dim=256,
    partial_rotary_factor=0.25,
    linear_conv_kernel_dim=4,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    linear_num_key_heads=4,
    linear_num_value_heads=8,
    num_experts=16,
    shared_expert_intermediate_size=512,
    **_EXPERTS,
)
EAGLE3 = model("LlamaForCausalLMEagle3", "llama", num_hidden_layers=1, draft_vocab_size=1024)
