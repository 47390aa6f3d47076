"""On an RTX 3060, which has 28 multiprocessors, this dies of SIGFPE."""

import sys

import flashinfer
import torch

torch.manual_seed(0)
query = torch.randn(32, 128, dtype=torch.float16, device="cuda")
keys, values = torch.randn(2, 257, 32, 128, dtype=torch.float16, device="cuda")
output = flashinfer.single_decode_with_kv_cache(query, keys, values)

weights = (torch.einsum("hd,nhd->hn", query.float(), keys.float()) * 128**-0.5).softmax(-1)
expected = torch.einsum("hn,nhd->hd", weights, values.float())
if not (error := (output - expected).abs().max().item()) < 0.01:
    sys.exit(f"BUG: the output is off by {error:.3f}")
