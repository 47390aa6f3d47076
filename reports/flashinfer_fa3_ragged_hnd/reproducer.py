"""On Hopper, this ragged prefill of 5 tokens with 4 query heads dies of SIGFPE."""

import sys

import flashinfer
import torch

torch.manual_seed(0)
query = torch.randn(5, 4, 128, dtype=torch.bfloat16, device="cuda")
keys, values = torch.randn(2, 2, 5, 128, dtype=torch.bfloat16, device="cuda")  # heads come first
starts = torch.tensor([0, 5], dtype=torch.int32)
workspace = torch.empty(128 << 20, dtype=torch.uint8, device="cuda")
wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace, "HND", backend="fa3")
wrapper.plan(starts, starts, 4, 2, 128, causal=True, q_data_type=torch.bfloat16)
output = wrapper.run(query, keys, values)

expected = torch.nn.functional.scaled_dot_product_attention(
    query.transpose(0, 1).float().cpu(),
    *(each.repeat_interleave(2, 0).float().cpu() for each in (keys, values)),
    is_causal=True,
)
if not (error := (output.cpu().transpose(0, 1) - expected).abs().max().item()) < 0.05:
    sys.exit(f"BUG: the output is off by {error:.3f}")
