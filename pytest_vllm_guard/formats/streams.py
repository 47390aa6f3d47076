"""Knows the checkpoints of models with several residual streams, as DeepSeek V4 publishes them."""

from __future__ import annotations

import re

import torch

# transformers reads the published names, and does not write all of them back.
_PUBLISHED = {
    r"^model\.": "",
    r"^embed_tokens\.": "embed.",
    r"^lm_head\.": "head.",
    r"hc_head\.hc_": "hc_head_",
    r"\.attn\.norm\.": ".attn.kv_norm.",
    r"\.weight_scale_inv$": ".scale",
}
IN_TRANSFORMERS = {
    "attn.wq_a": "self_attn.q_a_proj",
    "attn.wq_b": "self_attn.q_b_proj",
    "attn.wkv": "self_attn.kv_proj",
    "attn.wo_a": "self_attn.o_a_proj",
    "attn.wo_b": "self_attn.o_b_proj",
    "ffn.shared_experts.w1": "mlp.shared_experts.gate_proj",
    "ffn.shared_experts.w2": "mlp.shared_experts.down_proj",
    "ffn.shared_experts.w3": "mlp.shared_experts.up_proj",
}


def has_streams(tensors: dict[str, torch.Tensor]) -> bool:
    return any(name.endswith("hc_attn_fn") for name in tensors)


def as_published(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Beside experts in fp4, each scale is only an exponent."""
    if not has_streams(tensors):
        return tensors
    has_fp4 = any(each.dtype == torch.int8 for each in tensors.values())
    published = {}
    for name, tensor in tensors.items():
        new = name
        for pattern, replacement in _PUBLISHED.items():
            new = re.sub(pattern, replacement, new)
        is_an_exponent = has_fp4 and new.endswith(".scale")
        published[new] = tensor.to(torch.float8_e8m0fnu) if is_an_exponent else tensor
    return published
