"""With more threads than values, two warps load one residual, and one stores it with no barrier.

Usage: vllm-guard simulate --gpu h100 -- python THIS
"""

import sys

import torch
from vllm.models.beam import conv_residual_norm


def result_with(warps):
    torch.manual_seed(0)
    hidden, residual, base = (torch.randn(2, 256, device="cuda") for _ in range(3))
    weight, delta = torch.ones(256, device="cuda"), torch.zeros(2, 2, 16, device="cuda")
    return conv_residual_norm(hidden, delta, base, residual, weight, 1e-6, 2, 16, num_warps=warps)[
        0
    ]


reference = result_with(1)
errors = {warps: (result_with(warps) - reference).abs().max().item() for warps in (2, 16)}
print(f"The largest difference from one warp's result, by the count of warps: {errors}")
sys.exit(max(errors.values()) > 1e-3)
