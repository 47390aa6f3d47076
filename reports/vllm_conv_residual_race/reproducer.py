"""With more threads than columns, two warps load one residual, and one stores it with no barrier.

A real GPU may hide the race, as it needs one warp to fall behind another.
"""

import sys

import torch
from vllm.models.beam import conv_residual_norm

torch.manual_seed(0)
hidden, residual = (torch.randn(8, 256, device="cuda") for _ in range(2))
expected = hidden + residual
# One tap of 1 makes the convolution an identity.
base, delta = torch.ones(1, 256, device="cuda"), torch.zeros(8, 1, 16, device="cuda")
output, _ = conv_residual_norm(hidden, delta, base, residual, base[0], 1e-6, 2, 16)
expected *= (expected.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
if not (error := (output - expected).abs().max().item()) < 1e-3:
    sys.exit(f"BUG: the normalised output is off by {error:.3f}")
