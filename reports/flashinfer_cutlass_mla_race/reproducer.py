"""On a B200, decodes one request of 128 keys with the `cutlass` backend for MLA.

A real GPU may hide the race, as it needs a copy to be slow.
"""

import sys

import flashinfer
import torch

torch.manual_seed(0)
query, cache = torch.randn(2, 1, 128, 576, dtype=torch.bfloat16, device="cuda")
workspace = torch.zeros(128 << 20, dtype=torch.uint8, device="cuda")
wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace, backend="cutlass")
output = wrapper.run(
    *query.split(512, -1),
    *cache.view(8, 16, 576).split(512, -1),
    kv_len=torch.tensor([128], dtype=torch.int32, device="cuda"),
    page_table=torch.arange(8, dtype=torch.int32, device="cuda")[None],
)

keys = cache[0].float()
expected = (query[0].float() @ keys.T * 192**-0.5).softmax(-1) @ keys[:, :512]
if not (error := (output[0] - expected).abs().max().item()) < 0.05:
    sys.exit(f"BUG: the output is off by {error:.3f}")
