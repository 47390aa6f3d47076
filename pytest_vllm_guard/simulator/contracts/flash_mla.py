"""Has the contracts of FlashMLA's dense decode, which is Hopper's default for MLA."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from pytest_vllm_guard.simulator.contracts.attending import Keys, Scoring, attend_evenly
from pytest_vllm_guard.simulator.contracts.contract import Contract, require

_PROOF = (
    "tests/kernels/attention/test_flashmla.py::test_flash_mla"
    " b=3 mean_sk=300 torch_dtype=torch.float8_e4m3fn"
)
_BLOCK = 64


def _blocks_before(lengths: Tensor) -> Tensor:
    return (lengths + _BLOCK - 1).div(_BLOCK, rounding_mode="floor").cumsum(0)


def _schedule(results: Sequence[Tensor], seqlens_k: Tensor) -> None:
    """Only the kernel reads a schedule, so ours just says which blocks of keys it divides."""
    tiles, splits = results
    tiles.zero_()
    splits[0], splits[1:] = 0, _blocks_before(seqlens_k)


def _decode(
    results: Sequence[Tensor],
    q: Tensor,
    kcache: Tensor,
    head_size_v: int,
    seqlens_k: Tensor,
    block_table: Tensor,
    softmax_scale: float,
    is_causal: bool,
    num_splits: Tensor,
    descale_q: Tensor | None,
    descale_k: Tensor | None,
) -> None:
    # A graph's padding may lie beyond the sequences that were scheduled.
    is_scheduled = (num_splits[1:] == _blocks_before(seqlens_k)) | (seqlens_k == 0)
    require(is_scheduled.all(), "its schedule was made for other lengths than it is given")
    keys = Keys(kcache, kcache[..., :head_size_v], seqlens_k, table=block_table)
    descales = (descale_q, descale_k, descale_k)
    scoring = Scoring(softmax_scale, right=0 if is_causal else None, descales=descales)
    attend_evenly(q, keys, scoring, *results[:2])


def _decode_in_16_bits(
    results: Sequence[Tensor],
    q: Tensor,
    kcache: Tensor,
    head_size_v: int,
    seqlens_k: Tensor,
    block_table: Tensor,
    softmax_scale: float,
    is_causal: bool,
    num_splits: Tensor | None,
) -> None:
    """A step's first layer makes the schedule, and its others are given that."""
    if num_splits is None:
        _schedule(results[2:], seqlens_k)
    given = (kcache, head_size_v, seqlens_k, block_table, softmax_scale, is_causal)
    _decode(results, q, *given, results[3], None, None)


CONTRACTS = (
    Contract(
        "FlashMLA",
        "attention",
        "contracts_attention.dense_latent",
        _decode_in_16_bits,
        _PROOF.replace("float8_e4m3fn", "bfloat16"),
        operation="_flashmla_C::dense_decode_fwd",
        tuning=("tile_scheduler_metadata", "out_"),
    ),
    Contract(
        "FlashMLA in fp8",
        "attention",
        "contracts_attention.latent_decode",
        _decode,
        _PROOF,
        operation="_flashmla_extension_C::fwd_kvcache_mla_fp8",
        tuning=("tile_scheduler_metadata",),
    ),
    Contract(
        "FlashMLA's scheduler in fp8",
        "attention",
        "contracts_attention.latent_schedule",
        _schedule,
        _PROOF,
        operation="_flashmla_extension_C::get_mla_decoding_metadata_dense_fp8",
        plans=True,
        tuning=("num_heads_per_head_k", "num_heads_k"),
    ),
)
