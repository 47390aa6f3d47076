"""Decodes one request of 512 keys behind empty ones, with a wrapper for CUDA graphs."""

import sys

import flashinfer
import torch

HEADS, SIZE, PAGE, PAGES = 32, 128, 16, 32
workspace = torch.zeros(128 << 20, dtype=torch.uint8, device="cuda")


def planned(empty_requests):
    metadata = ([0] * (empty_requests + 1) + [PAGES], range(PAGES), [0] * empty_requests + [PAGE])
    metadata = [torch.tensor(list(each), dtype=torch.int32, device="cuda") for each in metadata]
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        workspace,
        "NHD",
        use_cuda_graph=True,
        use_tensor_cores=False,
        paged_kv_indptr_buffer=metadata[0].clone(),
        paged_kv_indices_buffer=metadata[1].clone(),
        paged_kv_last_page_len_buffer=metadata[2].clone(),
        backend="fa2",
    )
    wrapper.plan(*metadata, HEADS, HEADS, SIZE, PAGE, q_data_type=torch.bfloat16)
    return wrapper


blocks = planned(0)._plan_info[0]  # padded_batch_size, which depends on the GPU
torch.manual_seed(0)
query = torch.randn(blocks - 1, HEADS, SIZE, dtype=torch.bfloat16, device="cuda")
cache = torch.randn(2, PAGES, PAGE, HEADS, SIZE, dtype=torch.bfloat16, device="cuda")
output = planned(blocks - 2).run(query, tuple(cache))[-1]

keys, values = cache.float().flatten(1, 2)
weights = (torch.einsum("hd,nhd->hn", query[-1].float(), keys) * SIZE**-0.5).softmax(-1)
expected = torch.einsum("hn,nhd->hd", weights, values)
if not (error := (output - expected).abs().max().item()) < 0.02:
    sys.exit(f"BUG: behind {blocks - 2} empty requests, the output is off by {error:.3f}")
