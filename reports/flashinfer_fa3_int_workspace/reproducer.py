"""On Hopper, FA3 can plan a prefill of 600,000 tokens with 128 heads, but not one of 300,000."""

import sys

import flashinfer
import torch

workspace = torch.empty(128 << 20, dtype=torch.uint8, device="cuda")
wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend="fa3")
for tokens in (600_000, 300_000):
    pages = tokens // 16
    try:
        wrapper.plan(
            torch.tensor([0, tokens], dtype=torch.int32),
            torch.tensor([0, pages], dtype=torch.int32),
            torch.arange(pages, dtype=torch.int32, device="cuda"),
            torch.tensor([16], dtype=torch.int32),
            num_qo_heads=128,
            num_kv_heads=8,
            head_dim_qk=128,
            page_size=16,
            causal=True,
            q_data_type=torch.bfloat16,
        )
    except RuntimeError as error:
        if "Buffer overflow" not in str(error):
            raise
        sys.exit(f"BUG: the plan for {tokens} tokens raises {error}")
    print(f"Planned {tokens} tokens.")
