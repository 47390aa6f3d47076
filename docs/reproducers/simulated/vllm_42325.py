"""RMSNorm's kernel multiplies by the weight before it rounds. vLLM's own definition rounds first.

Usage: vllm-guard simulate --source SOURCE -- python THIS

On vLLM 0.20.0, 28% of the values differ, and none do with the `csrc/` of 0.19.1.
"""

import sys

import torch
from vllm import _custom_ops

torch.manual_seed(0)
rows = torch.randn(8, 1024, device="cuda", dtype=torch.bfloat16)
weight, found = torch.randn_like(rows[0]), torch.empty_like(rows)
_custom_ops.rms_norm(found, rows, weight, 1e-6)
normalised = rows.float() * (rows.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
share = (found != normalised.to(weight.dtype) * weight).float().mean().item()
print(f"{share:.1%} of the values differ from the definition's")
sys.exit(share > 0.01)
