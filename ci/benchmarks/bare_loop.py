"""Makes the calls of the FA2 prefill sweep with no pytest, isolation or audit, for kernels.py.

Reads cases as JSON on standard input, and prints how long the loop over them took.
"""

from __future__ import annotations

import json
import sys
import time

import flashinfer
import torch


def int32(*values: int) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32)


def main() -> None:
    cases = json.load(sys.stdin)
    started = 0.0
    for index, case in enumerate([cases[0], *cases]):
        if index == 1:  # the first call loads the module
            started = time.perf_counter()
        (queries,), (keys,) = case["query_lens"], case["kv_lens"]
        heads, kv_heads, size = case["query_heads"], case["kv_heads"], case["head_size"]
        page = case["page_size"]
        pages = -(-keys // page)
        indices = torch.arange(pages, dtype=torch.int32).cuda()
        metadata = int32(0, queries), int32(0, pages), indices, int32((keys - 1) % page + 1)
        workspace = torch.zeros(case["workspace_mib"] << 20, dtype=torch.uint8, device="cuda")
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend="fa2")
        wrapper.plan(
            *metadata, heads, kv_heads, size, page, causal=True, q_data_type=torch.bfloat16
        )
        query = torch.empty(queries, heads, size, dtype=torch.bfloat16, device="cuda")
        cache = query.new_empty(pages, 2, kv_heads, page, size)
        wrapper.run(query, cache, out=torch.empty_like(query))
    print(time.perf_counter() - started)


if __name__ == "__main__":
    main()
