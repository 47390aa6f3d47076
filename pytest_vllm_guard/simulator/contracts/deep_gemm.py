"""Does the work of DeepGEMM's FP8 products, and of FlashInfer's copy of the dense one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from pytest_vllm_guard import seams
from pytest_vllm_guard.simulator.contracts.contract import Contract, require
from pytest_vllm_guard.simulator.contracts.microscaling import powers_of_two
from pytest_vllm_guard.simulator.contracts.multiplying import (
    BLOCK,
    decoded_once,
    packed,
    product,
    rounded_by_group,
    rows_by_expert,
    scaled_by_block,
    scaled_by_group,
    spread,
)
from pytest_vllm_guard.simulator.contracts.packed_weights import unpacked

Operand = Sequence[Tensor]
"""This is a tensor and its scales. The launcher brings scales of any strides into its layout."""


def _packed_exponents(scales: Tensor) -> Tensor:
    """It shifts four scales into one word, so one that is no power of two spoils its neighbour."""
    bits = pad(scales, (0, -scales.shape[-1] % 4)).view(torch.int32).unflatten(-1, (-1, 4))
    return bits[..., 0] >> 23 | bits[..., 1] >> 15 | bits[..., 2] >> 7 | bits[..., 3] << 1


def _with_plain_scales(operand: Operand) -> tuple[Tensor, Tensor]:
    """Blackwell's kernels take only packed exponents, and the launcher packs any other scales."""
    values, scales = operand
    if torch.cuda.get_device_capability() < (10, 0):
        return values, scales
    words = scales if scales.dtype == torch.int32 else _packed_exponents(scales)
    return values, powers_of_two(unpacked(words, 8))[..., : -(-values.shape[-1] // BLOCK)]


@decoded_once
def _weights(weight: Tensor, scales: Tensor) -> Tensor:
    """Packed scales have been repeated for each row."""
    height = 1 if scales.shape[-2] == weight.shape[-2] else BLOCK
    return weight.float() * spread(
        _with_plain_scales((weight, scales))[1], weight.shape, height, BLOCK
    )


def _operands(a: Operand, b: Operand) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    return _weights(*b), _with_plain_scales(a)


def _transform(
    result: Tensor, sf: Tensor, mn: int, recipe: Sequence[int], is_sfa: bool | None = None
) -> None:
    if result.dtype != sf.dtype:
        height = recipe[0] if len(recipe) == 2 or is_sfa else recipe[1]
        result.copy_(_packed_exponents(sf).repeat_interleave(height, -2)[..., :mn, :])
    elif result.data_ptr() != sf.data_ptr():
        result.copy_(sf)


def _dense(_: None, a: Operand, b: Operand, d: Tensor) -> None:
    weight, a = _operands(a, b)
    d.copy_(product(scaled_by_group(*a), weight))


def _by_head(_: None, equation: str, a: Operand, b: Operand, d: Tensor) -> None:
    if equation != "bhr,hdr->bhd":
        raise NotImplementedError(f"its equation is {equation}")
    weights, a = _operands(a, b)
    d.copy_((scaled_by_group(*a).transpose(0, 1) @ weights.mT).transpose(0, 1))


def _contiguous(
    _: None,
    a: Operand,
    b: Operand,
    d: Tensor,
    layout: Tensor,
    use_psum_layout: bool = False,
    *,
    alignment: int,
) -> None:
    """The layout has each row's expert, or the row at which each expert ends."""
    weights, (rows, scales) = _operands(a, b)
    if use_psum_layout:
        first = 0
        for expert, last in enumerate(layout.tolist()):
            if last > first:
                require(last <= len(d), f"it would use the rows {first} to {last} of {len(d)}")
                inputs = scaled_by_group(rows[first:last], scales[first:last])
                d[first:last] = product(inputs, weights[expert])
            first = -(-last // alignment) * alignment
        return
    require(
        (layout < len(weights)).all(),
        f"it would read the weights of an expert that is not among its {len(weights)}",
    )
    owners = layout[::alignment].repeat_interleave(alignment)[: len(layout)]
    require(
        ((layout == owners) | (layout < 0)).all(),
        f"it would give each {alignment} rows the expert of the first, and they have several",
    )
    for expert, places in rows_by_expert(layout, len(weights)):
        inputs = scaled_by_group(rows.view(torch.uint8)[places].view(rows.dtype), scales[places])
        d[places] = product(inputs, weights[expert]).to(d.dtype)


def _alignment() -> dict[str, Any]:
    return {"alignment": seams.get("contracts_products.deep_alignment")()[0]}


def _masked(_: None, a: Operand, b: Operand, d: Tensor, counts: Tensor, _expected: int) -> None:
    (weights, (rows, scales)), held = _operands(a, b), d.shape[1]
    for expert, count in enumerate(counts.tolist()):
        require(0 <= count <= held, f"it would use {count} rows of an expert that has {held}")
        if count:
            inputs = scaled_by_group(rows[expert, :count], scales[expert, :count])
            d[expert, :count] = product(inputs, weights[expert])


def _flashinfer(
    result: Tensor,
    input: Tensor,
    weight: Tensor,
    weight_scale: Tensor | None,
) -> None:
    if weight_scale is None or result.dtype != torch.bfloat16:
        raise NotImplementedError("it would quantise its weight, or write another type than bf16")
    (outputs, inputs), rows = weight.shape, packed(input, "input", *input.shape)
    scales = packed(weight_scale, "weight_scale", -(-outputs // BLOCK), inputs // BLOCK)
    weight = scaled_by_block(packed(weight, "weight", outputs, inputs), scales, BLOCK)
    packed(result, "out", *result.shape).copy_(product(rounded_by_group(rows), weight))


_DENSE_TESTS = "tests/kernels/quantization/test_block_fp8.py"
_DENSE_TEST = f"{_DENSE_TESTS}::test_w8a8_block_fp8_deep_gemm_matmul M=7 N=384 K=256"
CONTRACTS = [
    Contract(
        "deep_gemm::fp8_einsum",
        "GEMM",
        "contracts_sparse.by_head",
        _by_head,
        "",
        tuning=("recipe", "use_128x4_sfd_layout"),  # the second is for results with scales
    ),
    Contract(
        "deep_gemm::fp8_gemm_nt",
        "GEMM",
        "contracts_products.deep_dense",
        _dense,
        f"{_DENSE_TEST}; {_DENSE_TEST} gpu=b200",
        tuning=("is_deep_gemm_e8m0_used",),  # without it, Blackwell's launcher refuses fp32 scales
    ),
    Contract(
        "deep_gemm::transform_sf_into_required_layout",
        "GEMM",
        "contracts_blackwell.deep_scales",
        _transform,
        "tests/kernels/moe/test_deepgemm.py::test_deepgemm_vs_triton"
        " m=128 n=640 k=256 topk=2 num_experts=4 gpu=b200",
        tuning=("k", "num_groups"),
    ),
    Contract(
        "deep_gemm::m_grouped_fp8_gemm_nt_contiguous",
        "MoE",
        "contracts_products.deep_contiguous",
        _contiguous,
        "tests/kernels/moe/test_deepgemm.py::test_deepgemm_vs_triton"
        " m=128 n=640 k=256 topk=2 num_experts=4",
        settings=_alignment,
    ),
    Contract(
        "deep_gemm::m_grouped_fp8_gemm_nt_masked",
        "MoE",
        "contracts_products.deep_masked",
        _masked,
        "tests/kernels/moe/test_batched_deepgemm.py::test_batched_deepgemm_vs_triton"
        " E=4 T=32 K=256 N=128 topk=2 clamp_source=None",
    ),
    Contract(
        "flashinfer::fp8_blockscale_gemm_sm90",
        "GEMM",
        "contracts_products.flashinfer_blocks",
        _flashinfer,
        f"{_DENSE_TESTS}::test_w8a8_block_fp8_flashinfer_matmul M=7 N=384 K=256",
        tuning=("out", "out_dtype"),
    ),
]
