"""Has the contracts of trtllm-gen's attention, which also serves MLA.

Its launcher passes most tensors by their address alone, so their strides say nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytest_vllm_guard.simulator.contracts.attending import (
    Keys,
    Scoring,
    attend,
    query_spans,
    require_aligned,
)
from pytest_vllm_guard.simulator.contracts.contract import require
from pytest_vllm_guard.simulator.contracts.exports import Exported
from pytest_vllm_guard.simulator.contracts.multiplying import packed
from pytest_vllm_guard.simulator.torch.shadows import to_fp8, widened

_INDICES = ("block_tables", "seq_lens", "cum_seq_lens_q", "cum_seq_lens_kv")
_LATENT_SIZES = ((576, 512), (320, 256))
_ROWS_OF_STATISTICS = 256
_BYTES_OF_STATISTICS = 8


def _launch(real: Callable[[], None], /, out: Tensor, query: Tensor, **given: Any) -> None:
    """Makes the launcher's demands, since it cannot be built without a download."""
    keys = given["key_cache"] if (is_paged := "key_cache" in given) else given["key"]
    values = given["value_cache" if is_paged else "value"]
    heads, kv_heads = query.shape[-2], keys.shape[-3 if is_paged else 1]
    require(heads % kv_heads == 0, f"{heads} heads cannot share {kv_heads} KV heads")
    tensors = {"query": query, "keys": keys, "values": values}
    require_aligned(**tensors, out=out)
    for name, each in tensors.items():
        require(each.stride(-1) == 1, f"a head of {name} is not contiguous")
    for name in _INDICES:
        is_sound = given.get(name) is None or given[name].dtype in (torch.int32, torch.uint32)
        require(is_sound, f"it would read {name} as int32")
    for name in ("attention_sinks", "lse"):
        is_sound = given.get(name) is None or given[name].dtype == torch.float32
        require(is_sound, f"its launcher refuses {name} that are not fp32")
    if torch.uint8 not in (keys.dtype, out.dtype):  # those have two numbers in each byte
        sizes = values.shape[-1], out.shape[-1]
        require(query.shape[-1] == keys.shape[-1], "its queries and keys have different sizes")
        require(sizes[0] == sizes[1] or sizes in _LATENT_SIZES, f"it has no values of {sizes}")
    if is_paged:
        page = keys.shape[-2]
        require(page & page - 1 == 0, f"its pages have {page} tokens, which is no power of two")
    if given.get("lse") is not None:
        rows = -(-given["max_q_len"] // _ROWS_OF_STATISTICS) * _ROWS_OF_STATISTICS
        needed = _BYTES_OF_STATISTICS * heads * given["batch_size"] * rows
        require(
            needed <= given["workspace_size"],
            f"its softmax statistics need {needed} bytes of a workspace of "
            f"{given['workspace_size']}",
        )
    real()


def _scoring(
    bmm1_scale: float | Tensor, window_left: int, max_kv_len: int, is_causal: bool, sinks: Any
) -> Scoring:
    """A scale on the GPU is for powers of two. A window that `max_kv_len` fits is dropped."""
    scale = float(bmm1_scale) * math.log(2) if isinstance(bmm1_scale, Tensor) else bmm1_scale
    left = window_left if 0 <= window_left < max_kv_len - 1 else None
    if left is not None and not is_causal:
        raise NotImplementedError("a window on both sides")
    return Scoring(scale, left, 0 if is_causal else None, sinks=sinks)


def _lengths(seq_lens: Tensor, count: int, longest: int) -> Tensor:
    lengths = packed(seq_lens, "seq_lens", count).view(torch.int32)
    most = max(lengths.tolist(), default=0)
    require(most <= longest, f"a sequence has {most} keys, and the launch was made for {longest}")
    return lengths


def _pages(key_cache: Tensor, value_cache: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
    """The values are read with the keys' strides. MLA's are the start of its keys."""
    if torch.uint8 in (key_cache.dtype, out.dtype):
        raise NotImplementedError("a cache or an output in NVFP4")
    shape = (len(key_cache), *key_cache.shape[-3:-1], out.shape[-1])
    strides = (key_cache.stride(0), *key_cache.stride()[-3:])
    keys = key_cache.as_strided((*shape[:-1], key_cache.shape[-1]), strides)
    return keys.transpose(1, 2), value_cache.as_strided(shape, strides).transpose(1, 2)


def _write(
    out: Tensor,
    lse: Tensor | None,
    query: Tensor,
    spans: list[range],
    keys: Keys,
    scoring: Scoring,
    bmm2_scale: float | Tensor,
    lse_scale: float = 1.0,
) -> None:
    """Its log-sum-exp is in base 2, and rows beyond the last sequence stay as they are."""
    tokens, heads = query.shape[:2]
    if scoring.sinks is not None:
        packed(scoring.sinks, "attention_sinks", heads)
    mixed = widened(torch.zeros(tokens, heads, out.shape[-1], device="cpu"))
    sums = mixed.new_zeros(heads, tokens)
    attend(query, spans, keys, scoring, mixed, sums)
    rows = slice(spans[0].start, spans[-1].stop) if spans else slice(0)
    mixed = mixed[rows] * bmm2_scale
    is_fp8 = out.dtype == torch.float8_e4m3fn
    packed(out, "out", tokens, *mixed.shape[1:])[rows] = to_fp8(mixed) if is_fp8 else mixed
    if lse is not None:
        lse[rows] = sums.T[rows] * (lse_scale / math.log(2))


def _tables(block_tables: Tensor, count: int, is_shared: bool | None) -> tuple[Tensor, ...]:
    """Unless keys and values share their pages' numbers, each sequence has two rows."""
    shape = (count, 2 if is_shared is False else 1, block_tables.shape[-1])
    return tuple(packed(block_tables, "block_tables", *shape).view(torch.int32).unbind(1))


def _prefill(
    _: None,
    out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_q_len: int,
    max_kv_len: int,
    bmm1_scale: float | Tensor,
    bmm2_scale: float | Tensor,
    batch_size: int,
    window_left: int,
    cum_seq_lens_q: Tensor,
    attention_sinks: Tensor | None,
    uses_shared_paged_kv_idx: bool | None = None,
    is_causal: bool = True,
    lse: Tensor | None = None,
    lse_scale: float = 1.0,
) -> None:
    spans = query_spans(packed(cum_seq_lens_q, "cum_seq_lens_q", batch_size + 1), max_q_len)
    tables = _tables(block_tables, batch_size, uses_shared_paged_kv_idx)
    lengths = _lengths(seq_lens, batch_size, max_kv_len)
    keys = Keys(*_pages(key_cache, value_cache, out), lengths, None, *tables)
    scoring = _scoring(bmm1_scale, window_left, max_kv_len, is_causal, attention_sinks)
    _write(out, lse, query, spans, keys, scoring, bmm2_scale, lse_scale)


def _decode(
    _: None,
    out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    workspace_buffer: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_kv_len: int,
    bmm1_scale: float | Tensor,
    bmm2_scale: float | Tensor,
    window_left: int,
    attention_sinks: Tensor | None,
    batch_size: int = 0,
    max_q_len: int = 0,
    cum_seq_lens_q: Tensor | None = None,
    multi_ctas_kv_counter_buffer: Tensor | None = None,
    uses_shared_paged_kv_idx: bool | None = None,
    lse: Tensor | None = None,
    lse_scale: float = 1.0,
    sparse_mla_top_k: int = 0,
) -> None:
    """Older launchers keep their counters at the start of the workspace."""
    if query.dim() == 4:  # the oldest ones take these two from its shape
        (batch_size, max_q_len), query = query.shape[:2], query.flatten(0, 1)
    own = multi_ctas_kv_counter_buffer
    counters = (workspace_buffer if own is None else own).flatten().view(torch.uint8)
    counters = packed(counters, "its counters", batch_size * query.shape[1] * 4)
    require(not counters.any(), "the counters by which its blocks meet do not start at zero")
    if cum_seq_lens_q is None:
        cum_seq_lens_q = torch.arange(batch_size + 1, device="cpu") * max_q_len
    spans = query_spans(packed(cum_seq_lens_q, "cum_seq_lens_q", batch_size + 1), max_q_len)
    tables = _tables(block_tables, batch_size, uses_shared_paged_kv_idx)
    lengths, pages = _lengths(seq_lens, batch_size, max_kv_len), _pages(key_cache, value_cache, out)
    if sparse_mla_top_k:  # the table lists single keys
        if max_q_len > 1:
            raise NotImplementedError("several sparse queries of one sequence")
        pages = pages[0].flatten(0, 1)[:, None], pages[1].flatten(0, 1)[:, None]
        lengths = lengths.clamp(max=sparse_mla_top_k)
    keys = Keys(*pages, lengths, None, *tables)
    scoring = _scoring(bmm1_scale, window_left, max_kv_len, True, attention_sinks)
    _write(out, lse, query, spans, keys, scoring, bmm2_scale, lse_scale)


def _ragged(
    _: None,
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seq_lens: Tensor,
    max_q_len: int,
    max_kv_len: int,
    bmm1_scale: float | Tensor,
    bmm2_scale: float | Tensor,
    batch_size: int,
    window_left: int,
    cum_seq_lens_q: Tensor,
    cum_seq_lens_kv: Tensor,
    is_causal: bool,
    attention_sinks: Tensor | None,
    lse: Tensor | None,
) -> None:
    spans = query_spans(packed(cum_seq_lens_q, "cum_seq_lens_q", batch_size + 1), max_q_len)
    starts = packed(cum_seq_lens_kv, "cum_seq_lens_kv", batch_size + 1)
    keys = Keys(key, value, _lengths(seq_lens, batch_size, max_kv_len), starts)
    scoring = _scoring(bmm1_scale, window_left, max_kv_len, is_causal, attention_sinks)
    _write(out, lse, packed(query, "query", *query.shape), spans, keys, scoring, bmm2_scale)


def _contract(name: str, function: str, work: Callable[..., None], proof: str) -> Exported:
    return Exported(
        f"trtllm-gen's {name}",
        "attention",
        "contracts_attention.trtllm",
        work,
        proof,
        operation=function,
        source="trtllm_fmha_kernel_launcher.cu",
        launcher=_launch,
        tuning=(
            *("workspace_buffer", "workspace_size", "multi_ctas_kv_counter_buffer", "sm_count"),
            *("enable_pdl", "bf16q_fp8kv_transform_mode", "lse_stride_tokens", "lse_stride_heads"),
            # Pages make the first needless, and the rest go with what the contract refuses.
            *("cum_seq_lens_kv", "window_right", "o_sf_scale", "o_sf_vec_size"),
        ),
    )


_TESTS = "flashinfer:tests/attention/test_trtllm_gen_attention"
# With sinks, the reference of these tests is plain torch.
_PINS = "batch_size=4 enable_sink=True skips_softmax=False gpu=b200"
# With one table, they would go on to a wrapper of FlashInfer's that has no contract.
_PAGED = f"{_PINS} uses_shared_paged_kv_idx=False"
CONTRACTS = (
    _contract(
        "prefill",
        "trtllm_paged_attention_context",
        _prefill,
        f"{_TESTS}_prefill.py::test_trtllm_batch_prefill {_PAGED} o_dtype=bf16 head_dim=128"
        " max_q_len=40 max_kv_len=150",
    ),
    _contract(
        "decode",
        "trtllm_paged_attention_decode",
        _decode,
        f"{_TESTS}_decode.py::test_trtllm_batch_decode {_PAGED} kv_dtype=fp8 o_dtype=fp8; "
        f"{_TESTS}_decode.py::test_trtllm_batch_decode_spec {_PINS} o_dtype=bf16 max_q_len=3; "
        "tests/kernels/attention/test_flashinfer_mla_decode.py::test_flashinfer_mla_decode"
        " bs=2 gpu=b200",
    ),
    _contract(
        "ragged prefill",
        "trtllm_ragged_attention",
        _ragged,
        f"{_TESTS}_prefill.py::test_trtllm_gen_prefill {_PINS} backend=trtllm-native"
        " head_grp_size=1 s_qo=32",
    ),
)
