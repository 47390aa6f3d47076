"""Has the contracts of a sparse indexer's prefill, and of DeepSeek V3.2's queries."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from pytest_vllm_guard.simulator.contracts.contract import Contract, require
from pytest_vllm_guard.simulator.contracts.sparse_attention import exponents_of, rotated, scaled
from pytest_vllm_guard.simulator.torch.shadows import to_fp8, widened


def _scores(
    logits: Tensor,
    q: Sequence[Tensor | None],
    kv: Sequence[Tensor],
    weights: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    max_seqlen_k: int,
) -> None:
    """Each row's scores begin at its first column."""
    if q[0] is None or q[0].dtype != torch.float8_e4m3fn or not max_seqlen_k:
        raise NotImplementedError("its queries are in fp4, or its rows are not compressed")
    queries, keys = scaled(q[0], q[1]), scaled(*kv)
    spans = zip(cu_seqlen_ks.tolist(), cu_seqlen_ke.tolist(), strict=True)
    for row, (start, end) in enumerate(spans):
        require(0 <= start <= end <= len(keys), f"it would read keys {start} to {end}")
        require(end - start <= logits.shape[1], f"it would write {end - start} scores to a row")
        products = (queries[row] @ keys[start:end].T).relu()
        logits[row, : end - start] = weights[row].float() @ products


def _select(
    _: None, input: Tensor, topk: int, end: Tensor, output_index: Tensor, idx_oob_fill_value: int
) -> None:
    for row, length in enumerate(end[: len(input)].clamp(min=0).tolist()):
        require(length <= input.shape[1], f"it would read {length} of {input.shape[1]} scores")
        chosen = input[row, :length].float().topk(min(topk, length)).indices
        output_index[row, :topk] = idx_oob_fill_value
        output_index[row, : len(chosen)] = chosen


def _queries(
    _: None,
    positions: Tensor,
    q_pe: Tensor,
    rope_cache: Tensor,
    ql_nope: Tensor,
    q_scale: Tensor,
    mqa_output: Tensor,
    idx_q: Tensor,
    idx_rope_cache: Tensor,
    idx_weights: Tensor,
    idx_weights_softmax_scale: float,
    idx_weights_head_scale: float,
    idx_q_fp8: Tensor,
    idx_weights_out: Tensor,
    has_indexer: bool,
    index_rope_interleave: bool,
    quantize_mqa: bool,
) -> None:
    """An indexer's query turns its first channels, which may pair their two halves."""
    turned = rotated(widened(q_pe), rope_cache[positions, None])
    if quantize_mqa:
        turned = to_fp8(torch.cat([ql_nope, turned], -1).float() / q_scale)
    mqa_output.copy_(turned)
    if not has_indexer:
        return
    rows, order = widened(idx_q).clone(), torch.arange(idx_rope_cache.shape[-1], device="cpu")
    order = order if index_rope_interleave else order.view(2, -1).T.flatten()
    rows[..., order] = rotated(rows[..., order], idx_rope_cache[positions, None]).float()
    scales = exponents_of(rows).exp2()
    idx_q_fp8.copy_(to_fp8(rows / scales))
    factor = idx_weights_softmax_scale * idx_weights_head_scale
    idx_weights_out.copy_(idx_weights * scales[..., 0] * factor)


CONTRACTS = (
    Contract(
        "DeepGEMM's indexer of a prefill",
        "attention",
        "contracts_sparse.prefill_scores",
        _scores,
        "",
        tuning=("logits_dtype",),
    ),
    Contract(
        "DeepSelect's top-k",
        "attention",
        "contracts_sparse.select",
        _select,
        "",
        operation="deep_select::topk",
        tuning=(
            *("sorted_value", "sorted_index", "return_value"),
            *("value_oob_fill_value", "abort_when_nan_found"),
        ),
    ),
    Contract("vLLM's queries of V3.2", "attention", "contracts_sparse.queries", _queries, ""),
)
