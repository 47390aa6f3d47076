"""Has the contracts of vLLM's FlashAttention 3 and 4. FlashAttention 2 runs from its PTX."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from pytest_vllm_guard.simulator.contracts.attending import (
    Keys,
    Scoring,
    attend,
    attend_evenly,
    query_spans,
    require_aligned,
)
from pytest_vllm_guard.simulator.contracts.contract import Contract, require
from pytest_vllm_guard.simulator.contracts.sparse_attention import attend_to_lists

_THIRD = "flash-attention:tests/test_vllm_flash_attn.py"
_FOURTH = "flash-attention:tests/cute/test_flash_attn.py::test_flash_attn_kvcache"


def _schedule(
    metadata: Tensor,
    batch_size: int,
    max_seqlen_q: int,
    num_heads: int,
    num_heads_k: int,
    cu_seqlens_q: Tensor | None,
) -> None:
    """It begins with each sequence's rows for one KV head. The rest only divides the work."""
    metadata.zero_()
    metadata[:batch_size] = max_seqlen_q
    if cu_seqlens_q is not None:
        given = len(cu_seqlens_q) - 1
        require(batch_size <= given, f"it would schedule {batch_size} sequences of {given}")
        metadata[:batch_size] = cu_seqlens_q[: batch_size + 1].diff()
    metadata *= num_heads // num_heads_k


def _require_scheduled(spans: Sequence[range], group: int, metadata: Tensor) -> None:
    """The launcher checks the settings, by the metadata's size. Rows to spare only cost time."""
    # An older launcher has one number a sequence, after a semaphore that it clears.
    cleared = 0 if len(metadata) == len(spans) + 1 else None
    for sequence, (span, rows) in enumerate(zip(spans, metadata.tolist(), strict=False)):
        require(
            not span or (sequence == cleared and not rows) or len(span) * group <= rows,
            f"sequence {sequence} has {len(span)} queries in groups of {group} heads, and its "
            f"scheduler metadata was made for {rows} rows, so the rest may stay unwritten",
        )


def _window_of_third(
    left: int, right: int, is_causal: bool, most_queries: int, most_keys: int
) -> tuple[int | None, int | None]:
    """The launcher drops a window that the longest sequence fits, and a graph keeps that."""
    has_left, has_right = 0 <= left < most_keys - 1, 0 <= right < most_queries - 1
    return left if has_left else None, 0 if is_causal else right if has_right else None


def _attend_as_third(
    results: Sequence[Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_v: Tensor | None,
    out: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seqused_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    page_table: Tensor | None,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    softmax_scale: float,
    is_causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    scheduler_metadata: Tensor | None,
    s_aux: Tensor | None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
) -> None:
    require_aligned(q=q, k=k, v=v, q_v=q_v, out=out)
    spans = query_spans(cu_seqlens_q, max_seqlen_q)
    if scheduler_metadata is not None:
        _require_scheduled(spans, q.shape[-2] // k.shape[-2], scheduler_metadata)
    left, right = _window_of_third(
        window_size_left, window_size_right, is_causal, max_seqlen_q, max_seqlen_k
    )
    is_scaled = q.dtype == torch.float8_e4m3fn
    descales = (q_descale, k_descale, v_descale) if is_scaled else (None, None, None)
    keys = Keys(k, v, seqused_k, cu_seqlens_k, page_table)
    share = None
    if cp_world_size > 1 or cp_tot_seqused_k is not None:
        if (
            cp_world_size == 1
            or cp_tot_seqused_k is None
            or left is not None
            or softcap
            or not is_causal
        ):
            raise NotImplementedError("this kind of context parallelism")
        share, right = (cp_world_size, cp_rank, cp_tot_seqused_k), None
    scoring = Scoring(softmax_scale, left, right, softcap, s_aux, descales, share)
    attend(q, spans, keys, scoring, results[0], results[1], q_v)


def _attend_as_fourth(
    results: Sequence[Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seqused_k: Tensor | None,
    max_seqlen_q: int | None,
    page_table: Tensor | None,
    softmax_scale: float | None,
    causal: bool,
    softcap: float | None,
    window_size_left: int | None,
    window_size_right: int | None,
    learnable_sink: Tensor | None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    compile_only: bool = False,
    qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    gather_kv_valid_length: Tensor | None = None,
) -> None:
    if compile_only:
        return
    if qv is not None or gather_kv_indices is not None:
        is_plain = not (causal or softcap or page_table is not None or learnable_sink is not None)
        if qv is None or gather_kv_indices is None or not (is_plain and softmax_scale):
            raise NotImplementedError("MLA that is not over a list of keys alone")
        queries, keys_in_full = torch.cat([qv, q], -1), torch.cat([v, k], -1)
        chosen = gather_kv_indices.view(len(q), 1, -1)
        lists = (chosen, softmax_scale, v.shape[-1], None, gather_kv_valid_length)
        attend_to_lists(results[:1], queries, keys_in_full, *lists)
        if results[1] is not None:
            raise NotImplementedError("a log-sum-exp over a list of keys")
        return
    if min(window_size_left or 0, window_size_right or 0) < 0:
        raise NotImplementedError("a window whose side is negative")
    keys = Keys(k, v, seqused_k, cu_seqlens_k, page_table)
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    right, descales = 0 if causal else window_size_right, (q_descale, k_descale, v_descale)
    scoring = Scoring(scale, window_size_left, right, softcap, learnable_sink, descales)
    if cu_seqlens_q is None:
        attend_evenly(q, keys, scoring, results[0], results[1])
    else:
        attend(q, query_spans(cu_seqlens_q, max_seqlen_q), keys, scoring, results[0], results[1])


CONTRACTS = (
    Contract(
        "FlashAttention 3",
        "attention",
        "contracts_attention.third",
        _attend_as_third,
        "tests/kernels/attention/test_flash_attn.py::test_varlen_with_paged_kv"
        f" fa_version=3 head_size=80 num_blocks=128; {_THIRD}::test_varlen_with_paged_kv"
        " fa_version=3 num_blocks=128 aot_schedule=False",
        operation="_vllm_fa3_C::fwd",
        # The last one says nothing without rotary tables, which the contract refuses.
        tuning=("num_splits", "pack_gqa", "sm_margin", "is_rotary_interleaved"),
    ),
    Contract(
        "FlashAttention 3's scheduler",
        "attention",
        "contracts_attention.schedule",
        _schedule,
        "tests/v1/attention/test_attention_backends.py::test_causal_backend_correctness"
        " batch_spec_name=mixed_small tensor_parallel_size=4 kv_cache_dtype=auto model=llama",
        operation="_vllm_fa3_C::get_scheduler_metadata",
        plans=True,
        tuning=(
            *("max_seqlen_k", "max_seqlen_k_new", "seqused_k", "page_size"),
            *("headdim", "headdim_v", "qkv_dtype", "is_causal", "has_softcap"),
            *("window_size_left", "window_size_right", "num_splits", "pack_gqa", "sm_margin"),
        ),
    ),
    Contract(
        "FlashAttention 4",
        "attention",
        "contracts_attention.fourth",
        _attend_as_fourth,
        f"{_FOURTH} d=64 seqlen_q=3 seqlen_k=339; {_FOURTH}_fp8_dequant_sm90",
        tuning=(
            *("max_seqlen_k", "min_seqlen_k", "num_splits", "pack_gqa", "config", "tile_mn"),
            # The results and their types say what these ask for.
            *("out", "lse", "return_lse", "out_dtype", "fp8_kv_dequant"),
        ),
    ),
)
