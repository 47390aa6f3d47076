"""Lays a case's keys and values out in the forms that FlashInfer's API takes."""

from __future__ import annotations

from typing import TypeAlias

import torch

from pytest_vllm_guard.core.paged_cache import write_rows
from pytest_vllm_guard.kernels.attention.inputs import Inputs, PageTable

# trtllm-gen and XQA load whole pages and weigh the unused rows by zero, which NaN would defeat.
FINITE_POISON = 256.0

PagedCache: TypeAlias = torch.Tensor | tuple[torch.Tensor, ...]


def paged_cache(inputs: Inputs, table: PageTable, poison: float = float("nan")) -> PagedCache:
    """Returns one tensor whose pages have two halves, or two views of a packed one."""
    case, gpu = inputs.case, inputs.gpu
    page = (case.page_size, case.kv_heads)[:: 1 if case.layout == "NHD" else -1]
    shape = (*page, 2 * case.head_size) if inputs.packs_cache else (2, *page, case.head_size)
    cache = torch.empty((table.pool_size, *shape), dtype=inputs.kv_dtype, device=gpu.device)
    sides = cache.split(case.head_size, dim=-1) if inputs.packs_cache else cache.unbind(1)
    if gpu.runs_kernels:
        inputs.poison_cache(cache, table, poison)
        slots = table.slots([0] * len(case.kv_lens), case.kv_lens)
        for side, rows in zip(sides, (inputs.keys, inputs.values), strict=True):
            by_token = gpu.direct(side if case.layout == "NHD" else side.transpose(1, 2))
            write_rows(by_token, slots.to(by_token.device), gpu.direct(rows))
    return sides if inputs.packs_cache else cache


def unpaged_cache(inputs: Inputs) -> list[torch.Tensor]:
    tensors = [inputs.keys, inputs.values]
    if inputs.case.layout == "NHD":
        return tensors
    by_head = [tensor.transpose(0, 1) for tensor in tensors]
    if inputs.gpu.runs_kernels:
        return [tensor.contiguous() for tensor in by_head]
    return [tensor.new_empty(tensor.shape) for tensor in by_head]
