"""On a B200, plans 40 tiles for the `cutlass` prefill, and checks that each has one block.

A real GPU may hide the race, as it needs one warp to fall behind another.
"""

import sys

import flashinfer
import torch

REQUESTS, HEADS = 10, 4
starts = torch.arange(REQUESTS + 1, dtype=torch.int32, device="cuda")
workspace = torch.empty(128 << 20, dtype=torch.uint8, device="cuda")
wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace, "NHD", backend="cutlass")
wrapper.plan(starts, 5 * starts, HEADS, 2, 128, causal=True, q_data_type=torch.bfloat16)

work_starts, _, heads, requests = wrapper._plan_info
count = work_starts[-1].item()
tiles = sorted(zip(heads[:count].tolist(), requests[:count].tolist(), strict=True))
if tiles != [(head, request) for head in range(HEADS) for request in range(REQUESTS)]:
    sys.exit(f"BUG: the plan does not list each of {HEADS * REQUESTS} tiles once: {tiles}")
