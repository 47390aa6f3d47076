"""Has the contract of vLLM's MLA decode in CUTLASS, which its wheel has as machine code only."""

from __future__ import annotations

from torch import Tensor

from pytest_vllm_guard.simulator.contracts.attending import Keys, Scoring, attend, require_aligned
from pytest_vllm_guard.simulator.contracts.contract import Contract
from pytest_vllm_guard.simulator.contracts.multiplying import packed


def _decode(
    _: None,
    out: Tensor,
    lse: Tensor,
    q_nope: Tensor,
    q_pe: Tensor,
    kv_c_and_k_pe_cache: Tensor,
    seq_lens: Tensor,
    page_table: Tensor,
    scale: float,
) -> None:
    """The results have room for 128 heads. Only the queries are read by their strides."""
    require_aligned(q_nope=q_nope, q_pe=q_pe)
    count, heads, size = q_nope.shape
    cache = packed(kv_c_and_k_pe_cache, "the cache", *kv_c_and_k_pe_cache.shape)[:, :, None]
    table = packed(page_table, "page_table", count, page_table.shape[1])
    keys = Keys(cache[..., size:], cache[..., :size], seq_lens[:count], table=table)
    spans = [range(each, each + 1) for each in range(count)]
    sums = lse[:, :heads].T if lse.numel() else None
    attend(q_pe, spans, keys, Scoring(scale), out[:, :heads], sums, q_nope)


CONTRACTS = (
    Contract(
        "vLLM's MLA in CUTLASS",
        "attention",
        "contracts_attention.cutlass_latent",
        _decode,
        "tests/kernels/attention/test_cutlass_mla_decode.py::test_cutlass_mla_decode"
        " b=3 mean_sk=300 gpu=b200",
        operation="_C::sm100_cutlass_mla_decode",
        tuning=("workspace", "num_kv_splits"),
    ),
)
