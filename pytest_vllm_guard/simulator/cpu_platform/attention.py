"""Replaces the Triton backend's two kernels with torch, as the interpreter runs them too slowly.

They read and write the real cache, through the real block tables and slots.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch

from pytest_vllm_guard.core.paged_cache import write_rows


def attend(
    *,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    seqused_k: torch.Tensor,
    block_table: torch.Tensor,
    softmax_scale: float,
    **_: Any,
) -> None:
    block_size = k.shape[1]
    spans = itertools.pairwise(cu_seqlens_q.tolist())
    for (start, end), length, blocks in zip(spans, seqused_k.tolist(), block_table, strict=False):
        if start == end or length <= 0:
            out[start:end] = 0
            continue
        used = blocks[: -(-length // block_size)].long()
        keys, values = (cache[used].flatten(0, 1)[:length].transpose(0, 1) for cache in (k, v))
        positions = torch.arange(length - (end - start), length)
        visible = torch.arange(keys.shape[1]) <= positions[:, None]
        out[start:end] = torch.nn.functional.scaled_dot_product_attention(
            q[start:end].transpose(0, 1),
            keys,
            values,
            visible,
            scale=softmax_scale,
            enable_gqa=True,
        ).transpose(0, 1)


def write_cache(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slots: torch.Tensor,
    *_: Any,
    **__: Any,
) -> None:
    write_rows(key_cache, slots, key)
    write_rows(value_cache, slots, value)
