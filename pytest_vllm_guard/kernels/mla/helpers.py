"""Substitutes for the helpers around MLA's kernels, which vLLM's wheel has as machine code only."""

from __future__ import annotations

import torch

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.paged_cache import write_rows
from pytest_vllm_guard.simulator.libraries.cache_write import as_cached, quantise_query
from pytest_vllm_guard.simulator.libraries.vllm_helpers import Substitutes
from pytest_vllm_guard.simulator.torch.shadows import shadow


def _write_cache(
    kv_c: torch.Tensor,
    k_pe: torch.Tensor,
    kv_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    kv_cache_dtype: str,
    scale: torch.Tensor,
) -> None:
    rows = as_cached(torch.cat([shadow(kv_c), shadow(k_pe)], -1), kv_cache_dtype, scale)
    write_rows(shadow(kv_cache)[:, :, None], shadow(slot_mapping), rows[:, None])


def _gather_context(
    src_cache: torch.Tensor,
    dst: torch.Tensor,
    block_table: torch.Tensor,
    cu_seq_lens: torch.Tensor,
    token_to_seq: torch.Tensor,
    num_tokens: int,
    kv_cache_dtype: str,
    scale: torch.Tensor,
    seq_starts: torch.Tensor,
) -> None:
    requests, page_size = shadow(token_to_seq)[:num_tokens].long(), src_cache.shape[1]
    places = torch.arange(num_tokens) + (shadow(seq_starts) - shadow(cu_seq_lens)[:-1])[requests]
    pages = shadow(block_table)[requests, places // page_size]
    rows = shadow(src_cache).view(torch.uint8)[pages, places % page_size]
    if kv_cache_dtype == "fp8":
        shadow(dst)[:num_tokens] = rows.view(torch.float8_e4m3fn).float() * shadow(scale)
    else:
        shadow(dst)[:num_tokens] = rows.view(dst.dtype)


def _merge_with_triton(
    output: torch.Tensor,
    prefix_output: torch.Tensor,
    prefix_lse: torch.Tensor,
    suffix_output: torch.Tensor,
    suffix_lse: torch.Tensor,
    output_lse: torch.Tensor | None = None,
    **options: object,
) -> None:
    """vLLM has a kernel of its own for this, which it uses where the CUDA one does not fit."""
    merge = seams.get("kernels.mla_merge")
    merge(output, prefix_output, prefix_lse, suffix_output, suffix_lse, output_lse, **options)


SUBSTITUTES: Substitutes = {
    "_C_cache_ops::concat_and_cache_mla": _write_cache,
    "_C_cache_ops::gather_and_maybe_dequant_cache": _gather_context,
    "_C::static_scaled_fp8_quant": quantise_query,
    "_C::merge_attn_states": _merge_with_triton,
}
