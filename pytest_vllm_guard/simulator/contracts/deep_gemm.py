"""Does the work of DeepGEMM's FP8 products on Hopper, and of FlashInfer's copy of the dense one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pytest_vllm_guard import seams
from pytest_vllm_guard.simulator.contracts.contract import Contract, require
from pytest_vllm_guard.simulator.contracts.multiplying import (
    BLOCK,
    packed,
    product,
    rounded_by_group,
    rows_by_expert,
    scaled_by_block,
    scaled_by_group,
)

Operand = Sequence[Tensor]
"""This is a tensor and its scales. The launcher brings scales of any strides into its layout."""


def _weights(a: Operand, b: Operand) -> Tensor:
    if a[1].dtype != torch.float32 or b[1].dtype != torch.float32:
        raise NotImplementedError("its scales are packed exponents")
    if torch.cuda.get_device_capability() >= (10, 0):
        raise NotImplementedError("on Blackwell it cuts its scales to powers of two")
    return scaled_by_block(*b, BLOCK)


def _dense(_: None, a: Operand, b: Operand, d: Tensor) -> None:
    weight = _weights(a, b)
    d.copy_(product(scaled_by_group(*a), weight))


def _by_head(_: None, equation: str, a: Operand, b: Operand, d: Tensor) -> None:
    if equation != "bhr,hdr->bhd":
        raise NotImplementedError(f"its equation is {equation}")
    d.copy_((scaled_by_group(*a).transpose(0, 1) @ _weights(a, b).mT).transpose(0, 1))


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
    weights, (rows, scales) = _weights(a, b), a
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
    weights, (rows, scales), held = _weights(a, b), a, d.shape[1]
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
        f"{_DENSE_TESTS}::test_w8a8_block_fp8_deep_gemm_matmul M=7 N=384 K=256",
        tuning=("is_deep_gemm_e8m0_used",),  # Hopper's kernel takes the scales as they are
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
